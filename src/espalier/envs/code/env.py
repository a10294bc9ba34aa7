"""The environment: a task with tests, and one reply."""

import asyncio
import logging
from collections.abc import Mapping
from random import Random
from typing import Any

from espalier.base.calls import own_time_limit
from espalier.base.errors import InputError, Unscored
from espalier.data import read_rows
from espalier.data.problem_text import PROBLEM_COLUMNS
from espalier.envs.code.grader import find_program, run_tests
from espalier.envs.code.program import ignores_arguments
from espalier.envs.code.rewards import called_with_arguments, example_of, is_shown, reward_for
from espalier.envs.code.rows import read_tests
from espalier.envs.grade import first_of, text_of
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply, with_system
from espalier.sandbox.bubblewrap import Limits, require_sandbox

_log = logging.getLogger(__name__)

_TASKS = (
    ("add", "n", "n plus {k}", lambda n, k: n + k),
    ("times", "n", "n times {k}", lambda n, k: n * k),
    ("remainder", "n", "the remainder of n divided by {k}", lambda n, k: n % k),
    ("at_least", "n", "the larger of n and {k}", max),
    ("is_above", "n", "whether n is above {k}", lambda n, k: n > k),
    ("total", "items", "the sum of the list plus {k}", lambda items, k: sum(items) + k),
    ("scaled", "items", "the list with each item multiplied by {k}", lambda items, k: [k * i for i in items]),
    ("above", "items", "the items that are above {k}", lambda items, k: [i for i in items if i > k]),
)


class CodeSettings(EnvSettings):
    system: str = "Reply with Python code only."
    """This system message starts every prompt."""
    prefill: str = ""
    """Every reply starts with this text, and the model continues it."""
    limits: Limits = Limits()
    imports: tuple[str, ...] | None = None
    """A program may import only these modules. By default it may import all that are installed."""


class Code(Env):
    """Write a Python program, which earns the share of its hidden tests that it passes in a sandbox."""

    Settings = CodeSettings
    settings: CodeSettings

    def check(self, *, training: bool) -> list[str]:
        require_sandbox()
        return []

    def read(self, source: str) -> list[tuple[str, Any]]:
        problems = []
        for row in read_rows(source):
            try:
                problem = _problem(row.values)
            except InputError as error:
                raise InputError(f"{row.place}: {error}") from None
            if all(is_shown(test, problem["question"]) for test in problem["tests"]):
                _log.warning(
                    "%s is left out, as its prompt shows every test. Add one that it does not.", row.place
                )
            else:
                problems.append((row.place, problem))
        return problems

    def generate(self, seed: int) -> dict[str, Any]:
        rng = Random(seed)
        (name, argument, result, solve), k = rng.choice(_TASKS), rng.randint(2, 99)
        numbers = [k + 5, k - 1, 3 * k + 1]
        inputs = numbers if argument == "n" else [numbers[:2], numbers[::-1], [k, 2 * k]]
        question = f"Write a function {name}({argument}) that returns {result.format(k=k)}."
        tests = [f"assert {name}({given}) == {solve(given, k)}" for given in inputs]
        return {"question": question, "setup": "", "tests": tests}

    def reset(self, problem: Problem) -> Observation:
        self._problem = problem.content
        chat = with_system(self.settings.system, problem.content["question"])
        return Observation(chat, prefill=self.settings.prefill)

    async def step(self, reply: Reply) -> Outcome:
        with own_time_limit():  # waiting for a core is not the program's fault
            return await asyncio.to_thread(self._outcome, reply.answer)

    def _outcome(self, response: str) -> Outcome:
        setup, tests, settings = self._problem["setup"], self._problem["tests"], self.settings
        program = find_program(response, setup, tests)
        if ignores_arguments(program, called_with_arguments(tests)):
            return Outcome(0.0, success=False, feedback="The function ignores its arguments.")
        grade, passed = run_tests(program, tests, setup, settings.limits, settings.imports)
        if grade.reward is None:
            raise Unscored(f"The code grader failed: {grade.reason}")
        reward = reward_for(self._problem["question"], tests, passed)
        failed = next((test for test, has_passed in zip(tests, passed, strict=True) if not has_passed), None)
        feedback = f"{grade.reason}. This test failed:\n{failed}" if failed else ""
        return Outcome(reward, success=reward == 1, feedback=feedback)


def _problem(values: Mapping[str, Any]) -> dict[str, Any]:
    setup, tests = read_tests(values)
    if not tests:
        raise InputError("this row has no tests, so nothing could pass. Add some or remove the row.")
    given = first_of(values, ["example"], False)
    example = example_of(tests) if given is False else f"It must pass:\n{given}" * bool(given)
    question = f"{text_of(values, PROBLEM_COLUMNS).strip()}\n{example}".removesuffix("\n")
    return {"question": question, "setup": setup, "tests": tests}
