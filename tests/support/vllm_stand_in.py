"""Answers as `vllm serve` does, from the built-in sampler, and can be given vLLM's faults.

In the folder of `--notes`, the file `routes` lists what it was asked, and a file with a fault's name
turns that on.
"""

import base64
import io
import math
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import uvicorn
from fastapi import Depends, FastAPI, Request
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from safetensors.torch import save_file

from espalier.learn.scoring import logprobs_of
from espalier.model.adapters import PREFIX, Adapter
from espalier.model.decoding import Decoding
from espalier.model.load import load_policy
from espalier.model.settings import ModelSettings
from espalier.sample import protocol
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.settings import SamplerSettings
from espalier.trace.record import Decision
from espalier.trace.routes import unpack_routes
from espalier.trace.tokens import Tokens

from support import fake_cards

models, state = {}, SimpleNamespace(is_asleep=False, skipped=[])


def option(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


NOTES = option("--notes") or Path(sys.argv[-1]).parent


def has_fault(name):
    return Path(NOTES, name).exists()


async def note(request: Request):
    with Path(NOTES, "routes").open("a") as file:
        print(request.url.path, file=file)


app = FastAPI(dependencies=[Depends(note)])


def load(path, adapter=None):
    """On flat rows, so that it rounds otherwise than the learner does."""
    reports = "--enable-return-routed-experts" in sys.argv
    precision, layout = "fp32" if option("--dtype") == "float32" else "bf16", "auto" if reports else "flat"
    lora = bool(adapter)
    settings = ModelSettings(name=path, precision=precision, layout=layout, replay_routing=reports, lora=lora)
    return load_policy(settings, checkpoint=adapter and Path(adapter))


@app.get("/health")
@app.get("/get_world_size")
@app.post("/pause")
@app.post("/resume")
@app.post("/v1/unload_lora_adapter")
@app.post("/shutdown_weight_transfer_engine")
def nothing():
    return {"world_size": 1}


@app.post("/reset_prefix_cache")
def reset():
    return {"success": not has_fault("keeps its cache")}


@app.post("/sleep")
@app.post("/wake_up")
def sleep(request: Request):
    state.is_asleep = request.url.path == "/sleep" or "tags" in request.query_params


@app.post("/collective_rpc")
async def call(body: dict):
    if body["method"] == "reload_weights" and not has_fault("keeps its weights"):
        models["base"] = load(body["kwargs"]["weights_path"])
    return {"results": [state.skipped]}


@app.post("/v1/load_lora_adapter")
async def add_adapter(body: dict):
    names = {
        key.removeprefix(PREFIX).split(".lora_")[0] for key in Adapter(Path(body["lora_path"]), "").weights
    }
    state.skipped = sorted(names - dict(models["base"].lm.named_modules()).keys())
    is_skipped = state.skipped or has_fault("keeps its weights")
    models[body["lora_name"]] = models["base"] if is_skipped else load(sys.argv[1], body["lora_path"])


@app.post("/init_weight_transfer_engine")
def connect(body: dict):
    if unique_id := (info := body["init_info"]).get("nccl_unique_id_b64"):
        state.group = fake_cards.Receiver(
            base64.b64decode(unique_id), info["rank_offset"], info["world_size"]
        )


@app.post("/start_weight_update")
def start():
    state.weights = {}


@app.post("/update_weights")
def update(body: dict):
    assert not has_fault("loses a layer")
    info = body["update_info"]
    dtypes = [getattr(torch, name) for name in info["dtype_names"]]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(info["shapes"], dtypes, strict=True)]
    if handles := info.get("ipc_handles_pickled"):
        packed = torch.load(pickle.loads(base64.b64decode(handles))[fake_cards.CARD][0])
    else:
        state.group.broadcast(packed := torch.empty(sum(sizes), dtype=torch.uint8), 0)
    for name, shape, dtype, raw in zip(
        info["names"], info["shapes"], dtypes, packed.split(sizes), strict=True
    ):
        state.weights[name] = raw.view(dtype).view(shape).clone()


@app.post("/finish_weight_update")
async def finish():
    """They must make a checkpoint."""
    folder = shutil.copytree(state.files, tempfile.mkdtemp(dir=NOTES), dirs_exist_ok=True)
    save_file(state.weights, f"{folder}/model.safetensors")
    if not has_fault("keeps its weights"):
        models["base"] = load(folder)


class Masks:
    """llguidance's masks alone, with the tokenizer's own end."""

    def __init__(self, tokenizer, lark, stops):
        self._stops = [*stops, tokenizer.eos_token_id]
        self._start = LLMatcher(from_tokenizer(tokenizer), LLMatcher.grammar_from_lark(lark))

    def after(self, tokens):
        if tokens and tokens[-1] in self._stops:
            return ()
        (matcher := self._start.deep_copy()).consume_tokens(list(tokens))
        return np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()


@app.post("/v1/completions")
async def complete(body: dict):
    """Without a grammar at most five tokens at a time, as if each request were cut short by a pause."""
    assert not state.is_asleep
    policy, ids = models[body["model"]], body["prompt"]
    if "prompt_logprobs" in body:
        decision = Decision(id="", context=Tokens(ids[:1]), tokens=ids[1:])
        found = zip(ids[1:], logprobs_of(policy, [decision], Decoding(), 99)[decision].tolist(), strict=True)
        return {"choices": [{"prompt_logprobs": [None, *({t: {"logprob": own}} for t, own in found)]}]}
    decoding = Decoding(body["temperature"], max(0, body["top_k"]) or None, body["top_p"])
    length, stops, constraint = min(5, body["max_tokens"]), frozenset(body["stop_token_ids"]), None
    if (grammar := body.get("structured_outputs")) and not has_fault("has no grammar"):
        length, constraint = body["max_tokens"], Masks(policy.tokenizer, grammar["grammar"], stops)
    elif allowed := body.get("allowed_token_ids"):
        constraint = SimpleNamespace(after=lambda tokens: allowed)
    asked = Tokens(ids), body["seed"], length, decoding, stops, constraint
    request = protocol.Request(*asked, routes_from=body["routed_experts_prompt_start"])
    sample = await BuiltinSampler(policy, SamplerSettings(cache_gb=0.01)).sample(request)
    file = io.BytesIO()
    if sample.routing:
        np.save(file, unpack_routes(sample.routing)[1].astype(np.uint8))
    choice = {"token_ids": sample.tokens, "logprobs": {"token_logprobs": sample.logprobs}}
    return {"choices": [choice | {"routed_experts": base64.b64encode(file.getvalue()).decode()}]}


if __name__ == "__main__":
    models["base"], state.files = (
        load(sys.argv[1]),
        shutil.copytree(sys.argv[1], tempfile.mkdtemp(dir=NOTES), dirs_exist_ok=True),
    )
    uvicorn.run(app, uds=sys.argv[-1])
