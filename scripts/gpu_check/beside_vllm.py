"""The checks that start vLLM. Every push in them is proved, as in any run."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from unittest import mock

import torch
from checks import Bench, Figures

import espalier
from espalier.rollout.agent import allowed_tokens
from espalier.sample.protocol import Request
from espalier.sample.settings import SamplerSettings
from espalier.sample.vllm_proof import PushFailed
from espalier.sample.vllm_transfer import Sender
from espalier.sample.vllm_weights import ServedWeights
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

from support.models import tiny_model

_MOST_GAP = 0.1
_SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 8}, "minItems": 1, "maxItems": 2}


def run(name: str, bench: Bench, command: str | None) -> Figures:
    if command is None and (bench.device == "cpu" or not SamplerSettings().program()):
        return {"status": "skipped", "error": "It needs vLLM. Name its `vllm serve` with --vllm."}
    return globals()[name](bench, {"name": "vllm", "command": command or SamplerSettings().command})


def vllm_on_one_card(bench: Bench, sampler: dict) -> Figures:
    """The plan's share, sleep, IPC, a schema, and a push of one small update that does not take."""
    with _training(bench, sampler, {}) as (trainer, figures):
        (engine,) = trainer._models.rollouts.worker._samplers.values()
        if bench.device == "cuda":
            awake = torch.cuda.mem_get_info()[0]
            trainer._events.run(engine.sleep())
            figures["share_freed_by_sleep"] = (
                torch.cuda.mem_get_info()[0] - awake
            ) / torch.cuda.mem_get_info()[1]
            figures["planned_share"] = share = trainer._models.plan.vllm_share
            figures["passed"] &= figures["share_freed_by_sleep"] > 0.8 * share
        figures["schema_logprob_gap"] = _schema_gap(trainer, engine)
        figures["passed"] &= figures["schema_logprob_gap"] < _MOST_GAP
        trainer.rate_scale = 0.2
        with (
            mock.patch.object(Sender, "stage", return_value=None),
            mock.patch.object(ServedWeights, "replace"),
        ):
            try:
                _step(trainer)
                figures |= {"passed": False, "error": "A push that did not take went unnoticed."}
            except PushFailed as error:
                figures["push_that_did_not_take"] = str(error)
    return figures


def vllm_with_an_adapter(bench: Bench, sampler: dict) -> Figures:
    """On a tiny model with the layers and names of Qwen3.5."""
    changes = {"model.name": tiny_model("wide-gated-delta-vision"), "model.lora": True, "optim.lr": 1e-3}
    with _training(bench, sampler, changes) as (_, figures):
        return figures


def vllm_on_another_card(bench: Bench, sampler: dict) -> Figures:
    """NCCL, on Ray."""
    if (bench.device == "cuda" and torch.cuda.device_count() < 2) or not find_spec("ray"):
        return {"status": "skipped", "error": "It needs two GPUs and Ray."}
    with _training(bench, sampler, {"cluster.pools": "separate", "cluster.timeout": 60}) as (_, figures):
        return figures


@contextmanager
def _training(bench: Bench, sampler: dict, changes: dict) -> Iterator[tuple[espalier.Trainer, Figures]]:
    """After three steps. It fails if a transfer fell back on files, or vLLM had to start again."""
    logging.getLogger("espalier").addHandler(log := BufferingHandler(10**6))
    model = bench.model_settings("auto", "bf16") | bench.size({}, {"name": tiny_model("wide")})
    settings = {
        "env.name": "support.envs:Walk",
        "rollout": {"problems": 2, "group_size": 4, "max_tokens": 6, "context": 1024},
        "loss.entropy": 0.3,
        "optim.lr": bench.size(5e-6, 1e-4),
        "eval.episodes": 0,
        "sampler": sampler | bench.size({}, {"extra_args": "--enforce-eager"}),
    }
    with espalier.Trainer({"model": model}, settings | changes) as trainer:
        rows = [_step(trainer) for _ in range(3)]
        said = [record.getMessage() for record in log.buffer]
        faults = [line for line in said if "through files" in line or "Starting it again" in line]
        figures = {name: [row[name] for row in rows] for name in ("logprob_gap", "seconds/push")}
        yield (
            trainer,
            figures | {"faults": faults, "passed": not faults and max(figures["logprob_gap"]) < _MOST_GAP},
        )


def _step(trainer: espalier.Trainer) -> dict:
    return trainer.update(trainer.advantages(trainer.rollout()))


def _schema_gap(trainer: espalier.Trainer, engine) -> float:
    (renderer,) = trainer._models.rollouts.worker.renderers.values()
    grammar, context = renderer.grammars.one_call([], True, False, _SCHEMA), Tokens(range(5, 40))

    async def draw() -> list:
        return await asyncio.gather(
            *(engine.sample(Request(context, n, 99, constraint=grammar)) for n in range(8))
        )

    samples = trainer._events.run(draw())
    decisions = [
        Decision(id="", context=context, tokens=one.tokens, allowed=allowed_tokens(grammar, one.tokens))
        for one in samples
    ]
    learned = torch.tensor([value for own in trainer.logprobs(decisions).values() for value in own])
    return (learned - torch.tensor([value for one in samples for value in one.logprobs])).abs().mean().item()
