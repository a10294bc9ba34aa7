"""`online estimate`: a candidate goes through a log as if it had been there, and its choices are scored."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from espalier.base.errors import InputError, suggest
from espalier.base.progress import progress
from espalier.config.layers import Overrides, Source
from espalier.online.config import OnlineConfig, load_online_config
from espalier.online.estimates.estimators import Evidence
from espalier.online.estimates.outcomes import Outcomes, read_outcomes
from espalier.online.estimates.scores import score
from espalier.online.estimates.timeline import as_it_happened
from espalier.online.log.importing import Rows, read_log_file
from espalier.online.log.replay import Decided, replay
from espalier.online.log.rows import FAILED, LogRow
from espalier.online.state import read_log

_WORTH_A_LABEL = 0.1


def estimate_online(
    source: Source,
    overrides: Overrides = (),
    *,
    state: str | os.PathLike[str] | None = None,
    log: Rows | None = None,
    retired: Collection[str] = (),
    measure: str | None = None,
    silence: str | float | None = None,
    last: int | None = None,
) -> dict[str, Any]:
    """Score the learner that `source` describes on a `state`, or on a `log` of rows. It writes nothing.

    The rows may name actions that were `retired`. `silence` is what it means that no feedback came. With
    `last`, the candidate learns from the whole log and is scored on that many of its latest decisions. An
    estimate that the log cannot support is None, and `refusal` says why.
    """
    if (state is None) == (log is None):
        raise InputError("Name one log: a learner's file as --state, or a file of rows as --log.")
    if last is not None and not (isinstance(last, int) and last > 0):
        raise InputError(f"--last {last} is not valid. Give a number of decisions, from 1.")
    if state is not None:
        stored = read_log(state)
        config, rows = load_online_config(source, overrides, stored_rule=stored.rule), stored.rows
        _check_actions(config, rows, stored.actions)
    else:
        config = load_online_config(source, overrides)
        rows = read_log_file(log or [], list(config.task.actions), retired)
        _check_actions(config, rows)
    rows = as_it_happened(rows)
    # Examples were never decided, and the lessons from before a reset are no longer learned.
    if not (decisions := [row for row in rows if row.action is not None and row.step][-(last or 0) :]):
        raise InputError("The log has no decisions to score, which are rows with an action. Make some first.")
    actions = sorted(set(config.task.actions).union(*(row.named_actions() for row in rows)))
    outcomes = read_outcomes(decisions, actions, config.task.good_above, measure, silence)
    decided, failed_lessons = _play(config, rows)
    scored = [decided[row.id] for row in outcomes.rows]
    failures = [one.error or "All its allowed actions are retired." for one in scored if not one.behaviour]
    if len(failures) == len(scored):
        raise InputError(f"{config.rule.name} could make none of the decisions. The first: {failures[0]}")
    counts = {
        "decisions": len(decisions),
        "scored": len(scored),
        "recent": outcomes.recent,
        "silent": outcomes.silent,
        "examples": sum(row.action is None for row in rows),
        "without_probability": sum(not (row.probability or row.behaviour) for row in outcomes.rows),
        "without_time": sum(None in (row.time, row.latest.time) for row in outcomes.rows if row.latest),
        "without_label": sum(not (row.latest and row.latest.correct) for row in outcomes.rows),
        "failed_decisions": len(failures),
        "failed_lessons": failed_lessons,
    }
    evidence = _evidence(outcomes, scored, actions)
    scores = score(evidence, outcomes.scale, outcomes.refusal)
    unjudged = np.flatnonzero(evidence.unjudged >= _WORTH_A_LABEL) if outcomes.measure == "accuracy" else ()
    about = {"rule": config.rule.name, "measure": outcomes.measure, "failure": next(iter(failures), None)}
    return about | counts | scores | {"to_label": [outcomes.rows[place].id for place in unjudged]}


def _check_actions(config: OnlineConfig, rows: Sequence[LogRow], current: Collection[str] = ()) -> None:
    """Only whole distributions tell which actions there were. No row may yet name a `current` one."""
    known = set(current).union(*(row.named_actions() for row in rows))
    if any(row.behaviour for row in rows) and (
        new := [one for one in config.task.actions if one not in known]
    ):
        raise InputError(
            f"The log has no action {new[0]!r}, so it cannot say when that is right. "
            f"Leave it out of task.actions. {suggest(new[0], known)}"
        )


def _play(config: OnlineConfig, rows: Sequence[LogRow]) -> tuple[dict[str, Decided], int]:
    """What the candidate makes of each row, and how many of its lessons failed."""
    rule, decided, failed = config.rule.started(config.load_policy()), {}, 0
    with progress(f"Replaying with {rule.name}", len(rows), "rows") as advance:
        for event in replay(rows, rule):
            if isinstance(event, Decided):
                decided[event.row.id] = event
                advance()
            else:
                failed += event.fate in FAILED
    return decided, failed


def _evidence(outcomes: Outcomes, decided: Sequence[Decided], actions: Sequence[str]) -> Evidence:
    def table(each: Sequence[Mapping[str, float] | None]) -> Any:
        found = np.array([[(probs or {}).get(name, 0.0) for name in actions] for probs in each], float)
        return found / np.maximum(found.sum(1, keepdims=True), 1e-300)

    rows, bounds = outcomes.rows, np.array(outcomes.bounds, float)
    return Evidence(
        taken=np.array([actions.index(str(row.action)) for row in rows]),
        logging=table([row.behaviour or _guessed_behaviour(row, actions) for row in rows]),
        is_whole=np.array([bool(row.behaviour) or row.probability in (None, 1) for row in rows]),
        candidate=table([one.behaviour for one in decided]),  # a row of zeros earns the worst outcome
        belief=table([one.row.probs for one in decided]),
        least=bounds[:, :, 0],
        most=bounds[:, :, 1],
    )


def _guessed_behaviour(row: LogRow, actions: Sequence[str]) -> dict[str, float]:
    """With no probability at all, no other action is in reach, and the row counts as it does in a replay."""
    others, chance = set(row.allowed or actions) - {str(row.action)}, row.probability or 1.0
    return {name: (1 - chance) / len(others) for name in others} | {str(row.action): chance}
