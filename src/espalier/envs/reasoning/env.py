"""The environment: a question of a reasoning-gym task, and one reply."""

import asyncio
import dataclasses
import functools
import json
import os
from collections import Counter
from random import Random
from typing import Any

from pydantic import Field

from espalier.base.calls import own_time_limit
from espalier.base.errors import InputError, Unscored, import_extra, suggest
from espalier.base.keys import Identified, derive_seed, identity
from espalier.base.plugins import error_text
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply, with_system
from espalier.envs.randomness import OwnRandomness
from espalier.envs.reasoning.grader import grade_in_sandbox, needs_sandbox
from espalier.sandbox.bubblewrap import Limits, require_sandbox

_OPEN, _CLOSE = "<answer>", "</answer>"
_SURVEYED = 256
_BY_HASH_ORDER = ("isomorphic_strings", "polynomial_multiplication", "ransom_note")
"""The tasks that walk through sets of strings, whose order Python draws anew in each process."""


class ReasoningSettings(EnvSettings):
    task: str
    """The model trains on the reasoning-gym task of this name, such as `chain_sum`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These settings, such as `max_digits`, are passed to the task."""
    system: str = f"Put the final answer between {_OPEN} and {_CLOSE}."
    """This system message starts every prompt."""
    prefill: str = ""
    """Every reply starts with this text, and the model continues it."""
    partial_credit: bool = True
    """If true, the reward is the grader's score. If false, only a full score is rewarded.

    Success always needs a full score.
    """
    limits: Limits = Limits()


class Entry(Identified):
    """Known by its question alone, as the package gives one question under many seeds and indices."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.fingerprint = values, identity(values["question"])


class ReasoningGym(Env):
    """A task of reasoning-gym, graded by that task's own grader."""

    Settings = ReasoningSettings
    baselines = ("random", "most_common")
    settings: ReasoningSettings

    def check(self, *, training: bool) -> list[str]:
        task = self.settings.task
        if task in _BY_HASH_ORDER and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
            raise InputError(
                f"The task {task} makes other problems in each process, so a run could not find its held-out "
                "ones again. Set the variable PYTHONHASHSEED=0 for every command."
            )
        if needs_sandbox(task, dataset := _grader(*self._key)):
            require_sandbox()
            try:
                grade_in_sandbox(dataset, self.generate(0).values, "0", self.settings.limits)
            except Unscored as error:
                raise InputError(f"The task {task} cannot be graded. {error}") from None
        return []

    def read(self, source: str) -> list[tuple[str, Any]]:
        raise InputError(
            f"reasoning-gym generates its problems and cannot read {source}. Remove env.data and eval.data."
        )

    def generate(self, seed: int) -> Entry:
        return _generate(*self._key, seed)

    def reset(self, problem: Problem) -> Observation:
        self._entry, self._is_training = problem.content.values, problem.training
        chat = with_system(self.settings.system, self._entry["question"].strip())
        return Observation(chat, prefill=self.settings.prefill)

    async def step(self, reply: Reply) -> Outcome:
        settings, dataset = self.settings, _grader(*self._key)
        text = reply.answer if _OPEN in reply.answer else reply.answer.removeprefix(settings.prefill.strip())
        answer = text.rpartition(_OPEN)[2].partition(_CLOSE)[0].strip()
        if needs_sandbox(settings.task, dataset):
            with own_time_limit():  # waiting for a core is not the answer's fault
                score = await asyncio.to_thread(
                    grade_in_sandbox, dataset, self._entry, answer, settings.limits
                )
        else:
            score = float(dataset.score_answer(answer, self._entry))
        score = min(score, 1.0) if score > 0 else 0.0  # NaN too
        is_right = score > 1 - 1e-9
        reward = float(is_right) if self._is_training and not settings.partial_credit else score
        return Outcome(reward, success=is_right, metrics={"score": score})

    def scripted(self, player: str, observation: Observation, rng: Random) -> str | None:
        if player not in ("oracle", *self.baselines):
            return None
        answers = [self._entry["answer"]] if player == "oracle" else _answers(*self._key)
        if None in answers:  # some tasks only verify
            return None
        answer = Counter(answers).most_common(1)[0][0] if player == "most_common" else rng.choice(answers)
        if _OPEN in observation.prefill:
            return f"{observation.prefill}{answer}{_CLOSE}"
        gap = " " * bool(observation.prefill[-1:].strip())
        text = f"{_OPEN}{answer}{_CLOSE}" if _OPEN in self.settings.system else answer
        return f"{observation.prefill}{gap}{text}"

    @property
    def _key(self) -> tuple[str, str]:
        return self.settings.task, json.dumps(self.settings.options)


def _generate(task: str, options: str, seed: int) -> Entry:
    """The first entry under a seed of its own. Entry i under seed s would be entry 0 under seed s + i."""
    _grader(task, options)  # so that the package's import draws none of this problem's numbers
    with OwnRandomness(seed):
        return Entry(_dataset(task, options, seed)[0])


@functools.cache
def _answers(task: str, options: str) -> list[Any]:
    """Those of other problems, for the baselines."""
    seeds = (derive_seed("answers", number) % 2**31 for number in range(_SURVEYED))
    return [_generate(task, options, seed).values["answer"] for seed in seeds]


@functools.cache
def _grader(task: str, options: str) -> Any:
    with OwnRandomness(0):
        return _dataset(task, options, 0)


def _dataset(task: str, options: str, seed: int) -> Any:
    factory, given = import_extra("reasoning_gym.factory", "reasoning-gym"), json.loads(options)
    if task == "composite":
        raise InputError("The task composite would hide each task's score. Use env.name=mix in its place.")
    if task not in factory.DATASETS:
        raise InputError(f"reasoning-gym has no task {task}. {suggest(task, factory.DATASETS)}")
    known = {field.name for field in dataclasses.fields(factory.DATASETS[task][1])} - {"seed", "size"}
    if unknown := sorted(given.keys() - known):
        raise InputError(f"{unknown[0]} is not among the options of {task}. {suggest(unknown[0], known)}")
    try:
        return factory.create_dataset(task, seed=seed, size=1, **given)
    except Exception as error:
        raise InputError(f"The task {task} refuses its options: {error_text(error)}. Correct them.") from None
