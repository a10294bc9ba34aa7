"""Plays groups in this process: a config's environment, with the agents that its samplers make."""

import asyncio
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.config.model import Config
from espalier.config.parts import naming
from espalier.envs.protocol import Observation, Problem, Progress
from espalier.model.text_config import TextConfig
from espalier.rollout.agent import Agent, Memory
from espalier.rollout.batch import play_group
from espalier.rollout.context import RolloutContext
from espalier.rollout.episode_cache import NO_CACHE, EpisodeCache
from espalier.rollout.hosting.env_host import EnvHost
from espalier.rollout.replay import ForkPoint
from espalier.rollout.roles import SHARED, TeamSettings
from espalier.rollout.settings import RolloutSettings
from espalier.rollout.team import Team
from espalier.sample.protocol import Sampler
from espalier.trace.record import Decision, Tree
from espalier.trace.store import write_trees
from espalier.workers.model_files import make_renderers

_PLANS_KEPT = 8

WriteTrace = Callable[[Path], object]


@dataclass(frozen=True)
class RolloutPlan:
    """Who plays and how, as data that can be sent to another process."""

    settings: RolloutSettings
    fanout: Sequence[int] = ()
    """Without one, a team plays `settings.group_size` whole episodes."""
    team: TeamSettings | None = None
    """By default, the config's."""
    has_model: bool = True
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The groups of one plan share its `settings.concurrency`."""


@dataclass(frozen=True)
class GroupRequest:
    """For one group."""

    plan: RolloutPlan
    problem: Problem
    index: int
    key: Sequence[object]
    progress: Progress
    cache: EpisodeCache = NO_CACHE
    fork: ForkPoint | None = None


class EnvHosts(dict[str, EnvHost]):
    """By part, as the workers of a host make one kind of environment."""

    def __init__(self, config: Config) -> None:
        rollout = config.rollout
        super().__init__(
            {name: EnvHost(rollout.timeout, rollout.workers, rollout.isolate) for name in config.parts}
        )

    def close(self) -> None:
        for host in self.values():
            host.close()


class RolloutWorker:
    def __init__(
        self,
        config: Config,
        text_configs: Mapping[str, TextConfig],
        samplers: Mapping[str, Sampler],
        env_hosts: EnvHosts | None = None,
        num_workers: int = 1,
    ) -> None:
        """Without text configs, only scripted players and endpoints can play."""
        self._num_workers = num_workers
        self._config, self._text_configs, self._samplers = config, text_configs, samplers
        self.renderers = make_renderers(config, text_configs)
        self.env_hosts = env_hosts or EnvHosts(config)
        self._players: dict[str, tuple[dict[str, Agent | Team], asyncio.Semaphore]] = {}
        self._playing = self._reported = 0
        for text_config in text_configs.values():
            if text_config.context_limit and (config.rollout.context or 0) > text_config.context_limit:
                raise InputError(
                    f"rollout.context={config.rollout.context} is past the {text_config.context_limit} "
                    f"tokens that {text_config.name} can see. Lower it."
                )

    def player(self, plan: RolloutPlan, part: str = "") -> Agent | Team:
        own = self._config.part_named(part)
        settings = plan.settings.model_copy(update=own.rollout_changes)
        team = plan.team or self._config.team
        if not plan.has_model:
            return Agent(settings)
        if settings.constrain_tools != "off":
            with naming(part):
                own.env.check_constrained_calls()
        if not team.roles:
            return self._agent(settings, SHARED)
        return Team(team, settings, plan.fanout or (settings.group_size, *[1] * len(team.roles)), self._agent)

    async def play(self, request: GroupRequest) -> tuple[Tree, int]:
        """Also returns the tokens that the samplers have computed since the last group ended."""
        players, limit = self._players_and_limit(request.plan)
        part = self._config.part_named(request.problem.part)
        shared = RolloutContext(
            part.make_env, self.env_hosts[part.part], limit, request.key, request.progress
        )
        with self._sampling():
            tree = await play_group(
                shared, players[part.part], request.problem, request.index, request.cache, request.fork
            )
            before, self._reported = self._reported, sum(s.tokens_computed for s in self._samplers.values())
            return tree, max(0, self._reported - before)

    async def generate(
        self, policy: str, settings: RolloutSettings, prompt: Observation, seeds: Sequence[int]
    ) -> list[str]:
        """Replies that belong to no episode."""
        agent = self._agent(settings, policy)
        try:
            context, _ = agent.prompt(Memory(), prompt)
        except Failure as failure:
            raise InputError(str(failure)) from None
        if not agent.has_room(context, prompt):
            raise InputError(f"A prompt of {len(context)} tokens is past rollout.context. Shorten it.")
        with self._sampling():
            replies = (agent.reply(Decision(id="", context=context), prompt, seed) for seed in seeds)
            return [reply.text for reply in await asyncio.gather(*replies)]

    def start_trace(self, trees: Sequence[Tree], step: int, advantages: Mapping[str, float]) -> WriteTrace:
        """What it returns writes the file. On a cluster, the work goes on until that is called."""
        return lambda path: write_trees(path, trees, step, advantages)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """The samplers give their memory back when nothing is left to draw."""
        self._playing += 1
        try:
            yield
        finally:
            self._playing -= 1
            if not self._playing:
                self._reported = 0
                for sampler in self._samplers.values():
                    sampler.release()

    def _players_and_limit(self, plan: RolloutPlan) -> tuple[dict[str, Agent | Team], asyncio.Semaphore]:
        at_once = math.ceil(plan.settings.concurrency / self._num_workers)
        if plan.id not in self._players:
            players = {part: self.player(plan, part) for part in self._config.parts}
            self._players[plan.id] = players, asyncio.Semaphore(at_once)
        self._players[plan.id] = self._players.pop(plan.id)  # the newest come last
        if len(self._players) > _PLANS_KEPT:
            del self._players[next(iter(self._players))]
        return self._players[plan.id]

    def _agent(self, settings: RolloutSettings, name: str) -> Agent:
        limit = self._text_configs[name].context_limit
        return Agent(settings, self.renderers[name], self._samplers[name], limit)
