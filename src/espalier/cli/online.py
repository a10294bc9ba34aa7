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
    """Compare learning rules on a simulated stream of notifications. An interrupted run resumes.

    Args:
        settings: Override the preset's settings, each as key=value.
        methods: List rules, file.py:Name, or the sets baselines, rules and ablations, with commas.
        seeds: Play this many streams with each method.
        first_seed: Generate the first stream from this seed.
        preset: Use notifications-cpu, notifications for the published model, or a config file.
        out: Write the runs, tables and curves to this folder.
        json: Print the results as JSON.
    """
    from espalier.online.notifications.results import tables

    results = espalier.bench_online(
        settings, preset=preset, methods=methods.split(","), seeds=seeds, first_seed=first_seed, out=out
    )
    print(jsonlib.dumps(results) if json else tables(results))


@online.command
def serve(source: str, /, *settings: str, state: str, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve an online learner over HTTP, which makes decisions and learns from their feedback.

    Args:
        source: Name a config file with a task, or a preset.
        settings: Override its settings, each as key=value.
        state: Keep the decisions and what was learned in this SQLite file, which is made if need be.
        host: Listen on this address. Any but loopback needs a token in ESPALIER_TOKEN.
        port: Listen on this port. 0 takes any free port.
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
        state: Name the learner's SQLite file.
        person: List only the rows of this person.
        contains: List only rows with this text in their context or outcome, in any letter case.
        fate: List only rows whose feedback has this fate, such as failed or waiting.
        explored: List only decisions that did not take the likeliest action.
        last: List only this many of the newest rows.
        out: Write the rows to this .jsonl, .csv or .parquet file.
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
        source: Name a config file with a task, or a preset.
        settings: Override its settings, each as key=value.
        state: Name the learner's SQLite file, which is made if need be.
        rows: Read the rows from this CSV, TSV, JSON, JSONL or Parquet file.
        replace: Let a row whose id is already known correct that decision's feedback.
        retired: Name an action that is in the rows and has left the task. Repeat it for several.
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
        source: Name a config file with a task, or a preset.
        settings: Override its settings, each as key=value.
        state: Name the learner's SQLite file.
        id: Correct the decision with this id.
        correct: Name the right action. Repeat it if one of several was right.
        good: Say that the action taken was right, or with --good=false that it was not.
        reward: Give the reward that the action earned.
        outcome: Say in words what happened.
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
        source: Name a config file with a task, or a preset.
        settings: Override its settings, each as key=value.
        state: Name the learner's SQLite file.
        id: Erase the decision with this id. Repeat it for several.
        person: Erase all the decisions that were made with this person.
    """
    from espalier.commands.online import learner_of

    with learner_of(source, settings, state) as learner:
        count = learner.delete(id, person=person)
    print(jsonlib.dumps({"deleted": count}))


@online.command
def retry(source: str, /, *settings: str, state: str) -> None:
    """Try again to learn from the feedback on which learning failed.

    Args:
        source: Name a config file with a task, or a preset.
        settings: Override its settings, each as key=value.
        state: Name the learner's SQLite file.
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
    """Learn again from a learner's whole log, after its actions, rule, model or settings have changed.

    Args:
        source: Name the config file as it is now, or a preset.
        settings: Override its settings, each as key=value.
        state: Name the learner's SQLite file.
        renamed: Give an action's old and new names, as OLD=NEW. Repeat it for several.
        retired: Name an action that has left the task. This is needed only if another has been added.
    """
    from espalier.commands.online import rebuild

    print(jsonlib.dumps(rebuild(source, settings, state, renamed or [], retired or [])))


@online.command
def estimate(
    source: str,
    /,
    *settings: str,
    state: str | None = None,
    log: str | None = None,
    retired: list[str] | None = None,
    measure: str | None = None,
    silence: str | None = None,
    last: int | None = None,
    json: bool = False,
) -> None:
    """Score another rule or model on a learner's log, before you switch to it.

    Args:
        source: Name the candidate's config file, which has a task, or a preset.
        settings: Override its settings, each as key=value.
        state: Read the log in this learner's state. Its service may be running.
        log: Read this file of logged rows, in place of a state.
        retired: Name an action that this file has and the candidate lacks. Repeat it for several.
        measure: Score accuracy or reward. The default is reward if the feedback holds nothing else.
        silence: Say what it means that no feedback came: right, wrong, random, unknown or a reward.
        last: Score only this many of the latest decisions. The candidate still learns from all.
        json: Print the result as JSON.
    """
    from espalier.online.estimates.describing import describe

    result = espalier.estimate_online(
        source,
        settings,
        state=state,
        log=log,
        retired=retired or (),
        measure=measure,
        silence=silence,
        last=last,
    )
    print(jsonlib.dumps(result) if json else describe(result))


@online.command
def export(source: str, /, *settings: str, out: str, state: str | None = None) -> None:
    """Write a bundle that decides and learns on ONNX Runtime, without torch.

    Args:
        source: Name a config file with a task, or a preset.
        settings: Override its settings, each as key=value.
        out: Write the bundle to this new folder.
        state: Start the bundle from what was learned in this SQLite file of a learner.
    """
    manifest = espalier.export_online(source, settings, out=out, state=state)
    size, proof = sum(file["bytes"] for file in manifest["files"].values()), manifest["proof"]
    print(f"{out}: {size / 1e6:,.0f} MB, within {proof['gap']:.0e} of torch over {proof['updates']} updates.")
