"""The `team` section of a config: roles, and the graph of who reads whom."""

import difflib
import re
from typing import Literal, Self

from pydantic import model_validator

from espalier.base.errors import suggest
from espalier.base.locations import ModelName, PluginName
from espalier.base.settings import Count, Positive, Settings, Several
from espalier.chat.endpoint import EndpointSettings

SHARED = "policy"
MAX_ROLES = 64


class Role(Settings):
    system: str = ""
    """This is the role's system message."""
    depends_on: Several[str] = ()
    """The role reads the messages of these roles, and of all the roles that they read."""
    with_answer: bool = False
    """If true, the role's message is graded. If no role has this, the last role's message is."""
    sees_problem: bool = True
    """If false, the role does not see the problem, and has only its teammates' messages."""
    tool_turns: Count = 8
    """The role may make this many replies with tool calls before its message. At 0 it gets no tools."""
    max_tokens: Positive | None = None
    """The role's message has at most this many tokens. The default is `rollout.max_tokens`."""
    prefill: str | None = None
    """The role's message starts with this text. An answering role has the environment's by default."""
    model: ModelName | None = None
    """This model plays the role. The default is `model.name`."""
    frozen: bool = False
    """If true, the starting model plays the role, and is never trained."""
    endpoint: EndpointSettings | None = None
    """The model at this OpenAI-style endpoint plays the role, and is not trained."""
    message: str | None = None
    """The role always sends this fixed text, which is useful for ablations."""

    @property
    def has_model(self) -> bool:
        return self.endpoint is None and self.message is None

    @property
    def is_trained(self) -> bool:
        return self.has_model and not self.frozen


class TeamSettings(Settings):
    name: PluginName | None = None
    """This names a built-in team or a YAML file. Its roles come before those in `team.roles`."""
    roles: dict[str, Role] = {}  # noqa: RUF012
    """These roles make up the team, each under its name. Without any, a single agent plays."""
    policy: Literal["shared", "per_role"] = "shared"
    """`shared` trains one model on all roles, and `per_role` trains one for each role."""
    combine: Literal["majority", "mean"] = "majority"
    """If several roles answer, `majority` pays 1 when more than half succeed, and `mean` pays their mean."""

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        if len(self.roles) > MAX_ROLES:
            raise ValueError(f"The team has {len(self.roles)} roles. Use at most {MAX_ROLES}")
        for name, role in self.roles.items():
            self._check_role(name, role)
        heard = {ancestor for name in self.answering for ancestor in (name, *self.ancestors(name))}
        if unheard := [name for name in self.roles if name not in heard]:
            if near := difflib.get_close_matches(unheard[0], heard, n=1, cutoff=0.85):
                raise ValueError(f"No answer depends on the role {unheard[0]}. Did you mean {near[0]}?")
            raise ValueError(
                f"No answer depends on the role {unheard[0]}. Add it to the depends_on of a later role, "
                "or give it with_answer: true"
            )
        return self

    def _check_role(self, name: str, role: Role) -> None:
        key = f"team.roles.{name}"
        if not re.fullmatch(r"\w[\w -]{0,63}", name):
            raise ValueError(f"The role {name!r} may become a folder. Name it with letters, digits, - and _")
        for parent in role.depends_on:
            if parent not in self.roles:
                raise ValueError(
                    f"{key}.depends_on names {parent}, which is not a role. {suggest(parent, self.roles)}"
                )
        if not role.sees_problem and not role.depends_on:
            raise ValueError(f"{key} would have nothing to read. Give it depends_on, or sees_problem: true")
        if role.model and role.endpoint:
            raise ValueError(f"{key} has both a model and an endpoint. Remove one")
        if role.model and role.is_trained and self.policy == "shared":
            raise ValueError(f"{key} has a model of its own. Set team.policy=per_role, or {key}.frozen=true")

    @property
    def order(self) -> list[str]:
        """The order of speaking: as written, but never before a role that it depends on."""
        order: list[str] = []
        while waiting := [name for name in self.roles if name not in order]:
            ready = [name for name in waiting if all(p in order for p in self.roles[name].depends_on)]
            if not ready:
                cycle = " > ".join(self._cycle(waiting))
                raise ValueError(f"The roles {cycle} form a cycle. Remove one of them from a depends_on")
            order.append(ready[0])
        return order

    @property
    def answering(self) -> list[str]:
        return [name for name in self.order if self.roles[name].with_answer] or self.order[-1:]

    def ancestors(self, name: str) -> list[str]:
        order, found = self.order, set(self.roles[name].depends_on)
        for other in reversed(order):
            found.update(self.roles[other].depends_on if other in found else ())
        return [other for other in order if other in found]

    def policy_of(self, name: str) -> str:
        """What plays a role, as the trace names it. A colon keeps these names apart from roles' names."""
        role = self.roles[name]
        if role.message is not None:
            return "fixed:message"
        if role.endpoint is not None:
            return f"endpoint:{role.endpoint.model}"
        if role.frozen:
            return f"frozen:{role.model or 'start'}"
        return name if self.policy == "per_role" else SHARED

    def with_role(self, name: str, **changes: object) -> Self:
        changed = self.roles[name].model_copy(update=changes)
        return self.model_copy(update={"roles": {**self.roles, name: changed}})

    def _cycle(self, stuck: list[str]) -> list[str]:
        path = [stuck[0]]
        while path[-1] not in path[:-1]:
            path.append(next(parent for parent in self.roles[path[-1]].depends_on if parent in stuck))
        return path[path.index(path[-1]) :][::-1]
