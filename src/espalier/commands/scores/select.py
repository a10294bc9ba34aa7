"""`select`: the problems that a model sometimes solves, which are the ones that it can learn from."""

import csv
import io
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.base.files import write_text, writing
from espalier.base.keys import identity
from espalier.commands.scores.eval import open_cache
from espalier.config.launch import launch
from espalier.config.layers import Overrides, Source
from espalier.config.model import Config
from espalier.data.columnar import write_parquet
from espalier.data.text import read_text
from espalier.envs.protocol import NamedContent, Problem
from espalier.evaluate.problems import read_problems
from espalier.rollout.failures import failures
from espalier.rundir.attempts import one_at_a_time
from espalier.rundir.sources import choose_model, open_source
from espalier.trace.record import Tree
from espalier.workers.build import open_rollouts, serve_for_head
from espalier.workers.rollouts import workspace

_log = logging.getLogger(__name__)


def select(
    source: Source, overrides: Overrides = (), *, out: str | os.PathLike[str] | None = None
) -> list[dict[str, Any]]:
    """Try each problem of `env.data` several times, and write those with mixed results to a Parquet file.

    Returns a row for each problem. Called again, it goes on from the attempts that are stored. With
    `select.instances`, the file keeps what it holds of other problems.
    """
    run, config = open_source(*launch(source, overrides, "select"))
    config = replace(config.part_named(config.select.part, "select.part"), part="", rollout_changes={})
    target = Path(out or config.select.out or "").expanduser()
    if target.suffix != ".parquet" or target.is_dir():
        raise InputError("--out must name a Parquet file, as in --out selected.parquet.")
    if config.env.data is not None and target.resolve() == Path(config.env.data).resolve():
        raise InputError(
            f"--out {target} is env.data itself, whose other rows would be lost. Choose another."
        )
    step, checkpoint = choose_model(run, config)
    if serve_for_head(config, checkpoint):
        return []
    problems = _problems(config)
    with workspace() as events:
        rollouts = open_rollouts(config, events, checkpoint)
        rollouts.check_prompts(problems)
        folder = Path(config.eval.results or target.with_suffix(".trials"))
        cache = open_cache(config, None, checkpoint, folder)
        trees = rollouts.attempts(problems, None, step, cache, samples=config.select.trials)
    rows = [_summary(problem, tree) for problem, tree in zip(problems, trees, strict=True)]
    is_shard = config.select.instances is not None
    chosen = [_row(problem) for problem, row in zip(problems, rows, strict=True) if row["selected"]]
    with writing(folder), one_at_a_time(folder / "summary.csv"):
        _write_summary(folder / "summary.csv", rows, is_shard)
    with writing(target), one_at_a_time(target) if is_shard else nullcontext():
        chosen = [*(_of_other_shards(target, problems) if is_shard else ()), *chosen]
        write_parquet(target, chosen)
    if not chosen:
        _log.warning(
            "%s is empty. Raise select.trials, or use problems nearer to what the model can do.", target
        )
    if missing := sum(row["unscored"] for row in rows):
        cause = next(iter(failures(trees).most_common(1)), ("they got no reward", 0))[0]
        _log.warning("%d attempts do not count, and the same command tries them again: %s", missing, cause)
    return rows


def _problems(config: Config) -> list[Problem]:
    if config.env.data is None:
        raise InputError("select chooses among the rows of a file or a folder of tasks. Set env.data.")
    env = config.make_env()
    for warning in env.check(training=False):
        _log.warning("%s", warning)
    problems = list({problem.name: problem for problem in read_problems(env, config.env.data)}.values())
    if not isinstance(problems[0].content, NamedContent | Mapping):
        raise InputError(f"The problems of {config.env_name} are not rows, so they cannot be selected.")
    if config.select.instances is None:
        return problems
    by_name = {problem.name: problem for problem in problems}
    lines = [line.partition("#")[0].strip() for line in read_text(Path(config.select.instances)).splitlines()]
    for number, name in enumerate(lines, 1):
        if name and name not in by_name:
            advice = suggest(name, by_name)[:200]
            raise InputError(f"{config.select.instances}, line {number}: {name} is not in env.data. {advice}")
    if not any(lines):
        raise InputError(f"{config.select.instances} names no problem. Add a name on each line.")
    return [by_name[name] for name in dict.fromkeys(lines) if name]


def _summary(problem: Problem, tree: Tree) -> dict[str, Any]:
    """Where no success is reported, an attempt passes with a return of 1 or more. A failed one never does."""
    counted = [e for e in tree.episodes if e.reward is not None]
    passed = sum((e.reward or 0) >= 1 if e.last.success is None else e.last.success for e in counted)
    return {
        "instance_id": problem.name,
        "passed": passed,
        "trials": len(counted),
        "unscored": len(tree.episodes) - len(counted),
        "pass_rate": passed / len(counted) if counted else None,
        "selected": 0 < passed < len(counted),
    }


def _row(problem: Problem) -> Mapping[str, Any]:
    content: NamedContent | Mapping[str, Any] = problem.content
    return content.row if isinstance(content, NamedContent) else content


def _of_other_shards(target: Path, problems: Sequence[Problem]) -> list[Mapping[str, Any]]:
    import pyarrow.parquet

    try:
        stored = pyarrow.parquet.read_table(target).to_pylist() if target.exists() else []
    except pyarrow.ArrowException:
        raise InputError(f"{target} is no Parquet file to add this shard to. Choose another --out.") from None
    own = {identity(_as_stored(_row(problem))) for problem in problems}
    return [row for row in stored if identity(_as_stored(row)) not in own]


def _as_stored(value: Any) -> Any:
    """Parquet fills missing fields with nulls, and widens whole numbers in a column of fractions."""
    if isinstance(value, Mapping):
        return {name: _as_stored(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_stored(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _write_summary(path: Path, rows: list[dict[str, Any]], is_shard: bool) -> None:
    merged: dict[str, Mapping[str, Any]] = {}
    if is_shard and path.is_file():
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            merged = {row.get("instance_id", ""): row for row in csv.DictReader(file)}
    for row in rows:  # a spreadsheet would run a name that starts like a formula
        name = row["instance_id"]
        name = f"'{name}" if name[0] in "=+-@\t\r" else name
        merged[name] = row | {"instance_id": name}
    writer = csv.DictWriter(text := io.StringIO(), rows[0], extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(merged.values())
    write_text(path, text.getvalue())
