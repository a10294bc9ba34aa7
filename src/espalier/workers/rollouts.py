"""Models, a team of them or a scripted player, set up to play a config's environment."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from espalier.base.allocator import keeping_memory
from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.base.progress import progress
from espalier.config.model import Config
from espalier.config.parts import naming
from espalier.envs.harnessed import Harnessed
from espalier.envs.protocol import Observation, Problem, Progress
from espalier.evaluate.loss import Logprobs, score_loss
from espalier.evaluate.mixture import by_part
from espalier.evaluate.openings import Outline
from espalier.evaluate.part_scores import combine
from espalier.evaluate.score import Score, score_trees
from espalier.rollout.agent import Agent, Memory
from espalier.rollout.broken_tools import BrokenTools
from espalier.rollout.env_session import EnvSession
from espalier.rollout.episode_cache import NO_CACHE, EpisodeCache
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.functions.warnings import FunctionWarnings
from espalier.rollout.replay import ForkPoint
from espalier.rollout.settings import NO_FORKS
from espalier.rollout.team import Team, role_view
from espalier.trace.record import Tree
from espalier.workers.rollout_worker import GroupRequest, RolloutPlan, RolloutWorker
from espalier.workers.transcripts import check_transcripts


@contextmanager
def workspace() -> Iterator[EventLoop]:
    """What a model needs from its process for as long as it plays."""
    with keeping_memory(), closing(EventLoop()) as events:
        yield events


class Rollouts:
    def __init__(
        self, config: Config, loop: EventLoop, worker: RolloutWorker, logprobs: Logprobs | None = None
    ) -> None:
        """`logprobs` are the model's, which `eval.metric=loss` needs."""
        self._config, self._loop, self.worker, self._logprobs = config, loop, worker, logprobs
        self.tokens_computed = 0
        """By the samplers, so far."""
        self._broken_tools, self.function_warnings = BrokenTools(), FunctionWarnings()

    async def play_one(self, request: GroupRequest) -> Tree:
        tree, tokens = await self.worker.play(request)
        for decision in tree.decisions:
            decision.part = request.problem.part
        self.tokens_computed += tokens
        self._broken_tools.see(tree)
        self.function_warnings.see(tree)
        return tree

    def evaluate(
        self, problems: Sequence[Problem], player: str | None = None, step: int = 0, **changes: Any
    ) -> Score:
        return score_parts(
            self._config, problems, player, lambda own: self.evaluate_part(own, player, step, **changes)
        )

    def evaluate_part(
        self, problems: Sequence[Problem], player: str | None, step: int, **changes: Any
    ) -> Score:
        return self.score(self.attempts(problems, player, step, **changes), problems)

    def score(self, trees: Sequence[Tree], problems: Sequence[Problem]) -> Score:
        is_in_tokens = any(decision.sizes.tokens for tree in trees for decision in tree.decisions)
        if self._config.eval.metric == "loss" and self._logprobs and is_in_tokens:  # a baseline has no tokens
            return score_loss(trees, self._logprobs)
        return score_trees(trees, self._config.eval.banks)

    def attempts(
        self,
        problems: Sequence[Problem],
        player: str | None = None,
        step: int = 0,
        cache: EpisodeCache = NO_CACHE,
        **changes: object,
    ) -> list[Tree]:
        """With the same draws at every step. `changes` replace settings of the `eval` section."""
        wanted = self._config.eval.model_copy(update=changes)
        if wanted.metric == "loss" and not player:
            return self.play(self._demonstration(), problems, ("eval", wanted.seed), "Scoring", step)
        updates = {"group_size": wanted.samples, **NO_FORKS, "player": player}
        if wanted.temperature is not None:
            updates["temperature"] = wanted.temperature
        plan = RolloutPlan(self._config.rollout.model_copy(update=updates), has_model=not player)
        return self.play(plan, problems, ("eval", wanted.seed), "Scoring", step, cache)

    def fork(self, problem: Problem, point: ForkPoint, key: Sequence[object], done: int) -> Tree:
        """The new episodes fork no further. `done` is the number of steps so far."""
        plain = {**NO_FORKS, "playout": None, "player": None}
        plan = RolloutPlan(self._config.rollout.model_copy(update=plain))
        so_far = Progress(done, self._config.run.steps)
        request = GroupRequest(plan, problem, point.path[0].group, key, so_far, fork=point)
        return self._loop.run(self.play_one(request))

    def check_prompts(
        self, problems: Sequence[Problem], outlines: Mapping[str, Outline] | None = None
    ) -> None:
        """That each problem can be started, and that its prompt leaves room for a whole reply.

        One that has an outline has been started before, and is tokenised only if it might not fit.
        """
        for name, own in by_part(problems).items():
            with naming(name):
                self._check_prompts(self._config.parts[name], own, outlines or {})

    def _check_prompts(
        self, part: Config, problems: Sequence[Problem], outlines: Mapping[str, Outline]
    ) -> None:
        player = self.worker.player(RolloutPlan(self._config.rollout), part.part)
        if isinstance(player, Agent) and player.settings.player and part.make_env().is_transcript:
            self._loop.run(check_transcripts(self.play_one, self._demonstration(), player, problems))
            return

        async def check(problem: Problem) -> int:
            session = EnvSession(part.make_env, problem, self.worker.env_hosts[part.part])
            try:
                await session.start()
                if isinstance(player, Team):
                    views = {
                        name: role_view(player.graph, name, session.observation, {}) for name in player.agents
                    }
                    return min(
                        (_spare_tokens(player.agents[name], view) for name, view in views.items()), default=0
                    )
                spare = _spare_tokens(player, session.observation)
                if issubclass(session.kind, Harnessed) and player.renderer:
                    player.renderer.check_tools()  # a harness names its tools only once it runs
                return spare
            except (Failure, InputError) as failure:
                raise InputError(f"{problem.place}: {str(failure).rstrip('.')}.") from None
            finally:
                await session.close()

        async def check_all() -> None:
            spare: dict[int, int] = {}
            with progress("Checking prompts", len(problems)) as advance:
                for problem in problems:
                    if (outline := outlines.get(problem.id)) is None:
                        await check(problem)
                    elif outline.size > (known := spare.get(outline.form, -1)):
                        spare[outline.form] = max(known, await check(problem))
                    advance()

        self._loop.run(check_all())

    def play(
        self,
        plan: RolloutPlan,
        problems: Sequence[Problem],
        key: Sequence[object],
        label: str,
        done: int = 0,
        cache: EpisodeCache = NO_CACHE,
    ) -> list[Tree]:
        """A tree for each problem. `key` seeds the draws."""
        so_far = Progress(done, self._config.run.steps)

        async def play_all(advance: Callable[[], None]) -> list[Tree]:
            async def play(index: int, problem: Problem) -> Tree:
                tree = await self.play_one(GroupRequest(plan, problem, index, key, so_far, cache))
                advance()
                return tree

            return await asyncio.gather(*(play(index, problem) for index, problem in enumerate(problems)))

        with progress(label, len(problems)) as advance:
            return self._loop.run(play_all(advance))

    def _demonstration(self) -> RolloutPlan:
        """One episode of the scripted player, in the model's tokens."""
        if self._config.rollout.player is None:
            raise InputError(
                "eval.metric=loss needs replies to score. Set rollout.player, or eval.metric=reward."
            )
        return RolloutPlan(self._config.rollout.model_copy(update={"group_size": 1, **NO_FORKS}))


def score_parts(
    config: Config, problems: Sequence[Problem], player: str | None, score: Callable[[list[Problem]], Score]
) -> Score:
    """Each part is scored as a run of it alone would be. One part's baseline does not play the others."""
    listing = {name for name, part in config.parts.items() if player in part.env_class.baselines}
    scores, refusals = dict[str, Score](), list[InputError]()
    for name, own in by_part(problems).items():
        config.part_named(name)
        scores[name] = Score(None, 0, details={"reason": f"it has no player {player}"})
        try:
            if name in listing or not listing:
                scores[name] = score(own)
        except InputError as error:
            refusals.append(error)
    if refusals and (player is None or all(one.score is None for one in scores.values())):
        raise refusals[0]
    return combine(scores, config.weights)


def _spare_tokens(agent: Agent, observation: Observation) -> int:
    """How much longer its prompt could be. One that is too long is refused."""
    length, room = len(agent.prompt(Memory(), observation)[0]), agent.reply_room(observation)
    if (most := agent.settings.max_prompt_tokens) and length > most:
        raise InputError(f"its prompt of {length} tokens is past rollout.max_prompt_tokens. Raise that.")
    if length + room > agent.context_limit:
        raise InputError(
            f"its prompt of {length} tokens and a reply of up to {room} do not fit in a context of "
            f"{agent.context_limit}. Shorten or remove it, lower rollout.max_tokens, or raise "
            "rollout.context if the model allows."
        )
    return min(agent.prompt_limit, agent.context_limit - room) - length
