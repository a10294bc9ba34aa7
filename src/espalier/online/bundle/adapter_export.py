"""The files of a bundle of `online-sdft`, and the proof that they learn as torch does."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from espalier.base.errors import EspalierError, first_line
from espalier.online.bundle.graphs import flat_adapter, write_graphs
from espalier.online.bundle.manifest import SAMPLE_TEXT, origin, write_runner
from espalier.online.config import OnlineConfig
from espalier.online.lessons import Feedback, Lesson, Observed
from espalier.online.policy import ChoicePolicy
from espalier.online.rule import OnlineRule, replay_rng, teach
from espalier.online.rules import OnlineSdft


def write(config: OnlineConfig, policy: ChoicePolicy, bundle: Path) -> dict[str, Any]:
    """Returns its part of the manifest."""
    from espalier.online.bundle import files, runner

    flat = replace(config, model=config.model.model_copy(update={"layout": "flat"})).load_language_model()
    try:
        write_graphs(flat, bundle, is_split=policy.frozen is not None)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        reason = first_line(error)[:200]
        raise EspalierError(f"{config.model.name} could not be traced to ONNX: {reason}") from error
    flat_adapter(policy).numpy().astype("<f4").tofile(bundle / "adapter.bin")
    tokenizer = Tokenizer.from_str(policy.model.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.save(str(bundle / "tokenizer.json"), pretty=False)
    write_runner(bundle, files, runner)
    prompts, lora = policy.prompts, config.model.lora
    assert lora is not None
    return {
        "format": runner.FORMAT,
        "model": origin(config.model.name, config.model.revision),
        "lora": {"rank": lora.rank, "alpha": lora.alpha, **policy.layout()}
        | {"shapes": {name: list(weight.shape) for name, weight in policy.model.masters.items()}},
        "code_ids": prompts.code_ids,
        "prompts": {"student": prompts.frame(), "teacher": prompts.frame(for_teacher=True)},
        "probe": {"text": SAMPLE_TEXT, "ids": prompts.student(SAMPLE_TEXT)},
    }


def prove(rule: OnlineRule, policy: ChoicePolicy, bundle: Path, state: Path) -> dict[str, Any]:
    """The runner and the rule get the same lessons, until both have trained."""
    from espalier.online.bundle.runner import Runner

    assert isinstance(rule, OnlineSdft)
    shipped, runner = policy.adapter(), Runner(bundle, state)
    rule = rule.started(policy)
    policy.restore(shipped, updates=0)
    before = runner.probs(SAMPLE_TEXT)
    lessons = [
        follow(runner, rule, f"Case {step}{'!' * step}", step % len(runner.actions), step)
        for step in range(rule.warmup + 1)
    ]
    gap = float(np.max([found for found, _, _ in lessons]))  # unlike max, it keeps a NaN
    _, loss, seconds = lessons[-1]
    if loss is None or not np.isfinite(loss) or np.array_equal(before, runner.probs(SAMPLE_TEXT)):
        raise EspalierError("The bundle did not learn, so it was not written. Check the learning rate.")
    return {"updates": policy.updates, "loss": loss, "gap": gap, "lesson_seconds": round(seconds, 3)}


def follow(
    runner: Any, rule: OnlineRule, text: str, label: int, step: int
) -> tuple[float, float | None, float]:
    """One lesson for both. The gap between their probabilities after it, and the runner's loss and time."""
    snapshot, probs = runner.decide(text), rule.policy.probs(text)
    action = runner.actions.index(snapshot["action"])
    teach(rule, Lesson(Observed(text), action, Feedback((label,), "noted"), probs, probs), step, seed=0)
    start = time.perf_counter()
    loss = runner.learn(snapshot, runner.actions[label], "noted", replay_rng(0, step))
    seconds = time.perf_counter() - start
    return float(np.abs(runner.probs(text) - rule.policy.probs(text)).max()), loss, seconds
