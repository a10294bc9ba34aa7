"""The commands that score a model, problems or written replies."""

import json as jsonlib
import sys

import espalier
from espalier.base.errors import InputError
from espalier.cli.preflight import NO_PREFLIGHT, Preflight


def eval(
    source: str,
    /,
    *settings: str,
    json: bool = False,
    baseline: str | None = None,
    models: str | None = None,
    held_out_seed: int | None = None,
    dry_run: bool = False,
    preflight: Preflight = NO_PREFLIGHT,
) -> int:
    """Score a config's model, the best model of a run, or a scripted baseline.

    Args:
        source: Name a recipe, a config file, a .env run file or a run directory.
        settings: Override its settings, each as key=value.
        json: Print the score as JSON.
        baseline: Score this scripted player, such as random, in place of a model.
        models: Score all the models, runs and baselines that this YAML file lists, in one table.
        held_out_seed: Score new problems, generated from this private seed, which is never stored.
        dry_run: Check the settings, print the plan, and stop.
    """
    if preflight.stops(source, settings, "eval", dry_run):
        return 0
    if models is not None:
        from espalier.commands.scores.eval_models import ranking_table

        if baseline is not None:
            raise InputError(
                f"--baseline does not go with --models. Add `- baseline: {baseline}` to {models}."
            )
        rows = espalier.eval_models(source, settings, models=models, held_out_seed=held_out_seed)
        print(jsonlib.dumps(rows) if json else ranking_table(rows))
        return int(any(row["score"] is None for row in rows))
    score = espalier.eval(source, settings, baseline=baseline, held_out_seed=held_out_seed)
    print(jsonlib.dumps(score.to_dict()) if json else score)
    if not json and "banks" in score.details:
        print(
            "Banks:",
            ", ".join(_bank(**bank, measure=score.details["measure"]) for bank in score.details["banks"]),
        )
    return int(score.score is None)


def select(
    source: str,
    /,
    *settings: str,
    out: str | None = None,
    dry_run: bool = False,
    preflight: Preflight = NO_PREFLIGHT,
) -> int:
    """Try each problem several times, and keep those that are solved sometimes but not always.

    Args:
        source: Name a recipe, a config file, a .env run file or a run directory.
        settings: Override its settings, each as key=value.
        out: Write the selected problems to this Parquet file. An interrupted selection resumes.
        dry_run: Check the settings, print the plan, and stop.
    """
    if preflight.stops(source, settings, "select", dry_run):
        return 0
    rates = [row["pass_rate"] for row in espalier.select(source, settings, out=out)]
    never, always, unscored = rates.count(0), rates.count(1), rates.count(None)
    print(
        f"Selected {len(rates) - never - always - unscored} of {len(rates)} problems. "
        f"{never} were never solved, {always} always, and {unscored} were not scored."
    )
    return int(unscored == len(rates))


def _bank(total: float, n: int, measure: str) -> str:
    return f"{total:g} of {n}" if measure == "success" or not n else f"{total / n:.4g} over {n}"


def grade(
    kind: str,
    file: str,
    /,
    *,
    seconds: float | None = None,
    memory_mb: int | None = None,
    imports: str | None = None,
) -> int:
    """Grade the response in each row of a file, and print the row with its reward in JSON Lines.

    Args:
        kind: Choose math for rows with response and answer, or code for rows with response and tests.
        file: Name a JSONL, JSON, CSV, TSV or Parquet file.
        seconds: Allow this many seconds for one row. The default is 5 for math and 15 for code.
        memory_mb: Allow a program this many MB of memory. The default is 4096.
        imports: Allow a program to import only these modules, as in math,re.
    """
    allowed = None if imports is None else imports.replace(",", " ").split()
    rewards, unlabelled = [], 0
    for row in espalier.grade(kind, file, seconds=seconds, memory_mb=memory_mb, imports=allowed):
        print(jsonlib.dumps(row, ensure_ascii=False))
        rewards.append(row["reward"])
        unlabelled += row["grading"]["reason"] in ("no expected answer", "no tests")
    scored = [reward for reward in rewards if reward is not None]
    unscored = len(rewards) - len(scored)
    mean = f"Mean reward {sum(scored) / len(scored):.3f} over {len(scored)} rows." if scored else ""
    faults = f" The grader failed on {unscored}, which have no reward." * bool(unscored)
    faults += f" Warning: {unlabelled} have a blank answer or no tests, and score 0." * bool(unlabelled)
    print(f"{mean}{faults}".strip(), file=sys.stderr)
    return int(bool(unscored))


def suites(source: str, /, *settings: str, json: bool = False, dry_run: bool = False) -> None:
    """Score a run's last model, or a config's model, on the test sets in eval.suites.

    Args:
        source: Name a run directory, a recipe or a config file.
        settings: Override its settings, each as key=value.
        json: Print the full records as JSON, with every reward.
        dry_run: List the evaluations that would be made, and make none.
    """
    records = espalier.score_suites(source, settings, dry_run=dry_run)
    if json:
        print(jsonlib.dumps(records))
        return
    for record in records:
        what = "{data}, {samples} samples".format(**record) if dry_run else espalier.Score.from_dict(record)
        print(f"{record['suite']}, seed {record['seed']}: {what}")
    if dry_run:
        print(f"{len(records)} evaluations")


COMMANDS = (eval, select, grade, suites)
