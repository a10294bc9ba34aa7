"""The way back to a stored decision, and the replies that are given there in place of drawn ones."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from espalier.base.errors import InputError
from espalier.chat.template import Tools
from espalier.envs.protocol import Observation, Reply
from espalier.rollout.agent import Agent, as_reply
from espalier.trace.record import Decision

_KEPT = ("id", "context", "text", "tokens", "truncated", "routing")


@dataclass(frozen=True)
class ForkPoint:
    path: Sequence[Decision]
    """From a root to the decision that is to get siblings."""
    count: int
    name: str
    """Starts the names of the new branches, so it must be new to the tree."""
    typed: str | None = None
    """What each sibling says, if it is not to be drawn."""


@dataclass(frozen=True)
class Given:
    """What is known of a turn beforehand. By default, nothing."""

    stored: Decision | None = None
    """The turn must show what this decision was shown."""
    is_replayed: bool = False
    typed: str | None = None

    def reply(
        self, decision: Decision, agent: Agent | None, observation: Observation, tools: Tools = None
    ) -> Reply | None:
        """Fills in the decision, or returns None if it is to be drawn. Some roles have no agent."""
        if self.stored is None:
            return None
        shown, before = (json.dumps(one.messages, default=str) for one in (decision, self.stored))
        if self.stored.messages and json.loads(shown) != json.loads(before):
            raise InputError(
                f"A replay of this episode shows something else at turn {decision.turn}, so it cannot be "
                "forked. The environment or its data has changed, or it has randomness of its own."
            )
        if self.is_replayed:
            for name in _KEPT:
                setattr(decision, name, getattr(self.stored, name))
        elif self.typed is not None:
            own, decision.policy = _own_part(self.typed, observation), "typed"
            decision.tokens = agent.written_ids(own, observation, tools) if agent else ()
            gap = agent.gap(decision, observation, own) if agent else ""
            decision.text = observation.prefill + gap + own
        else:
            return None
        return as_reply(decision, observation, agent.renderer if agent else None, tools)


def _own_part(typed: str, observation: Observation) -> str:
    """What follows the prefill. People repeat that or not, and leave out the spaces around it."""
    prefill, choices = observation.prefill, observation.choices
    is_repeated = bool(prefill.strip()) and typed.lstrip().startswith(prefill.strip())
    own = typed
    if is_repeated:
        own = typed.lstrip().removeprefix(prefill.strip()).removeprefix(prefill[len(prefill.rstrip()) :])
    elif re.search(r"[^\W_]\Z|[:,]\Z", prefill) and typed[:1].isalnum():
        own = f" {typed}"
    if choices is None:
        return own if prefill.strip() else own.removeprefix(prefill)
    offered = {choice.strip(): choice for choice in choices}
    if (choice := offered.get(typed.strip(), offered.get(own.strip()))) is None:
        raise InputError(f"Here the reply is one of: {', '.join(choices)}.")
    return choice
