"""`fork`: another try at a decision of a stored episode. The run is only read."""

import os
from contextlib import closing
from dataclasses import replace

from espalier.base.errors import InputError
from espalier.cluster.settings import ClusterSettings
from espalier.config.model import load_config
from espalier.envs.protocol import Problem
from espalier.evaluate.mixture import groups_among
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.replay import ForkPoint
from espalier.rundir.directory import RunDirectory
from espalier.rundir.held_out import open_problems
from espalier.rundir.provenance import check_own_files
from espalier.rundir.sources import choose_model
from espalier.sample.settings import SamplerSettings
from espalier.trace.record import Decision, Tree
from espalier.trace.store import read_trees
from espalier.workers.build import open_rollouts
from espalier.workers.pipeline import PLACE

MAX_FORKS = 16
_GROUPS_SEARCHED = 4096


def fork(
    run: str | os.PathLike[str],
    step: int,
    decision: str,
    *,
    checkpoint: int | None = None,
    reply: str | None = None,
    count: int = 1,
    seed: int = 0,
) -> Tree:
    """Replay a stored episode up to the decision with this id, and play on from there `count` times.

    The model is that of `checkpoint`: a step, 0 for the start, or by default the best. With a `reply`, that
    is said first. The tree holds the stored decisions on the way, and the new ones after them.
    """
    with closing(Forker(RunDirectory(run), checkpoint)) as forker:
        return forker.fork(step, decision, reply, count, seed)


class Forker:
    """Keeps a checkpoint loaded, in this process, wherever the run itself was sampled."""

    def __init__(self, directory: RunDirectory, checkpoint: int | None) -> None:
        if "online" in directory.summary():
            raise InputError("An online decision is made once, and cannot be forked.")
        if checkpoint not in (None, *(steps := [0, *directory.checkpoints.steps()])):
            raise InputError(
                f"There is no checkpoint {checkpoint!r}. Choose from: {', '.join(map(str, steps))}."
            )
        config = load_config(directory.path, {"eval.step": checkpoint, "model.device": "auto"})
        check_own_files(directory, config)
        if not config.env_class.forkable:
            raise InputError(
                f"An episode of {config.env_class.__name__} cannot be replayed, so it cannot be forked."
            )
        self._config = replace(config, cluster=ClusterSettings(), sampler=SamplerSettings())
        self._directory, folder = directory, choose_model(directory, config)[1]
        self._events = EventLoop()
        try:
            self._problems = open_problems(config, self._events, directory)
            self._rollouts = open_rollouts(self._config, self._events, folder, alone=False)
        except BaseException:
            self.close()
            raise

    def fork(self, step: int, id: str, reply: str | None, count: int, seed: int) -> Tree:
        if not 1 <= count <= MAX_FORKS:
            raise InputError(f"A fork has 1 to {MAX_FORKS} branches, not {count}.")
        path = self._path(step, id)
        point = ForkPoint(path, count, f"fork{seed}", reply)
        return self._rollouts.fork(self._problem(step, path[0]), point, ("fork", seed), step - 1)

    def close(self) -> None:
        self._events.close()

    def _path(self, step: int, id: str) -> list[Decision]:
        if not (file := self._directory.trace_file(step)).is_file():
            raise InputError(f"Step {step} has no trace. Choose one of those in {file.parent}.")
        for tree in (trees := read_trees(file)):
            for decision in tree.decisions:
                if decision.id == id:
                    return tree.path_to(decision)
        raise InputError(f"Step {step} has no decision {id!r}. Its ids are like {trees[0].decisions[-1].id}.")

    def _problem(self, step: int, root: Decision) -> Problem:
        """In an async run, a step's groups may have been drawn earlier or later."""
        number = (step - 1) * self._config.rollout.problems + root.group
        problems = self._problems.parts[root.part]
        own = root.notes.get(PLACE, groups_among(number, self._problems.weights)[root.part])
        reach = _GROUPS_SEARCHED if self._config.rollout.staleness else 0
        for place in sorted(range(max(0, own - reach), own + reach + 1), key=lambda one: abs(one - own)):
            if (problem := problems.at([place])[0][0]).id == root.problem:
                return problem
        raise InputError("The run's problems have changed since it was trained. Put back its env.data.")
