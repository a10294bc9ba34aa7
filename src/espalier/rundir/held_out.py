"""A run's split: drawn once, stored with the run, and read back for a resume, a fork or a score."""

import functools
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from espalier.base.allocator import collecting_rarely
from espalier.base.errors import InputError
from espalier.base.files import write_text
from espalier.base.keys import identity
from espalier.config.model import Config
from espalier.config.parts import naming
from espalier.envs.protocol import Env, Problem
from espalier.evaluate.mixture import Mixture
from espalier.evaluate.openings import DuplicateRule, IdsAndOpenings, Openings, with_ids
from espalier.evaluate.problems import (
    Problems,
    Split,
    generate_problem,
    limited,
    read_problems,
    training_rows,
    unique,
)
from espalier.evaluate.questions import questions_of
from espalier.evaluate.splitting import draw_split, legacy_split
from espalier.rollout.event_loop import EventLoop
from espalier.rundir.directory import RunDirectory

_log = logging.getLogger(__name__)

SPLIT_FILE = "held_out.json"
ROWS, VALIDATION = "the rows of env.data", "the validation problems"
"""The names of their hashes among a run's inputs."""


def ids_of(problems: Sequence[Problem]) -> str:
    return identity([problem.id for problem in problems])


def inputs_of(problems: Problems, part: str) -> dict[str, str]:
    """The hashes of its rows and of its validation problems, as a run's inputs name them."""
    lists = {ROWS: problems.rows, VALIDATION: problems.validation}
    return {input_name(name, part): ids_of(own) for name, own in lists.items() if own is not None}


def input_name(name: str, part: str) -> str:
    return f"{name} in the part {part}" if part else name


def openings_of(config: Config, events: EventLoop) -> Openings:
    return Openings(config.make_env, config.rollout, events)


def open_problems(
    config: Config, events: EventLoop, run: RunDirectory | None = None, later: Sequence[Config] = ()
) -> Mixture:
    """On the split that `run` has, or on a new one that also holds out what `later` stages score."""
    parts, are_new = dict[str, Problems](), dict[str, frozenset[str]]()
    for name, part in config.parts.items():
        with naming(name), collecting_rarely():
            env, openings = part.make_env(), openings_of(part, events)
            rows = training_rows(env)
            if run is None or (split := _split_of(run, part, env, rows)) is None:
                stages = (part, *(one for stage in later for one in stage.parts.values()))
                scored = [_scored_by(stage, part, events) for stage in stages]
                split = draw_split(env, rows, part.eval, openings, [one for own, _ in scored for one in own])
                are_new[name] = frozenset(key for _, questions in scored for key in questions)
            parts[name] = Problems(env, rows, split, openings, config.run.seed, config.eval.exclude, name)
    _keep_apart(config, parts, are_new)
    return Mixture(parts, config.weights)


def _split_of(run: RunDirectory, config: Config, env: Env, rows: list[Problem] | None) -> Split | None:
    if is_legacy(run):
        return legacy_split(env, rows, config.eval, config.rollout.timeout)
    if (stored := read_split(run, config.part)) and _fits(stored, rows):
        return replace(stored, validation=_unchanged_validation(env, stored, config, rows))
    return None


def _keep_apart(config: Config, parts: dict[str, Problems], are_new: Mapping[str, frozenset[str]]) -> None:
    """No part trains on a question that another scores. `are_new` has those of later stages, by part."""
    splits = {name: problems.split for name, problems in parts.items()}

    @functools.cache
    def questions(name: str) -> set[str]:
        scored, own = [*splits[name].validation, *splits[name].spare], parts[name]
        in_suites = own.questions(_suite_rows(config.parts[name], logging.DEBUG), are_rows=True)
        return in_suites | own.questions(scored, are_rows=bool(splits[name].openings))

    for name, later in are_new.items():
        if (others := [other for other in parts if other != name]) or later:
            # Where neither side's openings tell problems apart, their questions do not either.
            telling = [
                o for o in others if splits[o].duplicates.by_opening or splits[name].duplicates.by_opening
            ]
            held = frozenset(key for other in others for key in splits[other].held)
            parts[name].hold_out(held, later.union(*map(questions, telling)))


def is_legacy(run: RunDirectory) -> bool:
    return "split" not in run.frozen_config()["provenance"]


def _split_file(run: RunDirectory, part: str) -> Path:
    return run.path / (SPLIT_FILE.replace(".", f".{part}.") if part else SPLIT_FILE)


def write_split(run: RunDirectory, split: Split, part: str) -> None:
    if split.is_legacy:
        return
    values = {
        **{name: getattr(split, name) for name in ("pool", "overlap", "period", "openings", "shared")},
        **{name: [_stored(p) for p in getattr(split, name)] for name in ("validation", "spare")},
        "held": sorted(split.held),
        "questions": sorted(split.questions),
        "by_opening": split.duplicates.by_opening,
        "common": sorted(split.duplicates.common),
    }
    write_text(_split_file(run, part), json.dumps(values))


def read_split(run: RunDirectory, part: str) -> Split | None:
    """A problem's content is None where JSON could not hold it."""
    file = _split_file(run, part)
    if not file.is_file():
        return None
    try:
        values = json.loads(file.read_bytes())
        return Split(
            validation=[Problem(**one) for one in values["validation"]],
            spare=[Problem(**one) for one in values["spare"]],
            held=frozenset(values["held"]),
            questions=frozenset(values.get("questions", ())),
            shared=values.get("shared", 0),
            pool=values["pool"] and [(id, opening) for id, opening in values["pool"]],
            duplicates=DuplicateRule(values["by_opening"], frozenset(values["common"])),
            **{name: values[name] for name in ("overlap", "period", "openings")},
        )
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{file} is damaged. Put it back, or delete it to draw the split again from unchanged data."
        ) from None


def as_they_are_now(
    stored: Sequence[Problem], split: Split, config: Config, events: EventLoop
) -> list[Problem]:
    """A row that was edited since the run, as to correct its answer, is found by its opening."""
    env, source = config.make_env(), config.eval.data or config.env.data
    if source is None:
        return [
            p if p.content is not None else generate_problem(env, p.seed, config.rollout.timeout)
            for p in stored
        ]
    rows: dict[str, Problem] = {}
    try:
        rows = {row.id: row for row in read_problems(env, source)}
    except InputError:
        if any(problem.content is None for problem in stored):
            raise
    edited: dict[str, list[Problem]] = defaultdict(list)
    if any(problem.id not in rows for problem in stored):
        old = {*split.openings, *(id for id, _ in split.pool or ())}
        new = [row for id, row in rows.items() if id not in old]
        for row, opening in zip(new, openings_of(config, events).of_rows(new), strict=True):
            edited[split.duplicates.key(row.id, opening)].append(row)
    found = []
    for problem in stored:
        alike = edited[split.openings[problem.id]]
        found.append(rows.get(problem.id) or (replace(alike.pop(0), seed=problem.seed) if alike else problem))
    if lost := next((problem for problem in found if problem.content is None), None):
        raise InputError(
            f"{lost.place}, which the run held out, is no longer in {source}. Put it back, or set eval.data."
        )
    return found


def _fits(split: Split, rows: list[Problem] | None) -> bool:
    """Whether its rows are still there. If not, the comparison of the run's inputs says so."""
    return {id for id, _ in split.pool or ()} <= {row.id for row in rows or ()}


def _unchanged_validation(
    env: Env, split: Split, config: Config, rows: list[Problem] | None
) -> list[Problem]:
    """Read or generated again, so that a change shows in the run's inputs."""
    if config.eval.data is not None:
        return limited(read_problems(env, config.eval.data), config.eval)
    if rows is None:
        return [generate_problem(env, problem.seed, config.rollout.timeout) for problem in split.validation]
    by_id = {row.id: row for row in rows}
    return [by_id[problem.id] for problem in split.validation if problem.id in by_id]


def _scored_by(stage: Config, config: Config, events: EventLoop) -> tuple[IdsAndOpenings, set[str]]:
    """A stage's suites, and its validation set unless it is `config` itself, as `config` would show them.

    Another environment opens them in its own way, so then their questions come too.
    """
    env, is_alike = stage.make_env(), stage.env_class is config.env_class
    openings = openings_of(config if is_alike else stage, events)
    rows, made = _suite_rows(stage, logging.WARNING), list[Problem]()
    if stage is not config:
        split = draw_split(env, training_rows(env), stage.eval, openings_of(stage, events))
        (rows if split.openings else made).extend([*split.validation, *split.spare])
    known = with_ids([*rows, *made], [*openings.of_rows(rows), *openings.of(made)])
    if is_alike:
        return known, set()
    pairs = [*questions_of(rows, openings, are_rows=True), *questions_of(made, openings, are_rows=False)]
    return known, {key for pair in pairs for key in pair}


def _suite_rows(config: Config, level: int) -> list[Problem]:
    """A suite need not be at hand yet, and `suites` refuses one that was trained on."""
    env, rows = config.make_env(), list[Problem]()
    for name, suite in config.eval.suites.items():
        try:
            rows += unique(read_problems(env, suite.data))
        except InputError as error:
            _log.log(level, "The suite %s cannot be read, so it is not held out: %s", name, error)
    return rows


def _stored(problem: Problem) -> dict[str, Any]:
    content = None
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(problem.content)) == problem.content:
            content = problem.content
    return {"content": content, "id": problem.id, "seed": problem.seed, "place": problem.place}
