"""The notes of a decision that tell people what happened. No model sees them, and nothing trains on them."""

from collections.abc import Iterable, Mapping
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
TESTS_OUTPUT = "tests_output"
"""What the tests that gave the reward printed."""
ACTIONS = "actions"
"""The names that belong to every other note that is a list of so many numbers."""
TRAINED = "trained"
"""`yes`, or why not, where that does not follow from the decision's credit."""
NO_FORK = "no_fork"
"""Why the episode cannot be forked."""


def add_note(decision: Decision, name: str, value: object) -> None:
    """An empty one is left out."""
    if value:
        decision.notes = {**decision.notes, name: value}


def note_results(decision: Decision, messages: Iterable[Mapping[str, Any]]) -> None:
    add_note(decision, RESULTS, [message for message in messages if message["role"] == "tool"])
