"""The commands of the cricket environment."""

import json as jsonlib
import os
import sys
from functools import partial
from pathlib import Path

from cyclopts import App

import espalier
from espalier.base.errors import InputError

cricket = App(name="cricket", help="Fit, simulate and benchmark cricket matches.")


@cricket.command
def fit(*sources: str, out: str, overs: int | None = None) -> None:
    """Fit a table of ball outcomes to Cricsheet's matches, for use as env.table.

    Args:
        sources: Read the matches from these JSON, YAML or CSV files, zip archives or folders.
        out: Write the table to this file.
        overs: Use the matches of this many overs, 20 or 50. The default is the length of most of them.
    """
    report = espalier.fit_cricket(sources, out=out, overs=overs)
    print("Fitted {deliveries:,} deliveries of {matches:,} matches of {overs} overs.".format(**report))
    for reason, count in report["skipped"].items():
        print(f"Skipped {count}: {reason}.")


@cricket.command
def simulate(
    *settings: str,
    overs: int = 20,
    matches: int = 1000,
    seed: int = 0,
    captain: str = "neutral",
    opponent: str = "neutral",
    json: bool = False,
) -> None:
    """Play matches between scripted captains, and print their statistics.

    Args:
        settings: Override the environment's settings, each as env.key=value.
        overs: Play this many overs in each innings.
        matches: Play this many matches.
        seed: Generate the matches from this seed.
        captain: Lead one side with neutral, random, heuristic, expert, cricsheet or constant:WORD,WORD.
        opponent: Let this scripted captain lead the other side.
        json: Print the statistics as JSON.
    """
    sides = {"captain": captain, "opponent": opponent}
    figures = espalier.simulate_cricket(settings, overs=overs, matches=matches, seed=seed, **sides)
    del figures["wins"]
    if json:
        print(jsonlib.dumps(figures))
        return
    by_phase = {
        f"{phase} {name}": value
        for phase, own in figures.pop("phases").items()
        for name, value in own.items()
    }
    for name, value in (figures | by_phase).items():
        print(f"{name.replace('_', ' '):<34}{'none' if value is None else round(value, 3)}")


@cricket.command
def bench(
    *settings: str,
    captain: str | None = None,
    task: str = "easy",
    matches: int = 1,
    url: str | None = None,
    out: str | None = None,
) -> int:
    """Play fixed matches, and print a [START] line, [STEP] lines and an [END] line for each.

    Args:
        settings: Override settings, each as key=value.
        captain: Name a scripted captain, a run, a model or endpoint. The default is endpoint if API_BASE_URL
            is set, or else random.
        task: Play the task easy, medium or hard, of 5, 20 or 50 overs. Separate several with commas.
        matches: Play this many matches of each task.
        url: Play on the server at this address, which `espalier env serve cricket` starts.
        out: Write the results to this file as JSON. They also go to stderr.
    """
    if out is not None and (Path(out).is_dir() or not Path(out).absolute().parent.is_dir()):
        raise InputError(f"--out {out} cannot be written. Name a file in a folder that exists.")
    captain = captain or ("endpoint" if os.environ.get("API_BASE_URL") else "random")
    options = {"captain": captain, "tasks": task.split(","), "matches": matches, "url": url}
    figures = espalier.bench_cricket(settings, **options, write=partial(print, flush=True))  # type: ignore[arg-type]
    print(jsonlib.dumps(figures), file=sys.stderr)
    if out is not None:
        Path(out).write_text(jsonlib.dumps(figures, indent=1) + "\n")
    return int(any(own["failures"] for own in figures.values()))
