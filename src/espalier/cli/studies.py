"""The commands that run a study of many cells, and tabulate it."""

import json as jsonlib
from collections import Counter
from collections.abc import Mapping, Sequence

import espalier
from espalier.base.errors import InputError


def sweep(
    source: str, /, *settings: str, out: str | None = None, jobs: int = 1, dry_run: bool = False
) -> int:
    """Train a run for each combination in a config's sweep section, and skip those that have finished.

    Args:
        source: Name a recipe or a config file.
        settings: Override its settings, each as key=value. Setting a swept key runs only that value.
        out: Write the runs to this folder.
        jobs: Train this many runs at once.
        dry_run: Print the command of each run, and train nothing.
    """
    if out is None and not dry_run:
        raise InputError("--out is missing. Name a folder for the runs, as in --out runs/sweep.")
    cells = espalier.sweep(source, settings, out=out or "runs", jobs=jobs, dry_run=dry_run)
    return _report(cells, "run", "run", dry_run)


def table(
    *runs: str, latex: bool = False, json: bool = False, test: str | None = None, untrained: bool = False
) -> None:
    """Print the scores of methods on their suites, with the tokens spent and paired tests, in Markdown.

    Args:
        runs: Name run directories, or the folder of a sweep.
        latex: Print the table in LaTeX.
        json: Print the figures as JSON.
        test: Test this method against the best of the others. The default is c3.
        untrained: Add a row for the model that the runs started from.
    """
    result = espalier.table(runs, test=test, untrained=untrained)
    figures = {name: result[name] for name in ("methods", "tests")}
    print(jsonlib.dumps(figures) if json else result["latex" if latex else "markdown"])


def measure(
    study: str,
    source: str,
    /,
    *settings: str,
    out: str = "measurements",
    json: bool = False,
    dry_run: bool = False,
) -> int:
    """Measure how good a frozen team's credit is, and write tables and figures. Finished parts are skipped.

    Args:
        study: Choose reliability, noise, ablation, credit or start, or analyse to read stored results again.
        source: Name a recipe, a config file or a run. For analyse, name the folder of results.
        settings: Override its settings, each as key=value.
        out: Write the results to this folder.
        json: Print the rows of each table as JSON.
        dry_run: Print the command for each part of the study, and measure nothing.
    """
    failed = False
    if study in ("analyse", "analyze"):
        if settings or dry_run:
            raise InputError("`measure analyse` only reads a folder. Remove the settings and --dry-run.")
        results = espalier.analyse(source)
    else:
        cells = espalier.measure(study, source, settings, out=out, dry_run=dry_run)
        if dry_run or all(cell["status"] == "failed" for cell in cells):
            return _report(cells, "file", "cell", dry_run)
        failed = any(cell["status"] == "failed" for cell in cells)
        results = {study: espalier.analyse(out)[study]}
    if json:
        print(jsonlib.dumps({name: result["rows"] for name, result in results.items()}))
    else:
        print(
            "\n\n".join(f"{result['markdown']}\n\nFigure: {result['figure']}" for result in results.values())
        )
    return int(failed)


def _report(cells: Sequence[Mapping[str, str]], place: str, noun: str, dry_run: bool) -> int:
    counts = Counter(cell["status"] for cell in cells)
    for cell in cells:
        done = "# finished: " * (cell["status"] == "skipped")
        print(f"{done}{cell['command']}" if dry_run else f"{cell['status']}: {cell[place]}")
    states = "".join(f", {count} {status}" for status, count in counts.items() if status != "planned")
    print(f"{len(cells)} {noun}{'s' * (len(cells) != 1)}{states}")
    return int(bool(counts["failed"]))


COMMANDS = (sweep, table, measure)
