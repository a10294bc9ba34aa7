"""The environment: a maths problem, and one reply."""

import asyncio
import logging
from random import Random
from typing import Annotated, Any

from pydantic import Field

from espalier.base.calls import own_time_limit
from espalier.base.errors import InputError, Unscored
from espalier.data import read_rows
from espalier.envs.grade import text_of
from espalier.envs.math.grader import SECONDS, grade_math, read_answer
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply, with_system

_log = logging.getLogger(__name__)

_STORIES = (
    ("A shelf holds {a} {things}, and {b} more are added. How many are there now?", lambda a, b: a + b),
    ("A shop has {a} {things} and sells {b}. How many are left?", lambda a, b: a - b),
    ("There are {b} boxes with {a} {things} in each. How many are there in all?", lambda a, b: a * b),
)
_THINGS = ("apples", "books", "cups", "pencils", "shells", "stamps", "tiles", "toys")


class MathSettings(EnvSettings):
    system: str = r"Put the final answer in \boxed{}."
    """This system message starts every prompt."""
    prefill: str = ""
    """Every reply starts with this text, and the model continues it."""
    seconds: Annotated[float, Field(gt=0)] = SECONDS
    """Comparing one answer may take this many seconds. An answer that takes longer counts as wrong."""


class Math(Env):
    """Solve a maths problem, which earns 1 if the final answer is right."""

    Settings = MathSettings
    settings: MathSettings

    def read(self, source: str) -> list[tuple[str, Any]]:
        problems = []
        for row in read_rows(source):
            try:
                question = text_of(row.values, ("question", "problem", "prompt"))
                answer = read_answer(row.values)
            except InputError as error:
                raise InputError(f"{row.place}: {error}") from None
            if answer:
                problems.append((row.place, {"question": question.strip(), "answer": answer}))
            else:  # not an error, as published sets have a few, and their files are pinned
                _log.warning("%s is left out, as its answer is blank.", row.place)
        return problems

    def generate(self, seed: int) -> dict[str, str]:
        rng = Random(seed)
        (story, solve), a, b = rng.choice(_STORIES), rng.randint(10, 40), rng.randint(2, 9)
        return {"question": story.format(a=a, b=b, things=rng.choice(_THINGS)), "answer": str(solve(a, b))}  # type: ignore[no-untyped-call]

    def reset(self, problem: Problem) -> Observation:
        self._answer = problem.content["answer"]
        chat = with_system(self.settings.system, problem.content["question"])
        return Observation(chat, prefill=self.settings.prefill)

    async def step(self, reply: Reply) -> Outcome:
        with own_time_limit():  # waiting for a core is not the answer's fault
            grade = await asyncio.to_thread(
                grade_math, reply.answer, self._answer, seconds=self.settings.seconds
            )
        if grade.reward is None:
            raise Unscored(f"The maths grader failed: {grade.reason}")
        metrics = {way: grade.found_by == way for way in ("hashes", "boxed", "phrase", "last_line")}
        return Outcome(grade.reward, success=grade.reward == 1, metrics=metrics)
