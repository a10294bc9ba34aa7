"""The environment: one prompt from a row, one reply, and reward functions over the group."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from random import Random
from typing import Any

from espalier.base.errors import InputError
from espalier.data import Table, read_table
from espalier.data.table import shorten
from espalier.envs.prompts.builtin_rewards import BUILTIN_REWARDS
from espalier.envs.prompts.group import RESERVED_NAMES, WITHHELD_COLUMNS, Group, build_group
from espalier.envs.prompts.judge import Judge, JudgeSettings, judge_for
from espalier.envs.prompts.prompt import as_messages, build_demonstration, build_prompt, build_tools
from espalier.envs.prompts.rewards import RewardFunction, load_rewards, score
from espalier.envs.prompts.settings import PromptsSettings
from espalier.envs.prompts.template import fill
from espalier.envs.protocol import Env, Observation, Outcome, Problem, Progress, Reply, Reward

# The headings of each source, so that it is not read again for each group. They stay out of a
# problem's content, where they would give one row a different identity in two files.
_spellings: dict[str, Mapping[str, str]] = {}


class Prompts(Env):
    """One prompt from a row of your file, one reply, and your reward functions."""

    Settings = PromptsSettings
    settings: PromptsSettings

    def reset(self, problem: Problem) -> Observation:
        self._values = problem.content
        return Observation(
            build_prompt(self.settings, self._values),
            choices=self.settings.choices,
            prefill=self.settings.prefill,
            tools=build_tools(self._values),
        )

    def step(self, reply: Reply) -> Outcome | Awaitable[Outcome]:
        """The other rewards come from `score_group`."""
        judge = self.settings.judge
        return Outcome(reward={}) if judge is None else self._judged(judge, reply)

    async def _judged(self, settings: JudgeSettings, reply: Reply) -> Outcome:
        rubric, _ = fill(settings.rubric, self._values, "env.judge.rubric")
        prompt = as_messages(build_prompt(self.settings, self._values))
        score = await judge_for(settings, asyncio.get_running_loop()).score(rubric, prompt, reply.answer)
        return Outcome({"judge": settings.weight * score})

    def score_group(
        self, problem: Problem, episodes: Sequence[Sequence[Reply]], progress: Progress
    ) -> Sequence[Reward] | Awaitable[Sequence[Reward]] | None:
        if not self.settings.rewards:
            return None
        return score(load_rewards(self.settings.weighted_rewards), self._group(problem, episodes, progress))

    def _group(self, problem: Problem, episodes: Sequence[Sequence[Reply]], progress: Progress) -> Group:
        source = self.settings.data
        if source not in _spellings:
            _spellings[source] = read_table(source).spellings
        replies = [episode[-1] for episode in episodes]
        return build_group(self.settings, problem, replies, progress, _spellings[source])

    def scripted(self, player: str, observation: Observation, rng: Random) -> str | None:
        if player == "demonstration":
            return build_demonstration(self.settings, self._values)
        return super().scripted(player, observation, rng)

    def check(self, *, training: bool) -> list[str]:
        functions = self._reload_rewards()
        if self.settings.judge is not None:
            Judge(self.settings.judge)  # its key and its cache must be usable
            if training and not self.settings.judge.weight and not any(f.weight for f in functions):
                raise InputError("env.judge.weight is 0 and no other reward has a weight. Raise one.")
            return []
        if not (training or functions) and self.settings.completion is None:
            raise InputError(
                "env.rewards is empty, so no reply can be scored. Set env.rewards=file.py:name or one of "
                f"{', '.join(BUILTIN_REWARDS)}."
            )
        if training and functions and not any(function.weight for function in functions):
            raise InputError("Every weight in env.rewards is 0, so nothing can be learned. Raise one.")
        return []

    def read(self, source: str) -> list[tuple[str, Any]]:
        table = read_table(source)
        _spellings[source] = table.spellings
        functions = self._reload_rewards()
        only_builtins = bool(functions) and all(
            r.name in BUILTIN_REWARDS for r in self.settings.weighted_rewards
        )
        place = source
        try:
            _check_columns(table, functions)
            for row in table.rows:
                place = row.place
                build_prompt(self.settings, row.values)
                build_tools(row.values)
                build_demonstration(self.settings, row.values)
                if self.settings.judge is not None:
                    fill(self.settings.judge.rubric, row.values, "env.judge.rubric")
                if only_builtins:
                    _check_answer(row.values.get("answer"), functions)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        return [(row.place, row.values) for row in table.rows]

    def _reload_rewards(self) -> tuple[RewardFunction, ...]:
        load_rewards.cache_clear()  # a second run in one process sees an edited file
        return load_rewards(self.settings.weighted_rewards)


def _check_columns(table: Table, functions: Sequence[RewardFunction]) -> None:
    columns = set(table.spellings.values())
    if functions and (clashes := sorted(columns & RESERVED_NAMES)):
        raise InputError(
            f"the column {clashes[0]} has the name of an argument of reward functions. Rename it."
        )
    for function in functions:
        function.check_columns(columns - WITHHELD_COLUMNS)


def _check_answer(answer: object, builtins: Sequence[RewardFunction]) -> None:
    """Built-ins have no side effects, so a trial call can find a row that would never be scored."""
    if all(builtin.function(final_answers=[""], answer=[answer]) == [None] for builtin in builtins):
        found = "is missing" if answer is None else f"is {shorten(answer)}"
        names = " or ".join(builtin.name for builtin in builtins)
        raise InputError(
            f"the answer {found}, so {names} cannot score this row. Correct it or remove the row."
        )
