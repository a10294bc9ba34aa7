"""The files of a bundle of `cases`, and the proof that they learn as the learner does."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from espalier.base.errors import EspalierError, first_line
from espalier.online.bundle.graphs import write_graph
from espalier.online.bundle.manifest import SAMPLE_TEXT, origin, write_runner
from espalier.online.cases import classifier, features
from espalier.online.cases.policy import CasePolicy
from espalier.online.config import OnlineConfig
from espalier.online.rule import OnlineRule

_log = logging.getLogger(__name__)

_LESSONS = 12


def write(config: OnlineConfig, policy: CasePolicy, bundle: Path) -> dict[str, Any]:
    """Returns its part of the manifest."""
    from espalier.online.bundle import case_runner, files

    encoder, model = policy.encoder, policy.encoder.model
    ids = encoder.tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False).ids
    model.set_attn_implementation("eager")
    try:
        write_graph(bundle / "encode.onnx", encoder.pooled, {"ids": encoder.framed(ids[:4])}, ["vector"])
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise EspalierError(
            f"{encoder.name} could not be traced to ONNX: {first_line(error)[:200]}"
        ) from error
    encoder.tokenizer.save(str(bundle / "tokenizer.json"), pretty=False)
    write_runner(bundle, files, features, classifier, case_runner)
    if count := len(policy.arrays["vectors"]):
        _log.warning(
            "The bundle holds the embeddings, tokens and numbers of %d texts from the state. Give it only to "
            "those who may read them.",
            count,
        )
    # A text's digest would tell anyone whether that text was in the log.
    arrays = policy.arrays | {"digests": np.zeros_like(policy.arrays["digests"])}
    arrays = dict(sorted(arrays.items())) | {"descriptions": policy.classifier.descriptions}
    (bundle / "start.bin").write_bytes(b"".join(values.tobytes() for values in arrays.values()))
    model_name = origin(encoder.name, encoder.revision)
    return {
        "format": case_runner.FORMAT,
        "model": model_name,
        "rule": config.rule.model_dump(mode="json") | {"encoder": model_name["name"]},
        "constants": classifier.CONSTANTS,
        "frame": encoder.frame,
        "window": encoder.window,
        "probe": {"text": SAMPLE_TEXT, "ids": ids},
        "start": [{"name": name, "type": one.dtype.str, "shape": one.shape} for name, one in arrays.items()],
    }


def prove(rule: OnlineRule, policy: CasePolicy, bundle: Path, state: Path) -> dict[str, Any]:
    """The runner and the policy get the same lessons, of which every third only says "wrong"."""
    from espalier.online.bundle.case_runner import Runner

    runner, count, gaps = Runner(bundle, state), len(policy.task.actions), []
    for step in range(_LESSONS):
        text, action = f"Case {step}{'!' * step}", step % count
        support = [one for one in range(count) if (one == action) == bool(step % 3)]
        snapshot, start = runner.decide(text), time.perf_counter()
        loss = runner.learn(snapshot, [runner.actions[one] for one in support])
        seconds = time.perf_counter() - start
        policy.learn(text, support)
        gaps.append(np.abs(runner.probs(text) - policy.probs(text)).max())
    return {
        "updates": _LESSONS,
        "loss": loss,
        "gap": float(np.max(gaps)),
        "lesson_seconds": round(seconds, 3),
    }
