"""`report`: the viewer's page with one run's figures and a few of its trees inside."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from espalier.base.errors import InputError
from espalier.base.files import write_text
from espalier.view.document import document
from espalier.view.episodes import UNREADABLE, StepTable
from espalier.view.runs import one_run
from espalier.view.stage import Trace, traces_of
from espalier.view.timeline import ViewedRun
from espalier.view.trees import stored_tree


def report(run: str | os.PathLike[str], *, out: str | os.PathLike[str]) -> Path:
    """Write one HTML file with a run's settings, curves, scores and sample episodes.

    The samples are the best and the worst episode of each stage's first, middle and last step that has a
    trace, and of the last step that each rollback undid.
    """
    viewed, target = one_run(run), Path(out).expanduser()
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not a page. End its name with .html.")
    episodes, trees = list[dict[str, Any]](), dict[str, Any]()
    for trace in _samples(viewed):
        step, rollback = trace.stage.offset + trace.step, trace.rollback.number if trace.rollback else 0
        for episode in _extremes(trace):
            episodes.append({"step": step, "rollback": rollback, **episode})
            trees[f"{step}/{episode['group']}?rollback={rollback}"] = stored_tree(trace, episode["group"])
    page = document({"overview": viewed.overview(), "episodes": episodes, "trees": trees})
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, page)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None
    return target


def _samples(run: ViewedRun) -> Iterator[Trace]:
    """Newest first."""
    for stage in reversed(run.stages()):
        if traces := list(traces_of(stage).values()):
            yield from (traces[n] for n in sorted({0, len(traces) // 2, len(traces) - 1}, reverse=True))
        for rollback in stage.rollbacks:
            yield from list(traces_of(stage, rollback).values())[-1:]


def _extremes(trace: Trace) -> list[dict[str, Any]]:
    try:
        table = StepTable(trace.path)
    except UNREADABLE:
        return []
    ranked = np.argsort(-table.returns, kind="stable")[: max(1, np.isfinite(table.returns).sum())]
    return [table.describe(index) for index in dict.fromkeys([*ranked[:1], *ranked[-1:]])]
