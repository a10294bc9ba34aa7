"""Generated tasks about kinds of things, which a small model can learn in minutes, alone or as a team."""

from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import Annotated, Any, ClassVar

from pydantic import Field

from espalier.base.errors import InputError
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply

_PEOPLE = "Ann Bob Sue Tom Kim Joe Eve Max Amy Sam Ben Dan Jim Tim Kate Mary".split()  # noqa: SIM905
_KINDS = {
    "animal": ("dog", "cat", "horse", "cow", "goat", "pig"),
    "fruit": ("pear", "plum", "peach", "lemon", "banana", "grape"),
    "tool": ("hammer", "drill", "wrench", "knife", "shovel", "saw"),
    "vehicle": ("car", "bus", "truck", "van", "bike", "boat"),
}
KIND_OF = {thing: kind for kind, things in _KINDS.items() for thing in things}


class _KindQuestion(Env):
    """Asks a generated question, whose answer is one of the kinds."""

    baselines: ClassVar[Sequence[str]] = ("random",)

    def check(self, *, training: bool) -> list[str]:
        if self.settings.data is not None:
            name = type(self).__name__.lower()
            raise InputError(f"The {name} environment generates its problems. Remove env.data.")
        return []

    def reset(self, problem: Problem) -> Observation:
        self._answer = problem.content["answer"]
        return Observation(problem.content["question"], choices=list(_KINDS))

    def step(self, reply: Reply) -> Outcome:
        said = reply.answer.lower().rstrip(".")
        is_right = said.endswith(self._answer) and sum(kind in said for kind in _KINDS) == 1
        return Outcome(float(is_right), success=is_right)


class BelongingsSettings(EnvSettings):
    people: Annotated[int, Field(ge=2, le=len(_KINDS))] = 3
    """A problem names this many people, and each has a thing of a different kind."""


class Belongings(_KindQuestion):
    """Some people each have a thing. What kind of thing does one of them have?"""

    Settings = BelongingsSettings

    def generate(self, seed: int) -> dict[str, Any]:
        rng, count = Random(seed), self.settings.people
        people, kinds = rng.sample(_PEOPLE, count), rng.sample(list(_KINDS), count)
        facts = " ".join(
            f"{who} has a {rng.choice(_KINDS[kind])}." for who, kind in zip(people, kinds, strict=True)
        )
        asked = rng.randrange(count)
        return {"question": f"{facts} What has {people[asked]} got?", "answer": kinds[asked]}


class TallySettings(EnvSettings):
    things: Annotated[int, Field(ge=3, le=1000)] = 16
    """A problem lists this many things."""


class Tally(_KindQuestion):
    """A list of things. Which kind is the most common?"""

    Settings = TallySettings
    baselines = ("random", "first")

    def generate(self, seed: int) -> dict[str, Any]:
        rng = Random(seed)
        while True:
            things = rng.choices(list(KIND_OF), k=self.settings.things)
            (kind, most), *others = Counter(KIND_OF[thing] for thing in things).most_common()
            if all(count < most for _, count in others):
                return {"question": f"{' '.join(things)}. Which kind is the most common?", "answer": kind}

    def scripted(self, player: str, observation: Observation, rng: Random) -> str | None:
        if player == "first":
            return KIND_OF[str(observation.messages).split()[0]]
        return super().scripted(player, observation, rng)
