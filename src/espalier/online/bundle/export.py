"""Writes a bundle, proves that it learns as torch does, and only then gives it its name."""

import json
import logging
import os
import shutil
import tempfile
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from espalier.base.errors import EspalierError, InputError, first_line, import_extra
from espalier.base.files import sync
from espalier.base.keys import identity
from espalier.config.layers import Overrides, Source
from espalier.online.bundle.graphs import OPSET, flat_adapter, write_graphs
from espalier.online.config import OnlineConfig, load_online_config
from espalier.online.lessons import Feedback, Lesson, Observed
from espalier.online.log.learned import identity_of, load_learned
from espalier.online.policy import ChoicePolicy
from espalier.online.rule import OnlineRule, replay_rng, teach
from espalier.online.rules import OnlineSdft
from espalier.online.state import StateFile
from espalier.rundir.fingerprints import commit_at_hand

_log = logging.getLogger(__name__)

TOLERANCE = 1e-3
_SAMPLE_TEXT = "Probe 12:30, naïve café\n<|endoftext|>  ✓"


def export_online(
    source: Source,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str],
    state: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Write a learner as an ONNX bundle, and return its manifest. With `state`, as it has learned so far."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    config, folder = load_online_config(source, overrides), Path(out).expanduser()
    if type(rule := config.rule) is not OnlineSdft:
        raise InputError(f"A bundle learns by online-sdft, not by {rule.name}. Set task.rule=online-sdft.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--out {out} is taken. Name a new folder.")
    on_cpu = config.model.model_copy(update={"device": "cpu", "precision": "fp32"})
    config = replace(config, model=on_cpu)
    policy = config.load_policy()
    if state is not None:
        file = StateFile(state, writable=False)
        try:
            load_learned(file, config, policy)
        finally:
            file.close()
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        draft = tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.absolute().parent)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}. Name another folder.") from None
    with draft:
        (bundle := Path(draft.name, "bundle")).mkdir()
        manifest = _write(config, policy, bundle)
        _log.info("Proving the bundle against torch.")
        manifest["proof"] = _proof(config.rule, policy, bundle, Path(draft.name, "state"))
        (bundle / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
        for path in bundle.iterdir():
            sync(path)
        bundle.replace(folder)
    return manifest


def _write(config: OnlineConfig, policy: ChoicePolicy, bundle: Path) -> dict[str, Any]:
    from espalier.online.bundle import runner

    _log.info("Tracing the graphs.")
    flat = replace(config, model=config.model.model_copy(update={"layout": "flat"})).load_policy()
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
    shutil.copyfile(runner.__file__, bundle / "runner.py")
    name, prompts, lora = config.model.name, policy.prompts, config.model.lora
    assert lora is not None
    manifest = {
        "format": runner.FORMAT,
        "identity": identity(identity_of(config, policy)),
        "model": {
            "name": Path(name).name if Path(name).is_dir() else name,
            "revision": None if Path(name).is_dir() else commit_at_hand(name, config.model.revision),
        },
        "lora": {"rank": lora.rank, "alpha": lora.alpha, **policy.layout()}
        | {"shapes": {name: list(weight.shape) for name, weight in policy.model.masters.items()}},
        "actions": list(config.task.actions),
        "code_ids": prompts.code_ids,
        "prompts": {"student": prompts.frame(), "teacher": prompts.frame(for_teacher=True)},
        "max_tokens": config.task.max_tokens,
        "probe": {"text": _SAMPLE_TEXT, "ids": prompts.student(_SAMPLE_TEXT)},
        "rule": config.rule.model_dump(mode="json"),
        "graphs": {name: _contract(bundle / f"{name}.onnx") for name in runner.GRAPHS},
        "versions": {"opset": OPSET}
        | {one: metadata.version(one) for one in ("espalier-rl", "torch", "onnxruntime", "tokenizers")},
        "files": {
            path.name: {"bytes": path.stat().st_size, "sha256": runner.sha256(path)}
            for path in sorted(bundle.iterdir())
        },
    }
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    return dict(json.loads(json.dumps(manifest)))


def _contract(path: Path) -> dict[str, Any]:
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    return {
        side: {one.name: [d.dim_value or "tokens" for d in one.type.tensor_type.shape.dim] for one in values}
        for side, values in (("inputs", graph.input), ("outputs", graph.output))
    }


def _proof(rule: OnlineRule, policy: ChoicePolicy, bundle: Path, state: Path) -> dict[str, Any]:
    """The runner and the rule get the same lessons, until both have trained."""
    from espalier.online.bundle.runner import Runner

    assert isinstance(rule, OnlineSdft)
    shipped, runner = policy.adapter(), Runner(bundle, state)
    rule = rule.started(policy)
    policy.restore(shipped, updates=0)
    before = runner.probs(_SAMPLE_TEXT)
    lessons = [
        follow(runner, rule, f"Case {step}{'!' * step}", step % len(runner.actions), step)
        for step in range(rule.warmup + 1)
    ]
    gap = float(np.max([found for found, _, _ in lessons]))  # unlike max, it keeps a NaN
    _, loss, seconds = lessons[-1]
    if loss is None or not np.isfinite(loss) or np.array_equal(before, runner.probs(_SAMPLE_TEXT)):
        raise EspalierError("The bundle did not learn, so it was not written. Check the learning rate.")
    if not gap <= TOLERANCE:
        raise EspalierError(f"The bundle's probabilities are {gap:.1e} from torch's, so it was not written.")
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
