"""`plot`: a run's curves as a picture, and as the CSV that redraws it."""

import csv
import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.data import read_rows
from espalier.view.runs import one_run

CURVES = {
    "reward": "Reward",
    "group_std": "Deviation of a group's rewards",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "completed": "Share of episodes completed",
}
_FAMILY = re.compile(r"env/(.+)/([^/]+)")
"""Metrics that share a name but for its end. If they are shares, they make a heatmap."""
_STAGE, _ROLLBACK = "stage", "rollback"
_KEPT, _UNDONE = "#1f5f8b", "#b3261e"
_WINDOW = 5
_PICTURES = (".png", ".svg", ".pdf")
Series = NDArray[np.float64]
Names = NDArray[np.str_]


def plot(source: str | os.PathLike[str], *, out: str | os.PathLike[str]) -> dict[str, int]:
    """Draw a run, or a CSV file that this wrote, to `out`. Returns the clipped points of each curve.

    For a run, the unclipped figures go to a CSV file beside the picture.
    """
    from matplotlib.figure import Figure

    target, is_run = Path(out).expanduser(), not Path(source).is_file()
    if target.suffix not in _PICTURES:
        raise InputError(f"--out {target} is not a picture. End its name with .png, .svg or .pdf.")
    (columns, stages), beside = _columns(source, is_run), target.with_suffix(".csv")
    figures = _as_csv(columns, stages)
    if is_run and beside.is_file() and beside.read_bytes() != figures and not _is_ours(beside):
        raise InputError(f"The figures would replace {beside}. Choose another --out.")
    curves, families, clipped = [name for name in CURVES if name in columns], _families(columns), {}
    count, steps = len(curves) + len(families), columns["step"]
    rollbacks = np.nan_to_num(columns.get(_ROLLBACK, np.zeros(len(steps))))
    down, across = math.ceil(count / 2), min(2, count)
    figure = Figure(figsize=(5.5 * across, 2.8 * down), layout="constrained")
    for number, name in enumerate([*curves, *families], 1):
        axes = figure.add_subplot(down, across, number)
        if number <= len(curves):
            clipped[name] = _draw_curve(axes, name, steps, columns[name], stages, rollbacks)
        else:
            shares = np.array([*families[name].values()])[:, rollbacks == 0]
            figure.colorbar(axes.pcolormesh(steps[rollbacks == 0], [*families[name]], shares, vmin=0, vmax=1))
            axes.set(title=name.capitalize(), xlabel="Step")
        _mark_stages(axes, steps, stages)
    try:
        figure.savefig(target, dpi=110, metadata={"Creator": _mark(figures)} if is_run else None)
        if is_run:
            beside.write_bytes(figures)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Choose another --out.") from None
    return clipped


def _as_csv(columns: Mapping[str, Series], stages: Names) -> bytes:
    named = {name: [v if math.isfinite(v) else "" for v in values] for name, values in columns.items()}
    named |= {_STAGE: list(stages)} if any(stages) else {}
    csv.writer(text := io.StringIO()).writerows([list(named), *zip(*named.values(), strict=True)])
    return text.getvalue().encode()


def _mark(figures: bytes) -> str:
    return f"Espalier, with the figures {identity(figures.hex())}"


def _is_ours(file: Path) -> bool:
    """Whether it is just as `plot` wrote it, by the mark in the picture beside it."""
    mark = _mark(file.read_bytes()).encode()
    return any(
        mark in picture.read_bytes() for picture in map(file.with_suffix, _PICTURES) if picture.is_file()
    )


def winsorised(values: Series) -> tuple[Series, int]:
    """Held within their 2nd and 98th percentiles, and how many that moved."""
    low, high = np.percentile(values, 2, method="lower"), np.percentile(values, 98, method="higher")
    return values.clip(low, high), int(((values < low) | (values > high)).sum())


def centred_mean(values: Series) -> Series:
    half = _WINDOW // 2
    return np.array([values[max(0, i - half) : i + half + 1].mean() for i in range(len(values))])


def _draw_curve(axes: Any, name: str, steps: Series, values: Series, stages: Names, rollbacks: Series) -> int:
    """Each stage is clipped and smoothed by itself. What was rolled back is drawn as it was."""
    known = np.isfinite(values) & ((values > 0) | (name != "grad_norm"))
    kept, clipped = known & (rollbacks == 0), 0
    for own in (kept & (stages == stage) for stage in dict.fromkeys(stages[kept])):
        shown, moved = winsorised(values[own])
        axes.plot(steps[own], shown, color=_KEPT, alpha=0.25, linewidth=1)
        axes.plot(steps[own], centred_mean(shown), color=_KEPT, marker="." if len(shown) == 1 else "")
        clipped += moved
    for place, own in enumerate(known & (rollbacks == n) for n in np.unique(rollbacks[known & ~kept])):
        label = None if place else "rolled back"
        axes.plot(steps[own], values[own], "--x", color=_UNDONE, markevery=[-1], label=label)
        axes.legend(frameon=False)
    axes.set(title=f"{CURVES[name]} ({clipped} of {kept.sum()} points clipped)", xlabel="Step")
    axes.set_yscale("log" if name == "grad_norm" and known.any() else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    return clipped


def _mark_stages(axes: Any, steps: Series, stages: Names) -> None:
    axes.locator_params(axis="x", integer=True)
    for stage in filter(None, dict.fromkeys(stages)):
        axes.axvline(start := steps[stages == stage].min() - 0.5, color="grey", linewidth=0.8, linestyle=":")
        place = {"transform": axes.get_xaxis_transform(), "va": "top"}
        axes.text(start, 0.99, f" {stage}", color="dimgrey", parse_math=False, **place)


def _families(columns: Mapping[str, Series]) -> dict[str, dict[str, Series]]:
    found: dict[str, dict[str, Series]] = {}
    for name, values in columns.items():
        if member := _FAMILY.fullmatch(name):
            found.setdefault(member[1], {})[member[2]] = values
    return {
        name: own for name, own in found.items() if not any(((v < 0) | (v > 1)).any() for v in own.values())
    }


def _timeline(source: str | os.PathLike[str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for stage in one_run(source).stages():
        undone = [{**row, _ROLLBACK: one.number} for one in stage.rollbacks for row in one.rows]
        rows += [{**r, "step": stage.offset + r["step"], _STAGE: stage.name} for r in (*stage.rows, *undone)]
    return rows


def _columns(source: str | os.PathLike[str], is_run: bool) -> tuple[dict[str, Series], Names]:
    """With the stage of each row."""
    rows: Sequence[Mapping[str, Any]]
    if is_run:
        rows = _timeline(source)
        places = [f"{source}, step {row['step']}" for row in rows]
    else:
        read = read_rows(os.fspath(source))
        rows, places = [row.values for row in read], [row.place for row in read]
    every = dict.fromkeys(name for row in rows for name in row)
    columns = {
        name: np.array([_number(row, name, place) for row, place in zip(rows, places, strict=True)])
        for name in every
        if name in ("step", _ROLLBACK, *CURVES) or _FAMILY.fullmatch(name)
    }
    columns = {
        name: values for name, values in columns.items() if name in CURVES or np.isfinite(values).any()
    }
    if "step" not in columns or not (columns.keys() & CURVES or _families(columns)):
        raise InputError(f"{source} has nothing to draw. It needs steps, with one of: {', '.join(CURVES)}.")
    return columns, np.array([str(row.get(_STAGE) or "") for row in rows])


def _number(row: Mapping[str, Any], name: str, place: str) -> float:
    try:
        return math.nan if row.get(name) in (None, "") and name != "step" else float(row.get(name, ""))
    except (TypeError, ValueError):
        raise InputError(
            f"{place}: {name} is {row.get(name)!r}, not a number. Write decimals with a point."
        ) from None
