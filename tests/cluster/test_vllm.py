"""The adapter against a real vLLM, where there is one."""

# ruff: noqa: F811

import asyncio
import os
import signal
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import espalier
from espalier.chat.choices import Choices
from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings
from espalier.config.model import load_config
from espalier.learn.scoring import logprobs_of
from espalier.model.decoding import Decoding
from espalier.model.load import load_policy
from espalier.model.save import save_policy
from espalier.model.settings import ModelSettings
from espalier.rollout.agent import allowed_tokens
from espalier.sample.protocol import Request
from espalier.sample.settings import SamplerSettings
from espalier.sample.vllm import VllmSampler
from espalier.sample.vllm_server import serve_arguments, serve_variables
from espalier.trace.record import Decision
from espalier.trace.routes import unpack_routes
from espalier.trace.tokens import Tokens
from espalier.workers.build import serve_for_head
from espalier.workers.engines import Engines, WeightStore

from support.coding import peer, processes_with
from support.models import tiny_model, tiny_policy
from support.runs import metrics, tiny_config
from support.vllm import either, real, stand_in  # noqa: F401

CONTEXT = Tokens([5 + number % 97 for number in range(300)])  # several blocks of the prefix cache
DECODING = Decoding(0.7, top_k=40, top_p=0.95)


def gap(policy, request, sample, part=slice(None)):
    allowed = allowed_tokens(request.constraint, sample.tokens)
    decision = Decision(
        id="", context=request.context, tokens=sample.tokens, allowed=allowed, routing=sample.routing
    )
    ours = logprobs_of(policy, [decision], request.decoding, 4096)[decision]
    return (ours - torch.tensor([sample.logprobs[i] for i in decision.drawn]))[part].abs().max()


def perturb(policy, folder):
    with torch.no_grad():
        for weight in policy.masters.values():
            weight.add_(torch.randn_like(weight) * 0.03)
    save_policy(policy, folder)
    return folder


@pytest.mark.parametrize("parallel", [{}, {"tensor_parallel": 2}, {"data_parallel": 2}], ids=str)
def test_logprobs_match_before_during_and_after_a_push_and_a_crash(real, tmp_path, parallel):
    old, new = tiny_policy("wide"), tiny_policy("wide")
    model = ModelSettings(name=tiny_model("wide"), precision="fp32")
    choices = Choices({"a": [9], "ab": [9, 10, 11], "ac": [9, 12, 13], "d": [15, 16]}, stop=1)
    requests = [
        Request(
            CONTEXT,
            seed,
            12,
            DECODING,
            frozenset(range(20)),
            choices if seed % 2 else None,
            session=str(seed // 2),
        )
        for seed in range(6)
    ]

    async def scenario(sampler):
        for request, sample in zip(
            requests, await asyncio.gather(*map(sampler.sample, requests)), strict=True
        ):
            assert gap(old, request, sample) < 1e-3
            assert (
                tuple(sample.tokens) in choices.texts
                if request.constraint
                else min(sample.tokens[:-1], default=20) >= 20
            )
        long = Request(CONTEXT, 0, 1500, Decoding(0.7))
        running = asyncio.ensure_future(sampler.sample(long))
        await asyncio.sleep(1)
        await sampler.load(perturb(new, tmp_path / "new"), 7)
        (_, first), (cut, second) = (sample := await running).versions
        assert (first, second, len(sample.tokens)) == (0, 7, 1500)
        assert gap(old, long, sample, slice(cut)) < 1e-3
        assert (
            gap(new, long, sample, slice(cut, None)) < 1e-3 < 0.1 < gap(old, long, sample, slice(cut, None))
        )
        if not parallel:
            os.killpg(sampler._server._process.pid, signal.SIGKILL)
        for request in requests:
            assert gap(new, request, await sampler.sample(request)) < 1e-3

    with closing(VllmSampler(model, SamplerSettings(**real, **parallel), 2048, None)) as sampler:
        asyncio.run(scenario(sampler))
    time.sleep(1)
    assert processes_with(model.name) + processes_with(str(tmp_path)) == []


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("wide-gated-delta-vision", {"model.lora": True, "model.precision": "bf16"}),
        ("wide", {"cluster.learners": 2}),
    ],
)
def test_a_run_follows_each_push(real, tmp_path, architecture, changes):
    config = tiny_config(
        model__name=tiny_model(architecture),
        run__steps=4,
        optim__lr=1e-3,
        loss__entropy=0.3,
        rollout__context=512,
    )
    espalier.train(config, {"sampler": real, **changes}, out=tmp_path / "run")
    rows = metrics(tmp_path / "run")
    assert max(row["logprob_gap"] for row in rows) < (0.03 if "model.lora" in changes else 1e-3)
    assert min(row["kl_to_previous"] for row in rows[:2]) > 0.005  # stale weights would have shown


@pytest.mark.parametrize("is_real", [False, True])
def test_vllms_routing_is_recorded_across_turns_and_weights(request, tmp_path, is_real):
    if is_real and not torch.cuda.is_available():
        pytest.skip("vLLM reports experts only with Triton")
    engine = request.getfixturevalue("real" if is_real else "stand_in")
    policy = tiny_policy("wide-experts", replay_routing=True)
    model = ModelSettings(name=tiny_model("wide-experts"), precision="fp32", replay_routing=True)

    async def scenario(sampler):
        await sampler.start()
        await sampler.load(perturb(policy, tmp_path / "new"), 1)
        asked = Request(CONTEXT, 0, 8, DECODING)
        whole, tail = await sampler.sample(asked), await sampler.sample(replace(asked, routes_from=290))
        (_, routes), (start, last) = unpack_routes(whole.routing), unpack_routes(tail.routing)
        assert (routes.shape, start, last.tolist()) == ((307, 2, 2), 290, routes[290:].tolist())
        assert gap(policy, asked, whole) < 1e-3

    with closing(VllmSampler(model, SamplerSettings(**engine), 2048, None)) as sampler:
        asyncio.run(scenario(sampler))


def test_vllms_own_parser_takes_our_arguments_for_several_nodes(real):
    spread = {
        "data_parallel": 4,
        "tensor_parallel": 2,
        "nodes": 2,
        "expert_parallel": True,
        "gpu_memory": 0.5,
    }
    model = ModelSettings(lora={"rank": 4}, replay_routing=True)
    lists = [
        serve_arguments("m", model, SamplerSettings(**real, **spread, head_host=host), 99, True, "nccl")
        for host in ("127.0.0.1", "203.0.113.1")
    ]
    program = f"""
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
for words in {lists}:
    a = make_arg_parser(FlexibleArgumentParser()).parse_args(words)
    print("got", a.headless, a.data_parallel_start_rank, a.data_parallel_size_local, a.max_model_len)"""
    said = subprocess.check_output([peer("vllm") / "bin/python", "-c", program], text=True)
    assert [line for line in said.splitlines() if line.startswith("got")] == [
        "got False None 2 99",
        "got True 2 2 99",
    ]


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("no-such-vllm serve", 2, "no such program"),
        ("sh -c 'echo ValueError: no room; exit 1'", 1, "no room"),
        ("sh -c 'sleep 99'", 1, "sampler.timeout=1"),
    ],
)
def test_an_engine_that_does_not_start_is_named(command, status, said):
    seconds = 1 if "timeout" in said else 120
    with pytest.raises(espalier.EspalierError, match=said) as caught:
        espalier.check(tiny_config(sampler__name="vllm", sampler__command=command, sampler__timeout=seconds))
    assert isinstance(caught.value, espalier.InputError) == (status == 2)


def test_vllm_is_given_the_learners_precision_even_when_that_is_automatic():
    words = serve_arguments("m", ModelSettings(), SamplerSettings(name="vllm"), None)
    assert f"torch.{words[words.index('--dtype') + 1]}" == str(
        tiny_policy(precision="auto", device="auto").dtype
    )


TOOL = {
    "name": "order",
    "parameters": {
        "type": "object",
        "properties": {"dish": {"type": "string", "maxLength": 12}, "size": {"enum": ["small", "large"]}},
        "required": ["dish", "size"],
    },
}


def test_constrained_calls_have_the_learners_logprobs(either, tmp_path):
    """The call of this family does not end with its tokenizer's own end, at which vLLM stops."""
    words = (str(Path(__file__).parents[2] / "docs/tools.md"),)  # so that a text has several spellings
    model = ModelSettings(name=tiny_model("wide", template="gptoss", corpus=words), precision="fp32")
    policy = load_policy(model)
    grammars = Renderer(policy.tokenizer, ChatSettings(), policy.stop_ids).grammars
    answer = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
    requests = [
        Request(CONTEXT, seed, 200, DECODING, constraint=grammars.one_call([TOOL], True, False, schema))
        for seed, schema in enumerate([None, answer] * 3)
    ]

    async def scenario(sampler):
        samples = await asyncio.gather(*map(sampler.sample, requests))
        for request, sample in zip(requests, samples, strict=True):
            assert not sample.truncated
            assert gap(policy, request, sample) < 1e-3
        pairs = zip(requests, samples, strict=True)
        assert max(len(ids) for r, s in pairs for ids in allowed_tokens(r.constraint, s.tokens)) > 1024
        if "--notes" in either["extra_args"]:
            (tmp_path / "has no grammar").touch()
            with pytest.raises(espalier.EspalierError, match="does not follow a schema"):
                await sampler.sample(requests[0])

    with closing(VllmSampler(model, SamplerSettings(**either), 2048, None)) as sampler:
        asyncio.run(scenario(sampler))


@pytest.fixture
def program(tmp_path):
    """A `vllm` that notes its PATH and its arguments, and ends."""
    (path := tmp_path / "env/bin/vllm").parent.mkdir(parents=True)
    path.write_text(f'#!/bin/sh\necho "$PATH" "$@" > {tmp_path}/started\n')
    path.chmod(0o700)
    return path


def test_a_further_node_serves_the_replicas_of_its_rank(program, tmp_path):
    """The head's address is only tried as this machine's own. Nothing is sent to it."""
    spread = {"name": "vllm", "command": f"{program} serve", "nodes": 3, "data_parallel": 6}

    def serve(host, **more):
        return serve_for_head(
            load_config(tiny_config(), {"sampler": spread | {"head_host": host, **more}}), None
        )

    assert not serve("127.0.0.1", node_rank=2)
    with pytest.raises(espalier.InputError, match=r"Set sampler\.node_rank from 1 to 2"):
        serve("203.0.113.1")
    with pytest.raises(espalier.InputError, match=r"node_rank=3 .* from 1 to 2"):
        serve("203.0.113.1", node_rank=3)
    assert not (tmp_path / "started").exists()
    for rank in (1, 2):
        assert serve("203.0.113.1", node_rank=rank)
        started = (tmp_path / "started").read_text()
        assert f"--headless --data-parallel-start-rank {2 * rank} " in started
    assert started.startswith(f"{program.parent}:")


def test_published_recipes_use_vllm_where_it_is_installed(program, monkeypatch, caplog):
    monkeypatch.setattr("sysconfig.get_path", lambda name: "/nowhere")
    monkeypatch.setenv("PATH", "/nowhere")
    assert load_config("sokoban", {"sampler.gpu_memory": 0.5}).sampler == SamplerSettings()
    espalier.check(tiny_config(sampler__name="auto", model__device="auto"))
    assert "vLLM is not installed" in caplog.text
    assert load_config("sokoban", {"sampler.command": "mine serve"}).sampler.name == "vllm"
    monkeypatch.setenv("PATH", str(program.parent))
    for recipe in ("sokoban", "cricket-0.6b", "cricket-per-over", "teams-long"):
        config = load_config(recipe, {"sampler.cache_gb": 1})
        assert (config.sampler.name, config.sampler.cache_gb) == ("vllm", None)
    assert [config.to_dict(secrets=own)["sampler"]["name"] for own in (False, True)] == ["auto", "vllm"]
    for changes in ({"model.device": "cpu"}, {"team.policy": "per_role"}):
        assert load_config("teams-main", changes).sampler.name == "builtin"


def test_on_a_gpu_vllm_gets_the_plans_share_and_can_sleep(program, monkeypatch, tmp_path):
    monkeypatch.setattr("espalier.workers.engines.vllm_share", lambda config, sleeps: 0.25 + sleeps / 2)
    for module in ("workers.engines", "sample.vllm_server"):
        monkeypatch.setattr(f"espalier.{module}.pick_device", lambda name: torch.device("cuda:1"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    assert serve_variables(ModelSettings(), None) == {"CUDA_VISIBLE_DEVICES": "5,6"}
    for staleness, share in ((0, 0.75), (1, 0.25)):
        changes = {"sampler.name": "vllm", "sampler.command": str(program), "rollout.staleness": staleness}
        engines = Engines(load_config(tiny_config(), changes), None, WeightStore(tmp_path))
        with pytest.raises(espalier.EspalierError, match="did not start"):
            asyncio.run(engines.refresh())
        started = (tmp_path / "started").read_text()
        assert f"--gpu-memory-utilization {share} " in started
        assert ("--enable-sleep-mode" in started, '"backend": "ipc"' in started) == (not staleness, True)
