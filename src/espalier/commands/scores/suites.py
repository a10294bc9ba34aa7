"""`suites`: a run's scores on its test sets."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from espalier.base.errors import EspalierError, InputError
from espalier.base.files import read_record, write_text
from espalier.base.keys import identity
from espalier.config.layers import Overrides, Source
from espalier.config.model import Config
from espalier.envs.protocol import Problem
from espalier.evaluate.problems import in_part, read_problems, unique
from espalier.evaluate.statistics import wilson_interval
from espalier.rundir.exposure import Exposure, exposure_of
from espalier.rundir.fingerprints import PLAYER, fingerprint
from espalier.rundir.held_out import ids_of
from espalier.rundir.sources import choose_model, open_source
from espalier.rundir.suite_records import FIELDS, record_file
from espalier.workers.build import open_rollouts
from espalier.workers.rollouts import workspace

_log = logging.getLogger(__name__)

_NOT_OF_SUITES = (PLAYER, "eval.seed", "eval.temperature")


def score_suites(source: Source, overrides: Overrides = (), *, dry_run: bool = False) -> list[dict[str, Any]]:
    """A record for each of `eval.suites` and `eval.repeats`. A run stores them, and none is made twice.

    A run's last checkpoint is scored, as its best was chosen on problems that a suite may share.
    """
    run, config = open_source(source, overrides)
    run = None if "model.name" in config.overridden else run  # another model's scores are not the run's
    wanted = config.eval
    if not wanted.suites:
        raise InputError("eval.suites is empty. Add one, as in eval.suites.test.data=test.jsonl.")
    seeds = range(wanted.seed, wanted.seed + wanted.repeats)
    plans = [
        {"suite": name, "seed": s, **one.model_dump(exclude=None if one.part else {"part"})}
        for name, one in wanted.suites.items()
        for s in seeds
    ]
    if dry_run:
        return plans
    if run is not None and wanted.step is None:
        config = replace(
            config, eval=wanted.model_copy(update={"step": max(run.checkpoints.steps(), default=0)})
        )
    step, checkpoint = choose_model(run, config)
    problems, marks = suite_problems(config), fingerprint(config, checkpoint)
    records, rollouts, counts = [], None, dict[str, dict[str, int | None]]()
    with workspace() as events:
        for position, plan in enumerate(plans):
            own = problems[plan["suite"]]
            conditions = _conditions(plan, own, config, marks)
            key, path = identity([conditions, marks[PLAYER]]), run and record_file(run, step, plan)
            record = read_record(path, FIELDS) if path else None
            if not record or record["key"] != key:
                if rollouts is None:
                    counts = _check_unseen(exposure_of(run, step, config, events), problems, config)
                    rollouts = open_rollouts(config, events, checkpoint)
                changes = {name: plan[name] for name in ("samples", "temperature", "seed")}
                score = rollouts.evaluate_part(own, None, step, **changes)
                if score.score is None:
                    raise EspalierError(f"The score of {plan['suite']} is {score}.")
                _log.info("%s, seed %d: %s", plan["suite"], plan["seed"], score)
                draws = [value >= 1 for rewards in score.rewards.values() for value in rewards]
                record = {
                    **score.to_dict(),
                    **counts.get(plan["suite"], {}),
                    "wilson_over_draws": wilson_interval(sum(draws), len(draws)),
                    **{"step": step, "key": key, "conditions": conditions, "rewards": score.rewards},
                }
            records.append(record | plan | {"position": position})
            if path:
                path.parent.mkdir(exist_ok=True)
                write_text(path, json.dumps(records[-1]))
    return records


def suite_problems(config: Config) -> dict[str, list[Problem]]:
    found = {}
    for name, suite in config.eval.suites.items():
        (env := (part := config.part_named(suite.part or "")).make_env()).check(training=False)
        found[name] = in_part(unique(read_problems(env, suite.data)), part.part)
    return found


def _conditions(
    plan: Mapping[str, Any], problems: Sequence[Problem], config: Config, marks: Mapping[str, Any]
) -> dict[str, Any]:
    """What scores of different weights must share to be pooled."""
    return {
        "problems": ids_of(problems)[:8],
        "samples": plan["samples"],
        "temperature": config.rollout.temperature if plan["temperature"] is None else plan["temperature"],
        "setup": identity({key: value for key, value in marks.items() if key not in _NOT_OF_SUITES})[:8],
    }


def _check_unseen(
    exposure: Exposure | None, suites: Mapping[str, Sequence[Problem]], config: Config
) -> dict[str, dict[str, int | None]]:
    """A suite that was named only after training could not be held out."""
    counts = {name: exposure.counts(own, config.parts) if exposure else {} for name, own in suites.items()}
    for name, count in counts.items():
        if config.eval.exclude and (trained := count.get("trained_on")):
            raise InputError(
                f"The model was trained on {trained} of the {len(suites[name])} problems of the suite "
                f"{name}. Remove them, train with the suite in eval.suites, or set eval.exclude=false to "
                "score them too."
            )
    return counts
