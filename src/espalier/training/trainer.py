"""`Trainer`: the verbs of training. `train` is a loop over them, and so can yours be."""

import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, Self

from espalier.base.errors import InputError
from espalier.base.keys import derive_seed
from espalier.chat.messages import Message
from espalier.config.layers import Overrides, Source
from espalier.config.policies import owner, trained_policies
from espalier.envs.protocol import Observation
from espalier.evaluate.information import sample_pairs
from espalier.evaluate.score import Score
from espalier.rollout.failures import rank_failures_last
from espalier.rollout.functions.warnings import NoForkMatched, note_dropped
from espalier.rollout.replay import ForkPoint
from espalier.rundir.checkpoints import STATE, read_state, save_whole
from espalier.rundir.directory import RunDirectory
from espalier.rundir.resuming import Request
from espalier.trace.advantage import AnyAdvantage, is_zero
from espalier.trace.record import Decision, Tree
from espalier.training.crediting import Advantages, Batch, assign_credit, with_penalties
from espalier.training.endings import end, end_after, ending_on_error
from espalier.training.interrupts import Interrupts
from espalier.training.metrics import StepCosts
from espalier.training.models import Models
from espalier.training.played import PlayedTrees, as_problems
from espalier.training.preflight import check_inputs, check_model, in_steps
from espalier.training.run_setup import RunSetup
from espalier.training.teaching import add_teacher_credit, score_with_teacher
from espalier.training.train import single_stage
from espalier.workers.memory_plan import MemoryPlan
from espalier.workers.rollout_worker import RolloutPlan, WriteTrace
from espalier.workers.rollouts import workspace


class Trainer:
    """Loads a config's model and environment, in this process or on a cluster. Use it in a `with` block.

    The arguments are `train`'s. With `out`, each update is recorded there, and the last is saved on leaving.
    """

    def __init__(
        self,
        source: Source | Request,
        overrides: Overrides = (),
        *,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> None:
        request = source if isinstance(source, Request) else single_stage(source, overrides)
        if resume and out is None:
            raise InputError("resume=True goes on with the run in a directory. Name that with out=...")
        self.interrupts, self.rate_scale = Interrupts(), 1.0
        with ExitStack() as stack:
            self._events = stack.enter_context(workspace())
            run = None if out is None else RunSetup(RunDirectory(out), request, resume, stack)
            self.config = config = run.config if run else request.config
            stored = RunDirectory(out) if out and run and run.is_resumed else None
            self.problems = check_inputs(config, self._events, stored, request.later)
            self.config = config = in_steps(config, self.problems)
            if run:
                run.config = config
            self._played = PlayedTrees(config, self.problems)
            self._load(run.check(self.problems) if run else None)
            check_model(config, self.problems, self._models, rows_are_checked=bool(run and run.is_unchanged))
            self.recorder = recorder = run.create(self.problems) if run else None
            if recorder:
                with ending_on_error(recorder, self.save, self.interrupts):
                    recorder.begin()
                    with self.interrupts.allowed():
                        recorder.open_trackers(stack)
                    if self.problems.validation and config.eval.before:
                        recorder.score_start(self.evaluate)
            self._stack = stack.pop_all()

    def rollout(self, problems: Iterable[Any] | None = None) -> list[Tree]:
        """A tree of episodes for each of the next `rollout.problems`, or for each of those given.

        A problem is a `Problem` or its content, such as a row. Each call makes new draws.
        """
        models = self._models
        with self.interrupts.allowed(), self._costs.counting(models.rollouts):
            if problems is None:
                played = models.pipeline.take(self.step)
                trees, posed = [one.tree for one in played], [one.problem for one in played]
                self._costs.validation_draws += sum(one.met_validation for one in played)
            else:
                posed = [replace(one, training=True) for one in as_problems(self.config, problems)]
                plan = RolloutPlan(self.config.rollout, self.config.fanout)
                trees = models.rollouts.play(plan, posed, self._new_key(), "Playing", self.step)
        self._played.add(trees, posed, are_given=problems is not None)
        return trees

    def fork(self, decision: Decision, count: int = 4) -> list[Decision]:
        """Draws `count` more siblings of a decision, plays them out, and adds all of that to its tree."""
        if count < 1:
            raise InputError(f"count={count} would draw no sibling. Set it to 1 or more.")
        (tree, problem), key = self._played.find(decision), self._new_key()
        point = ForkPoint(tree.path_to(decision), count, f"fork{self._draws}")
        with self.interrupts.allowed(), self._costs.counting(self._models.rollouts):
            try:
                played = self._models.rollouts.fork(problem, point, key, self.step)
            except NoForkMatched as error:
                note_dropped(decision, error.reasons)
                self._models.rollouts.function_warnings.see(tree)
                return []
        new = played.decisions[len(point.path) - 1 :]
        tree.reset([*tree.decisions, *new])
        rank_failures_last(tree)
        return [one for one in new if one.parent == decision.parent]

    def advantages(self, trees: Sequence[Tree]) -> Advantages:
        """By decision, the credit of `credit.name` in the groups that the filter keeps, and a teacher's."""
        models, loss = self._models, self.config.loss
        with self.interrupts.allowed():
            judged, metrics = list(trees), dict[str, float]()
            if loss.kl and loss.kl_in == "reward":
                decisions = [decision for tree in trees for decision in tree.decisions]
                found, metrics = models.learners.kl_penalties(decisions)
                penalties = {decisions[index]: penalty for index, penalty in found.items()}
                judged = [with_penalties(tree, penalties) for tree in trees]
            credit = self._played.credit = assign_credit(self.config, trees, judged, models.critic_values)
            if self.config.teacher.name:
                add_teacher_credit(
                    self.config, models.learners.compare_with_teacher, credit, self._played.problem_of
                )
        credit.metrics |= metrics
        return credit

    def update(self, advantages: Mapping[Decision, AnyAdvantage]) -> dict[str, Any]:
        """Learns from a number for each decision, or for each of its tokens. Returns the step's metrics."""
        batch, version = self._played.batch(advantages), self._models.version
        self._given |= self._played.given_in(batch)
        write_trace, self._is_whole = self._start_trace(batch), False
        try:
            with self.interrupts.if_insisted():
                learned = self._models.learn(batch, self.step + 1, self.rate_scale)
        finally:
            self._is_whole = self._models.version == version
        return self._count_step(batch, learned, write_trace)

    def skip(self, advantages: Mapping[Decision, AnyAdvantage]) -> dict[str, Any]:
        """Counts and records a step, as `update` does, without learning from it."""
        batch = self._played.batch(advantages)
        return self._count_step(batch, {}, self._start_trace(batch))

    def logprobs(
        self, decisions: Iterable[Decision], *, reference: bool = False
    ) -> dict[Decision, list[float]]:
        """Of each of their tokens, under the present weights or the starting model. A forced token has 0."""
        wanted, trained = list(decisions), trained_policies(self.config)
        if other := next((d for d in wanted if d.sizes.tokens and not owner(d, self.config, trained)), None):
            raise InputError(
                f"The decision {other.id} is not trained, so no learner has its model. Leave it out."
            )
        return dict(zip(wanted, self._models.learners.logprobs(wanted, reference), strict=True))

    def generate(self, messages: str | Sequence[Message], count: int = 1) -> list[str]:
        """Replies of the model as it is now, under `rollout`'s sampling settings. They are not recorded."""
        worker, policy = self._models.rollouts.worker, trained_policies(self.config)[-1]
        self._generated += 1
        seeds = [derive_seed(self.config.run.seed, "generate", self._generated, n) for n in range(count)]
        return self._events.run(worker.generate(policy, self.config.rollout, Observation(messages), seeds))

    def evaluate(self, problems: Iterable[Any] | None = None, *, player: str | None = None) -> Score:
        """The score on the held-out problems, which a run records, or on others. `player` is scripted."""
        scored = self.problems.validation if problems is None else as_problems(self.config, problems)
        if not scored:
            raise InputError("There is no problem to score. Give some, or set eval.data or eval.episodes.")
        rollouts, learners = self._models.rollouts, self._models.learners
        with self.interrupts.allowed():
            if self.config.teacher.name and player is None:
                score = score_with_teacher(
                    self.config, rollouts, learners.compare_with_teacher, scored, self.step
                )
            else:
                score = rollouts.evaluate(scored, player, self.step)
        if self.recorder and problems is None and player is None:
            columns = self.recorder.record_score(score)
            self.recorder.row = self.recorder.row and {**self.recorder.row, **columns}
        return score

    def information(self, trees: Sequence[Tree], previous: Mapping[str, Any]) -> dict[str, float]:
        """How much the thinking depends on the prompt. `previous` holds the last value of each metric."""
        name, pairs = trained_policies(self.config)[-1], self.config.diagnostics.information_pairs
        rng = Random(derive_seed(self.config.run.seed, self.step + 1, "information"))
        with self.interrupts.allowed():
            sample = sample_pairs(trees, self._models.rollouts.worker.renderers[name], pairs, rng, name)
            return self._models.learners.information(sample, previous)

    def save(self, folder: str | os.PathLike[str] | None = None) -> None:
        """The weights and the optimiser, in a folder that transformers loads, or as a run's checkpoint."""
        if folder is not None:
            save_whole(Path(folder).expanduser(), self._models.save, self._state())
        elif self.recorder is None:
            raise InputError("This trainer has no run directory. Name a folder, or give the trainer out=...")
        elif self._is_whole and (checkpoint := self.recorder.save(self._models.save, self._state())):
            self._models.learners.saved(checkpoint)

    def load(self, folder: str | os.PathLike[str] | None) -> None:
        """Goes back to what `save` wrote, with its step and its place in the problems. None is the start."""
        checkpoint = None if folder is None else Path(folder).expanduser()
        if checkpoint and not (checkpoint / STATE).is_file():
            raise InputError(
                f"{checkpoint} was not written by save(). To start from a model, set model.name."
            )
        step = read_state(checkpoint).get("step", 0)
        if self.recorder and step > self.step:
            raise InputError(
                f"{checkpoint} is from step {step}, which this run has not made. Set run.start_from."
            )
        if self.recorder and step < self.recorder.step:
            self.save()
            self.recorder.roll_back(step, keep=self.recorder.checkpoints.steps())
        self._is_whole, plan = False, self._models.plan
        self._models.close()
        del self._models  # two sets of weights may not fit
        gc.collect()
        with self.interrupts.allowed():
            self._load(checkpoint, plan)

    def distrust_weights(self) -> None:
        """Keeps the weights in memory from being saved, as after they gave a NaN."""
        self._is_whole = False

    def close(self) -> None:
        """Saves and ends the run, if there is one, and frees the models and workers."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if (recorder := self.recorder) and recorder.summary["status"] == "running":
                with self.interrupts.caught():
                    end(recorder, self.save) if error is None else end_after(error, recorder, self.save)

    def _load(self, checkpoint: Path | None, plan: MemoryPlan | None = None) -> None:
        state = read_state(checkpoint)
        self._models = Models(self.config, self.problems, self._events, checkpoint, plan)
        self.step: int = state.get("step", 0)
        """The updates so far."""
        self._draws, self._generated = state.get("draws", 0), 0
        self._given: dict[str, str] = state.get("given", {})
        self._drawn = {**self._models.pipeline.state, "draws": self._draws}
        self._begin_step()

    def _begin_step(self) -> None:
        self._is_whole, self._costs = True, StepCosts()
        self._played.end_step()

    def _state(self) -> dict[str, Any]:
        return {"step": self.step, **self._models.learners.state(), **self._drawn, "given": self._given}

    def _new_key(self) -> tuple[object, ...]:
        self._draws += 1
        return self.config.run.seed, "asked", self._draws

    def _start_trace(self, batch: Batch) -> WriteTrace | None:
        worker = self._models.rollouts.worker
        return self.recorder.start_trace(batch, self.step + 1, worker) if self.recorder else None

    def _count_step(
        self, batch: Batch, learned: Mapping[str, Any], write_trace: WriteTrace | None
    ) -> dict[str, Any]:
        credited = {"credited": sum(not is_zero(advantage) for advantage in batch.advantages.values())}
        row = {"step": self.step + 1, **batch.credit.metrics, **credited, **self._costs.metrics(), **learned}
        if rows := self.problems.epoch:
            row["epoch"] = self._models.pipeline.rounds * self.config.rollout.problems / rows
        self.step, self._drawn = self.step + 1, {**self._models.pipeline.state, "draws": self._draws}
        self._begin_step()
        if self.recorder and self.recorder.record_step(batch, row, write_trace):
            self.save()
        return dict(row)
