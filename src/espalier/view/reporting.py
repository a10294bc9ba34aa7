"""`report`: the viewer's page with one run's figures and a few of its trees inside."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from espalier.base.errors import InputError
from espalier.base.files import write_text
from espalier.view.document import document
from espalier.view.episodes import StepTable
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
    for trace, rollback in sorted(
        _samples(viewed), key=lambda one: (one[1], -one[0].stage.offset, -one[0].step)
    ):
        for episode in _extremes(trace):
            episodes.append(
                {"step": (step := trace.stage.offset + trace.step), "rollback": rollback, **episode}
            )
            trees[f"{step}/{episode['group']}?rollback={rollback}"] = stored_tree(trace, episode["group"])
    page = document({"overview": viewed.overview(), "episodes": episodes, "trees": trees})
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, page)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None
    return target


def _samples(run: ViewedRun) -> Iterator[tuple[Trace, int]]:
    """Each with the number of the rollback that undid it, or 0."""
    stages = run.stages()
    for traces in (list(traces_of(stage).values()) for stage in stages):
        yield from ((traces[n], 0) for n in {0, len(traces) // 2, len(traces) - 1} if traces)
    for number, undone in enumerate(((stage, one) for stage in stages for one in stage.rollbacks), 1):
        yield from ((trace, number) for trace in list(traces_of(*undone).values())[-1:])


def _extremes(trace: Trace) -> list[dict[str, Any]]:
    try:
        table = StepTable(trace.path)
    except (InputError, OSError, pa.ArrowException):
        return []
    ranked = np.argsort(-table.returns, kind="stable")[: max(1, np.isfinite(table.returns).sum())]
    return [table.describe(index) for index in dict.fromkeys([*ranked[:1], *ranked[-1:]])]
