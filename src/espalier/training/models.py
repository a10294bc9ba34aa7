"""The models of a run, wherever they live: its learners, its critic, and the samplers that follow them."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from espalier.config.checks import check_rate_lasts
from espalier.config.model import Config
from espalier.evaluate.mixture import Mixture
from espalier.learn.critic import Critic, describe_states
from espalier.model.save import save_policy
from espalier.rollout.event_loop import EventLoop
from espalier.rundir.checkpoints import CRITIC, OPTIMIZER, read_state
from espalier.trace.record import Decision, Tree
from espalier.training.crediting import Batch
from espalier.training.metrics import version_lag
from espalier.workers.build import build_workers
from espalier.workers.memory_plan import MemoryPlan
from espalier.workers.pipeline import Pipeline


class Models:
    def __init__(
        self,
        config: Config,
        problems: Mixture,
        loop: EventLoop,
        checkpoint: Path | None,
        plan: MemoryPlan | None,
    ) -> None:
        self._config, self._loop, self._critic = config, loop, None
        self._stack = loop.resources.enter_context(ExitStack())
        workers = build_workers(config, loop, self._stack, checkpoint, plan)
        if config.has_critic:  # after the plan, which counts it
            self._critic = Critic(config.critic, config.model, checkpoint and checkpoint / CRITIC)
            if checkpoint is not None:
                self._critic.optimizer.load(checkpoint / CRITIC / OPTIMIZER)
        self.learners, self.rollouts, self.plan = workers.learners, workers.rollouts, workers.plan
        self.pipeline = Pipeline(config, problems, self.rollouts, loop, read_state(checkpoint))
        self._stack.callback(self.pipeline.clear)
        self._pushes = workers.pushes
        self._push()

    @property
    def version(self) -> int:
        """It changes whenever any weight does."""
        policies = sum(self.learners.state()["versions"].values())
        return int(policies) + (self._critic.model.version if self._critic else 0)

    def critic_values(self, trees: Sequence[Tree]) -> tuple[dict[Decision, str], dict[Decision, float]]:
        """What the critic is shown before each decision, and what it expects."""
        assert self._critic is not None
        states = {decision: text for tree in trees for decision, text in describe_states(tree).items()}
        with self._learners_turn():
            return states, self._critic.values(states, self._max_tokens)

    def learn(self, batch: Batch, step: int, rate_scale: float) -> dict[str, Any]:
        config, optim, critic, start = self._config, self._config.optim, self._critic, time.perf_counter()
        lag = version_lag(batch.trees, self.learners.state()["versions"])
        check_rate_lasts(config, step)
        if not config.rollout.partial and self._pushes is None:
            self.pipeline.drain()
        waited = config.critic_only_steps
        is_due, credit = step > waited, batch.credit
        rate = optim.rate(step - waited, config.run.steps - waited) * rate_scale if is_due else 0
        advantages, kl_to_start = batch.advantages if is_due else {}, credit.metrics.get("kl_to_start")
        metrics = {"lr": rate, **self.learners.step(advantages, batch.shares, rate, step, kl_to_start)}
        if critic is not None:
            with self._learners_turn():
                metrics |= critic.step(credit.states, credit.estimates, self._max_tokens, rate_scale)
        learned = time.perf_counter()
        pushed = {"seconds/push": time.perf_counter() - learned} if self._push() else {}
        if config.rollout.staleness and step < config.run.steps:
            self.pipeline.admit(step)  # so that they play during validation
        return lag | metrics | {"seconds/learn": learned - start} | pushed

    def save(self, folder: Path) -> None:
        self.learners.save(folder.resolve())
        if self._critic is not None:
            save_policy(self._critic.model, folder / CRITIC)
            self._critic.optimizer.save(folder / CRITIC / OPTIMIZER)

    def close(self) -> None:
        """Ends its groups, engines and workers before the loop does."""
        self._loop.abandon_all()
        self._stack.close()

    @property
    def _max_tokens(self) -> int:
        return int(self.learners.state()["micro_batch_tokens"])

    def _learners_turn(self) -> AbstractContextManager[None]:
        return self._pushes.learners_turn() if self._pushes else nullcontext()

    def _push(self) -> bool:
        """Whether any sampler had weights of its own to replace."""
        drain = (lambda: None) if self._config.rollout.partial else self.pipeline.drain
        return self._pushes is not None and self._pushes.push(drain)
