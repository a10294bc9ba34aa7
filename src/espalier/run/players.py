"""A model or a scripted player, set up to play a config's environment."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from espalier.base.allocator import keeping_memory
from espalier.base.errors import InputError
from espalier.base.progress import progress
from espalier.chat.renderer import Renderer
from espalier.envs.protocol import Problem, Progress
from espalier.evaluate.score import Score, score_trees
from espalier.model.policy import Policy
from espalier.rollout.agent import Agent, Memory
from espalier.rollout.batch import play_batch
from espalier.rollout.calls import Caller, Failure
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.settings import RolloutSettings
from espalier.rollout.world import World
from espalier.run.config.model import Config
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.settings import SamplerSettings
from espalier.trace.record import Tree


@contextmanager
def workspace() -> Iterator[EventLoop]:
    """What a model needs from its process for as long as it plays."""
    with keeping_memory(), closing(EventLoop()) as events:
        yield events


class Players:
    def __init__(
        self,
        config: Config,
        loop: EventLoop,
        policy: Policy | None = None,
        sampler: SamplerSettings | None = None,
    ) -> None:
        """Without a policy, only scripted players can play."""
        self._config, self._loop = config, loop
        self._renderer = Renderer(policy.tokenizer, config.chat, policy.stop_ids) if policy else None
        self._sampler = BuiltinSampler(policy, sampler or config.sampler) if policy else None
        self._limit = policy.context_limit if policy else None
        self.tokens_computed = 0
        """By the sampler, in the last batch."""
        if self._limit and (config.rollout.context or 0) > self._limit:
            raise InputError(
                f"rollout.context={config.rollout.context} is past the {self._limit} tokens that "
                f"{config.model.name} can see. Lower it."
            )

    @property
    def renderer(self) -> Renderer:
        assert self._renderer is not None
        return self._renderer

    def agent(self, settings: RolloutSettings) -> Agent:
        return Agent(settings, self._renderer, self._sampler, self._limit)

    def train_batch(self, problems: Sequence[Problem], step: int) -> list[Tree]:
        key = self._config.run.seed, step
        return self._play(self.agent(self._config.rollout), problems, key, step - 1, f"Step {step}")

    def evaluate(self, problems: Sequence[Problem], player: str | None = None, step: int = 0) -> Score:
        """One episode for each problem, with the same draws at every step."""
        config = self._config
        temperature = (
            config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
        )
        changes = {
            "group_size": 1,
            "fork_turns": (),
            "fork_rate": 0,
            "temperature": temperature,
            "player": player,
        }
        settings = config.rollout.model_copy(update=changes)
        agent = Agent(settings) if player else self.agent(settings)
        return score_trees(
            self._play(agent, problems, ("eval", config.eval.seed), step, "Scoring"), config.eval.banks
        )

    def check_prompts(self, problems: Sequence[Problem]) -> None:
        """That each problem can be started, and that its prompt leaves room for a whole reply."""
        agent, caller = self.agent(self._config.rollout), Caller(self._config.rollout.timeout)

        async def check(problem: Problem) -> None:
            world = World(self._config.make_env, problem, caller)
            try:
                await world.start()
                length = len(agent.prompt(Memory(), world.observation)[0])
                room = agent.reply_room(world.observation)
            except (Failure, InputError) as failure:
                raise InputError(f"{problem.place}: {str(failure).rstrip('.')}.") from None
            finally:
                await world.close()
            if length + room > agent.context_limit:
                raise InputError(
                    f"{problem.place}: its prompt of {length} tokens and a reply of up to {room} do not "
                    f"fit in a context of {agent.context_limit}. Shorten or remove it, lower "
                    "rollout.max_tokens, or raise rollout.context if the model allows."
                )

        async def check_all() -> None:
            with caller.watching(), progress("Checking prompts", len(problems)) as advance:
                for problem in problems:
                    await check(problem)
                    advance()

        self._loop.run(check_all())

    def _play(
        self, agent: Agent, problems: Sequence[Problem], key: Sequence[object], done: int, label: str
    ) -> list[Tree]:
        so_far = Progress(done, self._config.run.steps)
        try:
            with progress(label, len(problems)) as advance:
                return self._loop.run(
                    play_batch(self._config.make_env, agent, problems, key, so_far, advance)
                )
        finally:
            if self._sampler is not None:
                self.tokens_computed = self._sampler.tokens_computed
                self._sampler.release()
