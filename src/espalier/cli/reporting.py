"""The commands that report on runs and on the machine, and the one that starts a project."""

import json as jsonlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import espalier


def compare(*runs: str, json: bool = False) -> None:
    """Compare the final scores of runs. Those that differ only in their seed count as one variant.

    Args:
        runs: Name the run directories. The others are compared with the first.
        json: Print the comparison as JSON, with a row for each variant.
    """
    rows = espalier.compare(runs)
    print(jsonlib.dumps(rows) if json else "\n\n".join(map(_describe_variant, rows)))


def _describe_variant(row: dict[str, Any]) -> str:
    from espalier.evaluate.score import NEGATED

    settings = " ".join(f"{key}={value}" for key, value in row["settings"].items() if value is not None)
    lines = [", ".join(row["runs"] or row["left_out"]), *([settings] if settings else [])]
    if row["score"] is None:
        lines.append("score: not available")
    else:
        interval = _interval(None if row["low"] is None else (row["low"], row["high"]))
        count = f"{row['run_count']} run{'s' * (row['run_count'] > 1)}"
        name = NEGATED.get(row["measure"], "score")
        lines.append(f"{name}: {row['score']:.3f} from {count}; over {row['interval_over']} {interval}")
    if (difference := row["difference"]) and difference["mean"] is None:
        lines.append(f"against the first: not available, as {difference['reason']}")
    elif difference:
        over_runs = (
            _interval(difference["over_runs"]) if difference["over_runs"] else "needs two seeds a side"
        )
        lines.append(
            f"against the first: {difference['mean']:+.3f}; over {difference['problems']} paired problems "
            f"{_interval(difference['over_problems'])}; over runs {over_runs}"
        )
    return "\n  ".join([*lines, *(f"left out: {run}. {why}" for run, why in row["left_out"].items())])


def _interval(bounds: Sequence[float] | None) -> str:
    return f"{bounds[0]:.3f} to {bounds[1]:.3f}" if bounds else "no interval"


def doctor(*, json: bool = False) -> None:
    """Report this machine's hardware, the versions of packages, the installed extras and the sandbox.

    Args:
        json: Print the report as JSON.
    """
    report = espalier.doctor()
    if json:
        print(jsonlib.dumps(report))
        return
    extras = {
        name: extra["version"] or f"missing; pip install {extra['package']}"
        for name, extra in report["extras"].items()
    }
    hardware = report["hardware"] | {"gpus": "; ".join(report["hardware"]["gpus"]) or "none"}
    for title, values in {"Hardware": hardware, "Versions": report["versions"], "Extras": extras}.items():
        print(title, *(f"  {name:<16}{value}" for name, value in values.items()), sep="\n")
    print(f"Sandbox\n  {report['sandbox']}")


def init(kind: str, /, *, out: str = ".", hardware: str | None = None) -> None:
    """Write a small working project to start from.

    Args:
        kind: Choose prompts (your questions and rewards), env (your own environment), team or harness.
        out: Write the files to this folder. No file is overwritten.
        hardware: Write settings for cpu or for gpu-80gb. The default suits this machine.
    """
    project = espalier.init(kind, out=out, hardware=hardware)
    print(f"Wrote {', '.join(project['files'])}.")
    print(f"It is set for {project['hardware']} and needs an estimated {project['memory_gb']:.0f} GB. Next:")
    print(f"  espalier train {shlex.quote(str(Path(out) / 'config.yaml'))} --out runs/my-{kind}")


def smoke(task: str | None = None, /, *, tier: str = "auto") -> None:
    """Check loading, prompts and grading on a few bundled problems, offline.

    Args:
        task: Check only math or only code. The default is both.
        tier: Check for cpu or for gpu. With auto, it is gpu only if CUDA, vLLM and Ray are all usable.
    """
    report = espalier.smoke(task, tier=tier)
    print(f"Tier {report['tier']}: {report['reason']}.")
    for name, count in report["checked"].items():
        print(f"{name}: {count} problems were loaded, prompted and graded as they should be.")


def plot(source: str, /, *, out: str) -> None:
    """Draw a run's training curves, and write their values to a CSV file beside the picture.

    Args:
        source: Name a run directory, or a CSV file that this command wrote.
        out: Write the picture to this .png, .svg or .pdf file.
    """
    clipped = espalier.plot(source, out=out)
    written = out if Path(source).is_file() else f"{out} and {Path(out).with_suffix('.csv')}"
    print(
        f"Wrote {written}. Clipped points: {', '.join(f'{name} {count}' for name, count in clipped.items())}."
    )


def view(*runs: str, host: str = "127.0.0.1", port: int = 8080) -> None:
    """Look at curves, episodes and their trees in a browser, and fork any decision.

    Args:
        runs: Name run directories, folders of them, or one online learner's state. They may be in use.
        host: Listen on this address. Any but loopback needs a token in ESPALIER_TOKEN.
        port: Listen on this port. 0 takes any free port.
    """
    espalier.view_runs(runs, host=host, port=port)


def report(run: str, /, *, out: str) -> None:
    """Write one page with a run's settings, curves, scores and sample episodes.

    Args:
        run: Name the run directory.
        out: Write the page to this .html file.
    """
    print(espalier.report(run, out=out))


COMMANDS = (view, report, compare, plot, doctor, smoke, init)
