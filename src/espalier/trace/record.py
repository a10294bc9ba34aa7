"""The trace: what was decided, after what, and what it earned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import fsum, prod
from typing import Any, NamedTuple

from espalier.trace.tokens import Tokens

FEEDBACK = "feedback"
"""The note that holds an outcome's feedback."""
RESTART = "restart"
"""The note on the first decision of a restart."""


class Sizes(NamedTuple):
    """The lengths of a decision's attributes of these names."""

    context: int
    tokens: int
    drawn: int


@dataclass(eq=False, kw_only=True)
class Decision:
    """One reply. Siblings are independent draws from one state, even when their text is equal."""

    id: str
    parent: str | None = None
    """The decision that led here. Its tokens need not be a prefix of this one's context."""
    group: int = 0
    """Which tree of the batch it belongs to."""
    problem: str = ""
    """The identity of the problem."""
    part: str = ""
    """In a mix, the name of the problem's part."""
    turn: int = 0
    role: str = "agent"
    state: str = ""
    """Equal for decisions that met the same state: a hash of `Observation.state`, or of what was shown."""
    context: Tokens = field(default_factory=Tokens)
    """The exact ids that the policy saw."""
    tokens: Sequence[int] = ()
    """The ids as sampled, with the stop token."""
    logprobs: Sequence[float] | None = None
    """One for each token. None if no model wrote the reply."""
    entropy: float | None = None
    """The mean entropy of the distributions that the drawn tokens came from."""
    allowed: Sequence[Sequence[int]] | None = None
    """For each token of a constrained reply, the ids that it was chosen from."""
    routing: bytes | None = None
    """The experts that its tokens were routed to, from where the record of `extends` ends."""
    extends: Decision | None = field(default=None, repr=False)
    """The decision whose context and tokens begin this one's context. It is not stored."""
    policy: str = "policy"
    versions: Sequence[tuple[int, int]] = ()
    """(first token, version of the weights) for each span of the reply."""
    messages: Sequence[Mapping[str, Any]] = ()
    """What was new to the agent at this turn."""
    text: str = ""
    truncated: bool = False
    rewards: Mapping[str, float] | None = field(default_factory=dict)
    """Named parts that add up. None leaves every episode through this decision unscored."""
    ending: str | None = None
    """Why the episode ended here, such as done, context, turns, error or timeout. None if it went on."""
    error: str | None = None
    """What went wrong, if the environment or a reward failed. With `rewards`, it counts against the model."""
    success: bool | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    untrained: str | None = None
    """Why a reply is left out of training: a harness's `undelivered` or `side`, or self-play's `opponent`."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """JSON-like, for people and for regrading, such as the output of a task's tests."""

    @property
    def line(self) -> str:
        """What the decisions of one episode have in common, from its start or its last fork."""
        return self.id.rpartition("/")[0]

    @property
    def is_playout(self) -> bool:
        """A side branch that a scripted player finished. Its rewards hold all that came after it."""
        return self.ending == "playout"

    @property
    def is_restart(self) -> bool:
        """It was drawn because of how other episodes went, so it takes no share from its siblings."""
        return RESTART in self.notes

    @property
    def sizes(self) -> Sizes:
        """On a cluster, these are known without fetching the tokens."""
        return Sizes(len(self.context), len(self.tokens), len(self.drawn))

    @cached_property
    def drawn(self) -> Sequence[int]:
        """The positions of the tokens that the policy had a say in."""
        if self.allowed is None:
            return range(len(self.tokens))
        return [position for position, options in enumerate(self.allowed) if len(options) > 1]


@dataclass(frozen=True)
class Episode:
    """The decisions on a path from a root to a leaf."""

    decisions: Sequence[Decision]
    weight: float = 1.0
    """Its share of its start, or 0 after a restart. Without it, means would favour what is forked often."""

    @cached_property
    def parts(self) -> dict[str, float] | None:
        """Each part of the reward, summed over the turns. None if the episode is unscored."""
        values = defaultdict(list)
        for decision in self.decisions:
            if decision.rewards is None:
                return None
            for name, value in decision.rewards.items():
                values[name].append(value)
        return {name: fsum(earned) for name, earned in values.items()}

    @property
    def reward(self) -> float | None:
        """The return, or None if the episode is unscored."""
        return None if self.parts is None else fsum(self.parts.values())

    @property
    def last(self) -> Decision:
        return self.decisions[-1]


class Tree:
    """Every decision made on one problem of a batch. Parents come before their children."""

    def __init__(self, decisions: Iterable[Decision]) -> None:
        self.reset(decisions)

    def reset(self, decisions: Iterable[Decision]) -> None:
        """After decisions were added or changed."""
        self.__dict__.pop("episodes", None)
        self.decisions = list(decisions)
        self._by_id = {decision.id: decision for decision in self.decisions}
        self._children: dict[str | None, list[Decision]] = defaultdict(list)
        for decision in self.decisions:
            self._children[decision.parent].append(decision)

    def renumber(self, group: int) -> None:
        """Ids start with the tree's place in its batch, which it may learn only after it is played."""

        def moved(id: str | None) -> Any:
            return id and f"{group}/{id.partition('/')[2]}"

        if self.decisions[0].group == group:
            return
        for decision in self.decisions:
            decision.group, decision.id, decision.parent = group, moved(decision.id), moved(decision.parent)
            if "follows" in decision.notes:
                decision.notes = {**decision.notes, "follows": moved(decision.notes["follows"])}
        self.reset(self.decisions)

    def __contains__(self, decision: Decision) -> bool:
        return self._by_id.get(decision.id) is decision

    def children(self, decision: Decision | None) -> Sequence[Decision]:
        """The decisions that follow one. Those of None are the roots."""
        return self._children.get(None if decision is None else decision.id, ())

    def branches(self, decision: Decision | None) -> list[Decision]:
        """The children that split its share, which playouts and restarts do not."""
        return [child for child in self.children(decision) if not (child.is_playout or child.is_restart)]

    @cached_property
    def episodes(self) -> list[Episode]:
        """Those that the policy played to their end."""
        return [self._episode(d) for d in self.decisions if not self.children(d) and not d.is_playout]

    @property
    def returns(self) -> list[float]:
        """The return of each scored episode."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]

    def path_to(self, decision: Decision) -> list[Decision]:
        """From a root to this decision."""
        path = [decision]
        while (parent := path[-1].parent) is not None:
            path.append(self._by_id[parent])
        return path[::-1]

    def _episode(self, leaf: Decision) -> Episode:
        path = self.path_to(leaf)
        if any(decision.is_restart for decision in path):
            return Episode(path, 0.0)
        return Episode(path, 1 / prod(max(1, len(self.branches(decision))) for decision in path[:-1]))
