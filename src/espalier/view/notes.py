"""Which of a decision's notes people are shown, and the notes that the first release did not write."""

from collections.abc import Iterator, Mapping
from typing import Any

from espalier.envs.coding.changes import diff_of
from espalier.trace import notes as names
from espalier.trace.record import Decision
from espalier.view.stage import Stage
from espalier.view.transcripts import texts_of

_FOR_PROGRAMS = {"work", "removed", "folder", "follows", "wave", "place"}
_IN_THE_TRANSCRIPT = {names.ANSWER, names.CALL_IDS, names.RESULTS}
_NOT_SEARCHED = {"tools", "request", "picture", "picture_after", names.TRAINED, names.NO_FORK}


def shown_notes(decision: Decision, stage: Stage) -> dict[str, Any]:
    notes = _once_missing(decision, stage) | dict(decision.notes)
    hidden = _FOR_PROGRAMS | _IN_THE_TRANSCRIPT
    return {name: value for name, value in notes.items() if name not in hidden and value is not None}


def searched_texts(notes: Mapping[str, Any]) -> Iterator[str]:
    yield from texts_of(notes.get(names.RESULTS, ()))
    hidden = _FOR_PROGRAMS | _NOT_SEARCHED
    yield from (text for name, text in notes.items() if name not in hidden and isinstance(text, str))


def _once_missing(decision: Decision, stage: Stage) -> dict[str, Any]:
    notes = decision.notes
    if names.NO_FORK in notes:  # it is newer
        return {}
    if "work" in notes:
        return {names.DIFF: diff_of(notes, {}, None), names.NO_FORK: names.HARNESS_IS_NOT_FORKED}
    if "behaviour" in notes and (online := stage.summary.get("online")):
        actions = [key.split(".", 2)[2] for key in stage.settings if key.startswith("task.actions.")]
        return names.lesson_notes(actions, decision.ending or "", online["updates"])
    return {}
