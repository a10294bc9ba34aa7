"""What goes wrong for an agent function without failing an episode, and so would pass unseen."""

import logging
import re
from collections.abc import Iterable, Sequence

from espalier.base.errors import InputError
from espalier.trace.record import Decision, Tree

_log = logging.getLogger(__name__)

_DROPPED, REFUSED = "dropped_forks", "refused"
"""The notes that say why each of a decision's forks was dropped, and why an episode's request was refused."""
_ADVICE = "Keep the time out of its prompts and tool results, and draw its randomness from llm.seed."
_MOST_TOLD = 10


class NoForkMatched(InputError):
    """Every replay for the siblings of one decision has left the record."""

    def __init__(self, reasons: Sequence[str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return f"The agent cannot be forked here. {self.reasons[0]}. {_ADVICE}"


def note_dropped(sibling: Decision, reasons: Sequence[str]) -> None:
    sibling.notes = {**sibling.notes, _DROPPED: [*sibling.notes.get(_DROPPED, ()), *reasons]}


def dropped_forks(trees: Iterable[Tree]) -> list[str]:
    return [why for tree in trees for d in tree.decisions for why in d.notes.get(_DROPPED, ())]


class FunctionWarnings:
    """Tells of each kind once."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def see(self, tree: Tree) -> None:
        for why in dropped_forks([tree]):
            self._tell(f"A fork is dropped, and counted in forks_dropped. {why}. {_ADVICE}")
        for refusal in filter(None, (decision.notes.get(REFUSED) for decision in tree.decisions)):
            self._tell(f"The agent function went on after one of its requests was refused: {refusal}")

    def _tell(self, message: str) -> None:
        kind = re.sub(r"['\"].*['\"]|\d+", "", message)
        if kind not in self._told and len(self._told) < _MOST_TOLD:
            self._told.add(kind)
            _log.warning("%s", message)
