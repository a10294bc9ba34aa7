"""`table`: methods against test sets, with the tokens that they spent and a test of one against the rest."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.commands.scores.compare import differing, shares_of_parts, variant_settings, variant_sources
from espalier.commands.scores.table_text import AVERAGE, score_table, significance_table
from espalier.evaluate.score import NEGATED
from espalier.evaluate.statistics import holm, mean_interval, p_against_zero
from espalier.rundir.best_model import describe_ending
from espalier.rundir.directory import RunDirectory
from espalier.rundir.fingerprints import decides_episodes
from espalier.rundir.suite_records import conditions_of, starting_records, trained_records

_log = logging.getLogger(__name__)

_VALIDATION = "validation"
_OF_THE_START = ("model.name", "run.start_from", "teacher.name", "eval.metric", "eval.samples", "stages.")
"""What the starting model's score depends on, besides the settings of its episodes."""


@dataclass
class _Method:
    settings: dict[str, Any]
    made: dict[str, Any]
    """What its runs were made from, and the conditions of each suite."""
    scores: dict[str, dict[int, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    """By suite and the run's seed, one for each evaluation."""
    spent: dict[int, dict[str, int]] = field(default_factory=dict)


def table(
    runs: Sequence[str | os.PathLike[str]], *, test: str | None = None, untrained: bool = False
) -> dict[str, Any]:
    """The `methods`, their `tests`, and both as `markdown` and `latex`. A sweep's folder stands for its runs.

    `test` names the method to test against the best other one. By default it is `c3`, if that is there.
    `untrained` adds a first row for the model that the runs started from.
    """
    found, starts, finished = list[_Method](), list[_Method](), list[RunDirectory]()
    for directory in _directories(runs):
        summary, settings = directory.summary(), variant_settings(directory)
        records = _records(directory) if summary["status"] == "finished" else []
        if not records:
            _log.warning(
                "%s is left out, as it has no final score. %s", directory.path, describe_ending(directory)
            )
            continue
        finished.append(directory)
        _add_run(_method_for(found, settings, variant_sources(directory), records), directory, records)
        if untrained:
            _add_start(starts, directory)
    if not found:
        raise InputError(
            "No run has a final score. Name finished runs that were validated or scored on suites."
        )
    methods = dict(zip(_labels(found), found, strict=True))
    if test is not None and test not in methods:
        raise InputError(f"--test {test} is not a row of the table. {suggest(test, methods)}")
    for directory in finished if untrained else ():
        if _start_settings(directory) not in (start.settings for start in starts):
            raise InputError(
                f"The starting model of {directory.path} has no score. {_how_to_score(directory)}"
            )
    rows = [*map(_row, _labels(starts), starts), *map(_row, methods, found)]
    tests = _tests(methods, test or "c3")
    if not tests and len(methods) > 1 and (test or "c3") in methods:
        _log.warning(
            "There is no test, as no other method shares two seeds and a suite with %s.", test or "c3"
        )
    tables = [score_table(rows), *([significance_table(tests)] if tests else [])]
    texts = {form: "\n\n".join(getattr(one, form)() for one in tables) for form in ("markdown", "latex")}
    return {"methods": rows, "tests": tests, **texts}


def _directories(runs: Sequence[str | os.PathLike[str]]) -> list[RunDirectory]:
    found = []
    for directory in map(RunDirectory, runs):
        inner = [] if directory.exists else sorted(directory.path.glob("*/summary.json"))
        found += [RunDirectory(path.parent) for path in inner] or [directory]
    return found


def _method_for(
    known: list[_Method],
    settings: dict[str, Any],
    sources: Mapping[str, str],
    records: Sequence[Mapping[str, Any]],
) -> _Method:
    """The row that these scores may be pooled in. If there is none yet, it is added."""
    conditions = {f"{r['suite']}.{name}": value for r in records for name, value in conditions_of(r).items()}
    made = {**sources, **conditions}
    alike = (one for one in known if one.settings == settings and not differing(made, [one.made]))
    if (method := next(alike, None)) is None:
        known.append(method := _Method(settings, {}))
    method.made |= made
    return method


def _records(directory: RunDirectory, *, of_start: bool = False) -> list[dict[str, Any]]:
    """A loss or a KL has a column of its own, so that it is never tested against a reward."""
    summary = directory.summary()
    step, score = (0, summary["eval"]["before"]) if of_start else (summary["step"], summary["eval"]["after"])
    if records := trained_records(directory):
        records = starting_records(directory, records) if of_start else records
    elif score:
        records = [{**score, "suite": _VALIDATION, "seed": 0, "in_average": True, "step": step}]
    names = (NEGATED.get(record.get("measure", "")) for record in records)
    return [
        record | {"suite": f"{record['suite']} ({name})"} if name else record
        for record, name in zip(records, names, strict=True)
    ]


def _add_run(method: _Method, directory: RunDirectory, records: Sequence[Mapping[str, Any]]) -> None:
    if (seed := directory.frozen_config()["run"]["seed"]) in method.spent:
        _log.warning("%s is left out, as it repeats the settings and seed of an earlier run.", directory.path)
        return
    _add_scores(method, seed, records)
    ledger = [row for stage in (*directory.earlier_stages(), directory) for row in stage.ledger()]
    roles = [counts for row in ledger for counts in row["roles"].values()]
    method.spent[seed] = {
        kind: sum(counts[kind] for counts in roles) for kind in ("prompt_tokens", "generated_tokens")
    }
    method.spent[seed]["evaluator_calls"] = sum(row["evaluator_calls"] for row in ledger)


def _add_start(starts: list[_Method], directory: RunDirectory) -> None:
    """Runs that share their start count once. What an earlier stage handed on differs from seed to seed."""
    if not (records := _records(directory, of_start=True)):
        return
    settings, sources = _start_settings(directory), variant_sources(directory)
    run = directory.frozen_config()["run"]
    is_handed_on = bool(run.get("start_from") and not settings["run.start_from"])
    if trained_records(directory) and not is_handed_on:
        del sources["data"]  # suites bring their own
    method, seed = _method_for(starts, settings, sources, records), run["seed"] * is_handed_on
    _add_scores(method, seed, records)
    method.spent[seed] = dict.fromkeys(("prompt_tokens", "generated_tokens", "evaluator_calls"), 0)


def _start_settings(directory: RunDirectory) -> dict[str, Any]:
    """With the row's label in the place of the credit rule. A `start` has been trained by an earlier run."""
    label = "start" if directory.frozen_config()["run"].get("start_from") else "untrained"
    settings = variant_settings(directory).items()
    own = {key: value for key, value in settings if decides_episodes(key) or key.startswith(_OF_THE_START)}
    return own | {"credit.name": label, "run.steps": 0}


def _how_to_score(directory: RunDirectory) -> str:
    if trained_records(directory):
        return f"Run `espalier suites {directory.path} eval.step=0`."
    return "Train with eval.before=true, or score suites on a run, and again with eval.step=0."


def _add_scores(method: _Method, seed: int, records: Sequence[Mapping[str, Any]]) -> None:
    scores, averaged = defaultdict[str, list[float]](list), defaultdict[int, list[float]](list)
    for record in records:
        scores[record["suite"]].append(record["score"])
        averaged[record["seed"]] += [record["score"]] * record["in_average"]
    if len({record["suite"] for record in records if record["in_average"]}) > 1:
        scores[AVERAGE] = [fmean(own) for own in averaged.values() if own]
    for suite, own in scores.items():
        method.scores[suite].setdefault(seed, own)


def _labels(methods: Sequence[_Method]) -> list[str]:
    """The credit rule, and whatever else tells apart the methods that share one."""
    labels = []
    for method in methods:
        own = method.settings
        alike = [m.settings for m in methods if m.settings["credit.name"] == own["credit.name"]]
        apart = {key: own[key] for key in own if any(other.get(key) != own[key] for other in alike)}
        apart |= differing(method.made, (m.made for m in methods if m.settings == own))
        steps = {value for key, value in method.made.items() if key.endswith(".step")} - {own["run.steps"]}
        apart = {key: value for key, value in apart.items() if not key.endswith(".step")}
        apart |= {"step": min(steps)} if steps else {}
        labels.append(" ".join([own["credit.name"], *(f"{key}={value}" for key, value in apart.items())]))
    return labels


def _row(label: str, method: _Method) -> dict[str, Any]:
    """The deviation is over runs, or over the evaluations of a single run."""
    scores = {}
    for suite, by_seed in method.scores.items():
        values = (
            [fmean(own) for own in by_seed.values()] if len(by_seed) > 1 else next(iter(by_seed.values()))
        )
        scores[suite] = {
            "mean": fmean(values),
            "std": stdev(values) if values[1:] else None,
            "values": values,
        }
    spent = list(method.spent.values())
    return {
        "method": label,
        "runs": len(spent),
        "scores": scores,
        **{k: fmean(s[k] for s in spent) for k in spent[0]},
    }


def _tests(methods: Mapping[str, _Method], subject: str) -> list[dict[str, Any]]:
    """Against the other method that leads on the first suite, paired by seed, with Holm's correction."""
    own = methods[subject].scores if subject in methods else {}
    first = next(iter(own), "")

    def is_comparable(other: _Method, suite: str) -> bool:
        """Whether it has that suite, with the same problems and decoding."""
        is_whole_mix = suite.partition(" (")[0] == _VALIDATION
        if is_whole_mix and shares_of_parts(other.settings) != shares_of_parts(methods[subject].settings):
            return False
        keys = (f"{suite}.problems", f"{suite}.temperature")
        return suite in other.scores and all(other.made.get(k) == methods[subject].made.get(k) for k in keys)

    rivals = {label: m.scores for label, m in methods.items() if label != subject and is_comparable(m, first)}
    if not rivals:
        return []
    rival = max(rivals, key=lambda label: fmean(map(fmean, rivals[label][first].values())))
    tests: list[dict[str, Any]] = []
    for suite in (suite for suite in own if suite != AVERAGE and is_comparable(methods[rival], suite)):
        theirs = rivals[rival][suite]
        gaps = [fmean(scores) - fmean(theirs[seed]) for seed, scores in own[suite].items() if seed in theirs]
        if (p := p_against_zero(gaps)) is not None:
            low, high = mean_interval(gaps)
            names = {"method": subject, "against": rival, "suite": suite, "seeds": len(gaps)}
            tests.append({**names, "difference": fmean(gaps), "low": low, "high": high, "p": p})
    return [{**test, "holm_p": p} for test, p in zip(tests, holm([test["p"] for test in tests]), strict=True)]
