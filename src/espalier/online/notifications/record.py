"""One played stream as a run directory, which `espalier view` opens like any other."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

from espalier.base.logs import write_log
from espalier.evaluate.statistics import wilson_interval
from espalier.online.notifications.harness import Played
from espalier.online.notifications.stream import REGIMES, ROUTES
from espalier.rundir.directory import FORMAT, RunDirectory
from espalier.rundir.provenance import write_frozen
from espalier.trace.notes import lesson_notes
from espalier.trace.record import Decision, Tree
from espalier.trace.store import write_trees
from espalier.trace.tokens import Tokens

STEP_DECISIONS = 20
"""The decisions in one row of the metrics."""


def record_stream(
    directory: RunDirectory,
    played: Sequence[Played],
    frozen: Mapping[str, Any],
    code_ids: Sequence[int],
    seconds: float,
) -> None:
    """The summary comes last, so a stream that has one is whole."""
    write_frozen(directory, frozen)
    directory.trace_file(1).parent.mkdir(exist_ok=True)
    blocks = [played[start : start + STEP_DECISIONS] for start in range(0, len(played), STEP_DECISIONS)]
    for step, block in enumerate(blocks, 1):
        trees = [Tree([_decision(one, code_ids, played[-1].updates)]) for one in block]
        write_trees(directory.trace_file(step), trees, step)
    rows = [{"step": step, **_scores(block)} for step, block in enumerate(blocks, 1)]
    write_log(directory.metrics_file, rows)
    right = [one.route == one.event.preference for one in played]
    low, high = wilson_interval(sum(right), len(right))
    fates = Counter(one.fate.word for one in played)
    result = _scores(played) | {
        "regimes": {
            name: _scores([one for one in played if one.event.notification.regime == name])
            for name in REGIMES
        },
        "updates": played[-1].updates,
        "censored": sum(one.released is not None and one.feedback.is_censored for one in played),
        "pending": fates["pending"],
        "fates": fates,
        "seconds": seconds,
        "decision_seconds": median(one.seconds for one in played),
        "right": list(map(int, right)),
        "regrets": [round(one.event.regret(one.route), 4) for one in played],
    }
    score = {"score": fmean(right), "n": len(right), "low": low, "high": high, "measure": "accuracy"}
    directory.write_summary(
        {
            "format": FORMAT,
            "status": "finished",
            "reason": None,
            "step": len(blocks),
            "model": None,
            "eval": {"before": None, "after": score, "baselines": {}},
            "online": result,
        }
    )


def _scores(played: Sequence[Played]) -> dict[str, Any]:
    return {
        "accuracy": fmean(one.route == one.event.preference for one in played),
        "regret": math.fsum(one.event.regret(one.route) for one in played),
        "reward": fmean(one.feedback.reward or 0 for one in played),
    }


def _decision(one: Played, code_ids: Sequence[int], updates: int) -> Decision:
    """Late feedback is attached to the decision that earned it. Without any, that is unscored."""
    heard = one.released is not None
    return Decision(
        id=f"{one.step}/0",
        group=one.step,
        turn=1,
        context=Tokens(one.prompt),
        tokens=[code_ids[one.route]] if one.prompt else (),
        logprobs=[math.log(one.behaviour[one.route])] if one.prompt else None,
        allowed=[sorted(code_ids)] if one.prompt else None,
        versions=[(0, one.updates)],
        messages=[{"role": "user", "content": one.event.notification.text}],
        text=ROUTES[one.route],
        rewards={"feedback": one.feedback.reward or 0} if heard else None,
        ending=one.fate.word,
        success=one.route == one.event.preference,
        metrics={"regret": one.event.regret(one.route)},
        notes={
            "decided": one.minute,
            "due": one.due,
            "released": one.released,
            "outcome": one.feedback.outcome if heard else None,
            "probs": one.probs,
            "behaviour": one.behaviour,
            "target": one.fate.target,
            **lesson_notes(ROUTES, one.fate.word, updates),
        },
    )
