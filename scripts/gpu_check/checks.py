"""The checks, all in bf16: on a GPU at the size of Qwen3-0.6B, and on a CPU small."""

import gc
import itertools
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

import espalier
import espalier.training.stages
from espalier.config.model import load_config
from espalier.learn.scoring import logprobs_of
from espalier.model.decoding import Decoding
from espalier.model.load import load_policy
from espalier.model.policy import Policy
from espalier.model.settings import ModelSettings
from espalier.sample.protocol import Request
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

from support.memory import planned_and_measured
from support.models import CHATML, sample_all
from support.runs import metrics
from support.trees import gradient, random_advantages

Figures = dict[str, object]

_SHAPES = {
    "vocab_size": (151_936, 300),
    "hidden_size": (1024, 32),
    "intermediate_size": (3072, 48),
    "num_hidden_layers": (28, 2),
    "num_attention_heads": (16, 4),
    "num_key_value_heads": (8, 2),
    "head_dim": (128, 16),
    "initializer_range": (0.02, 0.15),
}
_SLACK = 3
"""A fast path may be this many times as far from fp32 as transformers' own attention is in bf16."""


@dataclass(frozen=True)
class Bench:
    root: Path
    folder: Path
    device: str

    @classmethod
    def of(cls, root: Path, folder: Path, device: str) -> "Bench":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        return cls(root, folder, device)

    def size(self, on_gpu, on_cpu):
        return on_gpu if self.device == "cuda" else on_cpu

    def policy(self, layout: str, precision: str = "bf16", *, trainable: bool = False) -> Policy:
        return load_policy(ModelSettings(**self.model_settings(layout, precision)), trainable=trainable)

    def train(self, name: str, settings: dict[str, object]) -> tuple[dict, list[dict]]:
        summary = espalier.train(
            {"model": self.model_settings("trie", "bf16")}, settings, out=self.folder / name
        )
        return summary, metrics(self.folder / name)

    def model_settings(self, layout: str, precision: str) -> dict[str, str]:
        return {
            "name": str(self.folder / "model"),
            "device": self.device,
            "precision": precision,
            "layout": layout,
        }


def model(bench: Bench) -> Figures:
    """Writes the model that the later checks load, with random weights."""
    shape = {key: bench.size(*sizes) for key, sizes in _SHAPES.items()}
    tokenizer = _tokenizer(shape["vocab_size"])
    config = Qwen3Config(
        **shape, tie_word_embeddings=True, max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id
    )
    torch.manual_seed(0)
    with torch.device(bench.device):
        lm = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lm.save_pretrained(bench.folder / "model")
    tokenizer.save_pretrained(bench.folder / "model")
    return {"device": bench.device, "weights": lm.num_parameters(), **shape}


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Text is read byte by byte. The other ids are words, so that any draw can be decoded."""
    special, words = ["<|im_start|>", "<|im_end|>"], (f"w{number}" for number in itertools.count())
    symbols = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    backend = Tokenizer(models.BPE(dict(zip(symbols, range(size - len(special)), strict=False)), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[1], pad_token=special[1], chat_template=CHATML
    )


def gpu_tests(bench: Bench) -> Figures:
    """Those of tests/model whose names say `gpu`. With a GPU, none may skip."""
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whichever this machine has
    results = bench.folder / "tests.xml"
    options = ["-q", "-k", "gpu", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={results}"]
    status = pytest.main([str(bench.root / "tests/model"), *options])
    counts = ElementTree.parse(results).find("testsuite").attrib
    found = {name: int(counts[name]) for name in ("tests", "failures", "errors", "skipped")}
    return found | {"passed": status == 0 and not (found["skipped"] and bench.device == "cuda")}


def trie_against_flat(bench: Bench) -> Figures:
    """Log-probs and gradients. The trie is cut into several passes."""
    decisions = _tree(bench)
    advantages, found = random_advantages(decisions), {}
    for layout, precision in (("flat", "fp32"), ("flat", "bf16"), ("trie", "bf16")):
        policy, tokens = bench.policy(layout, precision, trainable=True), bench.size(2048, 64)
        gradients = gradient(policy, advantages, max_tokens=tokens)[1].values()
        found[layout, precision] = (
            _logprobs(policy, decisions),
            torch.cat([g.flatten().cpu() for g in gradients]),
        )
        del policy, gradients
    exact, exact_gradient = found.pop(("flat", "fp32"))
    errors = {
        layout: {
            "logprob_error": (logprobs - exact).abs().mean().item(),
            "gradient_error": (_norm(own - exact_gradient) / _norm(exact_gradient)),
        }
        for (layout, _), (logprobs, own) in found.items()
    }
    return errors | {"passed": all(errors["trie"][k] <= _SLACK * flat for k, flat in errors["flat"].items())}


def sampler_against_learner(bench: Bench) -> Figures:
    trie, contexts = bench.policy("trie"), _tree(bench)
    requests = [
        Request(decision.context, seed, bench.size(48, 6), Decoding())
        for seed, decision in enumerate(contexts * 2)
    ]
    samples = sample_all(trie, requests)
    decisions = [
        Decision(id="", context=r.context, tokens=s.tokens) for r, s in zip(requests, samples, strict=True)
    ]
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    flat, exact = (_logprobs(bench.policy("flat", precision), decisions) for precision in ("bf16", "fp32"))
    gap, rounding = (sampled - _logprobs(trie, decisions)).abs(), (flat - exact).abs()
    return {
        "tokens": len(gap),
        "mean_gap": gap.mean().item(),
        "largest_gap": gap.max().item(),
        "flat_mean_error": rounding.mean().item(),
        "flat_largest_error": rounding.max().item(),
        "passed": bool(gap.mean() <= _SLACK * rounding.mean() and gap.max() <= _SLACK * rounding.max()),
    }


def _tree(bench: Bench) -> list[Decision]:
    """Of many different ids, so that reading a wrong branch would show."""
    rng, decisions = Random(0), []

    def ids() -> list[int]:
        return [rng.randrange(256) for _ in range(rng.randint(1, bench.size(200, 20)))]

    for number in range(bench.size(24, 8)):
        parent = rng.choice([None, *decisions])
        context = parent.context.extend(parent.tokens).extend(ids()) if parent else Tokens(ids())
        decisions.append(Decision(id=str(number), context=context, tokens=ids()))
    return decisions


def _logprobs(policy: Policy, decisions: list[Decision]) -> torch.Tensor:
    found = logprobs_of(policy, decisions, Decoding(), 4096)
    return torch.cat([found[decision] for decision in decisions]).float().cpu()


def _norm(vector: torch.Tensor) -> float:
    """In parts, as one sum of so many squares would lose digits in fp32."""
    return torch.stack([part.norm() for part in vector.split(2**16)]).norm().item()


def memory_plan(bench: Bench) -> Figures:
    """Beside each peak, what the plan only makes allowances for. A CPU runs just the last case."""
    sizes = {
        "rollout.context": bench.size(4096, 64),
        "rollout.max_tokens": bench.size(512, 32),
        "optim.micro_batch_tokens": bench.size(2048, 128),
        "optim.offload": [],
        "loss.kl": 0.01,
    }
    cases = {"offloaded": {"optim.offload": ["activations", "optimizer", "reference"]}}
    cases = bench.size({"full": {}, "lora": {"model.lora": True}}, {}) | cases
    found = {}
    for name, changes in cases.items():
        config = load_config(
            {"model": bench.model_settings("trie", "bf16"), "env": {"name": "sokoban"}}, sizes | changes
        )
        planned, measured = planned_and_measured(config)
        found[name] = {"planned_gb": planned / 1e9, "measured_gb": measured / 1e9}
        if bench.device == "cuda":
            free, total = torch.cuda.mem_get_info()
            found[name]["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
            found[name]["outside_torch_gb"] = (total - free - torch.cuda.memory_reserved()) / 1e9
            gc.collect()
            torch.cuda.empty_cache()
    errors = [abs(one["planned_gb"] / one["measured_gb"] - 1) for one in found.values()]
    # In a tiny model, the logits and one recomputed layer are most of the sum, and do not peak together.
    return found | {"passed": max(errors) <= bench.size(0.2, 0.5)}


class Doors(espalier.Env):
    """Two turns, and at each the same one of six doors pays."""

    def generate(self, seed):
        return {"room": seed}

    def reset(self, problem):
        self.room, self.opened = problem.content["room"], []
        return self.look()

    def step(self, reply):
        self.opened.append(reply.text)
        return espalier.Outcome((reply.text == "d") / 2, self.look() if len(self.opened) < 2 else None)

    def look(self):
        return espalier.Observation(f"Room {self.room}", choices=list("abcdef"))


def learning(bench: Bench) -> Figures:
    """With forks, and scored before and after on problems that it did not train on."""
    settings = {
        "env.name": Doors,
        "credit.name": "fork",
        "rollout.problems": bench.size(8, 2),
        "optim.lr": bench.size(5e-6, 1e-2),
        "eval.episodes": bench.size(128, 16),
        "guards.kl": "warn",  # so easy a task is learned in a few large steps
        "run.steps": bench.size(20, 6),
    }
    summary, rows = bench.train("learning", settings)
    before, after = (summary["eval"][when]["score"] for when in ("before", "after"))
    curves = {name: [row.get(name) for row in rows] for name in ("reward", "grad_norm", "logprob_gap")}
    return {"before": before, "after": after, **curves, "passed": after > max(0.8, before)}


class Essay(espalier.Env):
    """Any two replies earn differently, so none is skipped."""

    class Settings(espalier.EnvSettings):
        prompt_tokens: int

    def generate(self, seed):
        return {"seed": seed}

    def reset(self, problem):
        letters = Random(problem.content["seed"]).choices("abcdefg ", k=self.settings.prompt_tokens)
        return espalier.Observation("".join(letters))

    def step(self, reply):
        return espalier.Outcome(zlib.crc32(reply.text.encode()) / 2**32)


def timed_step(bench: Bench) -> Figures:
    """The second of two steps, as the first compiles kernels. No time is too slow to pass."""
    work = {
        "env.prompt_tokens": bench.size(512, 32),
        "rollout.problems": bench.size(8, 1),
        "rollout.group_size": 8,
        "rollout.max_tokens": bench.size(128, 4),
    }
    settings = {"env.name": Essay, "rollout.ignore_eos": True, "eval.episodes": 0, "run.steps": 2}
    _, (first, row) = bench.train("timed", work | settings)
    names = ("seconds/rollout", "seconds/learn", "tokens/sampler", "tokens/learner", "peak_memory_gb")
    times = {"seconds/first_step": first["seconds"], "seconds/step": row["seconds"]}
    return work | times | {name: row[name] for name in names} | {"passed": row["grad_norm"] > 0}
