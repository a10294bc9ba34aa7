"""The commands for learning online."""

import json as jsonlib

from cyclopts import App

import espalier

online = App(name="online", help="Learn from a live stream whose feedback comes late.")


@online.command
def bench(
    *settings: str,
    methods: str = "baselines,rules",
    seeds: int = 3,
    first_seed: int = 0,
    preset: str = "notifications-cpu",
    out: str = "runs/online",
    json: bool = False,
) -> None:
    """Compare rules on the notification stream. Run it again to go on where it stopped.

    Args:
        settings: Changes, each as key=value.
        methods: With commas: names, file.py:Name, or the sets baselines, rules and ablations.
        seeds: The streams that each method plays.
        first_seed: That of the first stream.
        preset: notifications-cpu, notifications for the published model, or a config file.
        out: The folder for the runs, tables and curves.
        json: Print the results as JSON.
    """
    from espalier.online.notifications.results import tables

    results = espalier.bench_online(
        settings, preset=preset, methods=methods.split(","), seeds=seeds, first_seed=first_seed, out=out
    )
    print(jsonlib.dumps(results) if json else tables(results))


@online.command
def serve(source: str, /, *settings: str, state: str, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Decide and learn over HTTP.

    Args:
        source: A config file with a task, or a preset.
        settings: Changes, each as key=value.
        state: The SQLite file that holds the decisions and what was learned. It is made if need be.
        host: Any but this machine needs ESPALIER_TOKEN.
        port: 0 takes any that is free.
    """
    espalier.serve_online(source, settings, state=state, host=host, port=port)


@online.command
def log(
    state: str,
    /,
    *,
    person: str | None = None,
    contains: str | None = None,
    fate: str | None = None,
    explored: bool | None = None,
    last: int | None = None,
    out: str | None = None,
) -> None:
    """List a learner's decisions and their feedback as JSON lines, also while it serves.

    Args:
        state: The learner's SQLite file.
        person: Only the rows of this person.
        contains: Only rows with this text in their context or outcome, in any case.
        fate: Only rows whose feedback has this fate, such as failed or waiting.
        explored: Only decisions that took another action than the likeliest.
        last: Only so many of the newest rows.
        out: A .jsonl, .csv or .parquet file to write them to.
    """
    rows = espalier.read_online_log(
        state, person=person, contains=contains, fate=fate, explored=explored, last=last, out=out
    )
    for row in () if out else rows:
        print(jsonlib.dumps(row, ensure_ascii=False))
    if out:
        print(f"{out}: {len(rows):,} rows.")


@online.command(name="import")
def import_(
    source: str,
    /,
    *settings: str,
    state: str,
    rows: str,
    replace: bool = False,
    retired: list[str] | None = None,
) -> None:
    """Add labelled examples or logged decisions to a learner's log, and learn from them.

    Args:
        source: A config file with a task, or a preset.
        settings: Changes, each as key=value.
        state: The learner's SQLite file. It is made if need be.
        rows: A CSV, TSV, JSON, JSONL or Parquet file.
        replace: A row whose id is known corrects that decision's feedback.
        retired: An action that the rows name and the task no longer has. Repeat it for several.
    """
    from espalier.commands.online import import_rows

    print(jsonlib.dumps(import_rows(source, settings, state, rows, replace, retired or ())))


@online.command
def correct(
    source: str,
    /,
    *settings: str,
    state: str,
    id: str,
    correct: list[str] | None = None,
    good: bool | None = None,
    reward: float | None = None,
    outcome: str = "",
) -> None:
    """Replace a decision's feedback, and unlearn what it said.

    Args:
        source: A config file with a task, or a preset.
        settings: Changes, each as key=value.
        state: The learner's SQLite file.
        id: The decision's.
        correct: The right action. Repeat it if one of several was right.
        good: The action that was taken was right, or with --good=false it was not.
        reward: What it earned.
        outcome: What happened, in words.
    """
    from espalier.commands.online import learner_of

    with learner_of(source, settings, state) as learner:
        is_news = learner.correct(id, correct, good=good, reward=reward, outcome=outcome)
    print(jsonlib.dumps({"repeat": not is_news}))


@online.command
def delete(
    source: str, /, *settings: str, state: str, id: list[str] | None = None, person: str | None = None
) -> None:
    """Erase records for good, with all that was learned from them.

    Args:
        source: A config file with a task, or a preset.
        settings: Changes, each as key=value.
        state: The learner's SQLite file.
        id: A decision to erase. Repeat it for several.
        person: Erase all the decisions that were made with this person.
    """
    from espalier.commands.online import learner_of

    with learner_of(source, settings, state) as learner:
        count = learner.delete(id, person=person)
    print(jsonlib.dumps({"deleted": count}))


@online.command
def retry(source: str, /, *settings: str, state: str) -> None:
    """Try the lessons that failed again.

    Args:
        source: A config file with a task, or a preset.
        settings: Changes, each as key=value.
        state: The learner's SQLite file.
    """
    from espalier.commands.online import learner_of

    with learner_of(source, settings, state) as learner:
        count = learner.retry()
    print(jsonlib.dumps({"retried": count}))


@online.command
def rebuild(
    source: str,
    /,
    *settings: str,
    state: str,
    renamed: list[str] | None = None,
    retired: list[str] | None = None,
) -> None:
    """Learn a state's log anew, after its actions, rule, model or settings have changed.

    Args:
        source: The config file as it is now, or a preset.
        settings: Changes, each as key=value.
        state: The learner's SQLite file.
        renamed: An action's two names, as OLD=NEW. Repeat it for several.
        retired: An action that has left the task. It need only be named if another has come.
    """
    from espalier.commands.online import rebuild

    print(jsonlib.dumps(rebuild(source, settings, state, renamed or [], retired or [])))


@online.command
def export(source: str, /, *settings: str, out: str, state: str | None = None) -> None:
    """Write a bundle that decides and learns on ONNX Runtime, without torch.

    Args:
        source: A config file with a task, or a preset.
        settings: Changes, each as key=value.
        out: A new folder.
        state: A learner's SQLite file, whose adapter the bundle starts from.
    """
    manifest = espalier.export_online(source, settings, out=out, state=state)
    size, proof = sum(file["bytes"] for file in manifest["files"].values()), manifest["proof"]
    print(f"{out}: {size / 1e6:,.0f} MB, within {proof['gap']:.0e} of torch over {proof['updates']} updates.")
