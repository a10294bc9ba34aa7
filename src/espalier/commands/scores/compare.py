"""`compare`: the final validation scores of runs, paired by problem."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.config.files import leaves
from espalier.config.model import PLUGINS, SECTIONS
from espalier.evaluate.statistics import difference_interval, mean_interval
from espalier.rundir.best_model import describe_ending
from espalier.rundir.directory import STAGES, RunDirectory
from espalier.rundir.provenance import made_from

_INCIDENTAL = ("run.seed", "run.time_limit", "run.memory_gb", "run.trackers", "run.wandb_", "provenance.")


@dataclass
class _Variant:
    """The runs that differ by their seed alone."""

    settings: dict[str, Any]
    sources: dict[str, str]
    runs: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    scores: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, float]] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)


def compare(runs: Sequence[str | os.PathLike[str]]) -> list[dict[str, Any]]:
    """A row for each variant of the settings. Each later one is compared with the first."""
    if not runs:
        raise InputError("There is nothing to compare. Name one or more run directories.")
    variants: list[_Variant] = []
    for directory in map(RunDirectory, runs):
        summary = directory.summary()
        settings, seed = variant_settings(directory), directory.frozen_config()["run"]["seed"]
        sources = variant_sources(directory)
        variant = next((v for v in variants if (v.settings, v.sources) == (settings, sources)), None)
        if variant is None:
            variants.append(variant := _Variant(settings, sources))
        score = summary["eval"]["after"] if summary["status"] != "running" else None
        if score is None:
            variant.missing[str(directory.path)] = f"It has no final score. {describe_ending(directory)}"
        elif seed in variant.seeds:
            variant.missing[str(directory.path)] = "It repeats the settings and seed of an earlier run."
        else:
            variant.runs.append(str(directory.path))
            variant.seeds.append(seed)
            variant.scores.append(score)
            variant.results.append(directory.results(summary["step"]))
    return [_row(variant, variants) for variant in variants]


def variant_settings(directory: RunDirectory) -> dict[str, Any]:
    """Of an earlier stage, its changes count, and not the path of the checkpoint that it handed on."""
    stages = directory.path.resolve() / STAGES

    def of(run: RunDirectory) -> dict[str, Any]:
        values = leaves(_with_newer_keys(run.frozen_config()))
        found = {key: value for key, value in values if not key.startswith(_INCIDENTAL)}
        is_handed_on = Path(found.get("run.start_from") or "").is_relative_to(stages)
        return found | {"run.start_from": None} if is_handed_on else found

    last = of(directory)
    return last | {
        f"stages.{stage.path.name}.{key}": value
        for stage in directory.earlier_stages()
        for key, value in of(stage).items()
        if value != last.get(key)
    }


def _with_newer_keys(frozen: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is newer than a run has its default there, as it does on a resume."""
    config = dict(frozen)
    for name, kind in SECTIONS.items():
        if name not in ("env", *PLUGINS):
            defaults = {key: one.default for key, one in kind.model_fields.items()}
            plain = {key: one for key, one in defaults.items() if isinstance(one, str | int | float | None)}
            config[name] = plain | config.get(name, {})
    suites = config["eval"].get("suites", {})
    config["eval"]["suites"] = {name: {"part": None} | suite for name, suite in suites.items()}
    return config


def shares_of_parts(settings: Mapping[str, Any]) -> dict[str, float]:
    """The scores of two mixes are the same measure only if these are equal."""
    weights = {k: v for k, v in settings.items() if re.fullmatch(r"env\.parts\.[^.]+\.weight", k) and v}
    return {key: round(weight / sum(weights.values()), 9) for key, weight in weights.items()}


def variant_sources(directory: RunDirectory) -> dict[str, str]:
    """A hash each of the code, the data and the starting weights, those of earlier stages included."""
    earlier = directory.earlier_stages()
    made = [made_from(run, with_start=not earlier) for run in (directory, *earlier)]
    return {kind: identity([one[kind] for one in made])[:8] for kind in made[0]}


def differing(own: Mapping[str, Any], others: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """What tells one apart from any of the others that has the same key."""
    unlike = {key for other in others for key in own if other.get(key, own[key]) != own[key]}
    return {key: value for key, value in own.items() if key in unlike}


def _row(variant: _Variant, variants: Sequence[_Variant]) -> dict[str, Any]:
    scores = [score["score"] for score in variant.scores]
    low, high = mean_interval(scores)
    keys = {key: None for other in variants for key in other.settings}
    if len(scores) == 1:
        low, high = variant.scores[0]["low"], variant.scores[0]["high"]
    return {
        "settings": {
            key: variant.settings.get(key)
            for key in keys
            if any(o.settings.get(key) != variant.settings.get(key) for o in variants)
        }
        | differing(variant.sources, (o.sources for o in variants if o.settings == variant.settings)),
        "runs": variant.runs,
        "run_count": len(scores),
        "left_out": variant.missing,
        "score": fmean(scores) if scores else None,
        "measure": variant.scores[0].get("measure") if scores else None,
        "low": low,
        "high": high,
        "interval_over": "runs" if len(scores) > 1 else "problems",
        "difference": None if variant is variants[0] else _difference(variant, variants[0]),
    }


def _difference(variant: _Variant, first: _Variant) -> dict[str, Any]:
    if not variant.results or not first.results:
        return {"mean": None, "reason": "one side has no score"}
    if (own := variant.scores[0]["measure"]) != (other := first.scores[0]["measure"]):
        return {"mean": None, "reason": f"one has the measure {own} and the other {other}"}
    if shares_of_parts(variant.settings) != shares_of_parts(first.settings):
        return {"mean": None, "reason": "their parts have different weights"}
    shared = sorted(set.intersection(*map(set, [*variant.results, *first.results])))
    if not shared:
        return {"mean": None, "reason": "they were scored on different problems"}
    paired = [fmean(r[id] for r in variant.results) - fmean(r[id] for r in first.results) for id in shared]
    means = ([fmean(results[id] for id in shared) for results in side.results] for side in (variant, first))
    return {
        "mean": fmean(paired),
        "problems": len(shared),
        "over_problems": mean_interval(paired) if len(shared) > 1 else None,
        "over_runs": difference_interval(*means),
    }
