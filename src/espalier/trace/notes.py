"""The notes of a decision that tell people what happened. No model sees them, and nothing trains on them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from espalier.trace.record import Decision

ANSWER = "answer"
"""The reply with its calls in the standard form, if the model writes calls in another."""
CALL_IDS = "call_ids"
"""The ids that a client was given for the reply's calls."""
RESULTS = "results"
"""The messages that answered the reply's calls, if the episode ended before a later turn could hold them."""
DIFF = "diff"
"""The files that the episode changed, as a unified diff."""
ACTIONS = "actions"
"""The names that belong to every other note that is a list of so many numbers."""
TRAINED = "trained"
"""`yes`, or why not, where that does not follow from the decision's credit."""
NO_FORK = "no_fork"
"""Why the episode cannot be forked."""
HARNESS_IS_NOT_FORKED = "A harness keeps its state in its own processes, so it cannot be forked."


def add_note(decision: Decision, name: str, value: object) -> None:
    """An empty one is left out."""
    if value:
        decision.notes = {**decision.notes, name: value}


def note_results(decision: Decision, messages: Iterable[Mapping[str, Any]]) -> None:
    add_note(decision, RESULTS, [message for message in messages if message["role"] == "tool"])


def lesson_notes(actions: Sequence[str], fate: str, updates: int) -> dict[str, Any]:
    """Of an online decision whose feedback met this fate, in a stream that made so many `updates`."""
    trained = f"no: its feedback is {fate}" if updates else "no: this rule changed no weights"
    trained = "only if it was replayed later" if updates and fate == "stored" else trained
    return {
        ACTIONS: list(actions),
        TRAINED: "yes" if fate == "learned" else trained,
        NO_FORK: "An online decision is made once, so it cannot be forked.",
    }
