"""Reading and generating problems, and drawing those of a training step."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from random import Random

from espalier.base.calls import Call, Failure
from espalier.base.errors import InputError
from espalier.base.keys import derive_seed, identity
from espalier.envs.protocol import Env, Problem
from espalier.evaluate.openings import DuplicateRule, Openings, Outline
from espalier.evaluate.questions import asked, questions_of, too_common, written
from espalier.evaluate.settings import EvalSettings

_log = logging.getLogger(__name__)

ATTEMPTS = 1000
_FAILURES_IN_A_ROW = 3
_TIMEOUT = 300
_FIRST_SEED = 10_000
_SURVEYED = 32
_SEEDS = 2**31
_SEEDS_PER_RUN = 10_000_019


@dataclass(frozen=True)
class Split:
    """Which problems are trained on, and which are held out."""

    validation: list[Problem]
    """The held-out problems that a run scores."""
    held: frozenset[str]
    """The ids of all that are held out, and those of their openings that tell problems apart."""
    pool: list[tuple[str, str]] | None
    """The id and opening of each row to train on. None if problems are generated."""
    duplicates: DuplicateRule = field(default_factory=DuplicateRule)
    overlap: int = 0
    """The rows of `env.data` that another file holds out."""
    period: int | None = None
    """After how many seeds the generated problems repeat."""
    openings: dict[str, str] = field(default_factory=dict)
    """Of the validation problems that are rows, by id."""
    spare: list[Problem] = field(default_factory=list)
    """The rest of the validation set, beyond `eval.episodes`."""
    shared: int = 0
    """The rows of `env.data` that another part of a mix, or a later stage, holds out."""
    questions: frozenset[str] = frozenset()
    """Hashes of the questions that other parts of a mix, or later stages, hold out."""
    is_legacy: bool = False
    """Drawn by content alone, for a run from before splits were stored."""


class Problems:
    """Those of one environment. A problem depends on its place alone, so a resumed run finds it again."""

    def __init__(
        self,
        env: Env,
        rows: list[Problem] | None,
        split: Split,
        openings: Openings,
        seed: int,
        exclude: bool = True,
        part: str = "",
    ) -> None:
        self._env, self._openings, self._seed, self._exclude = env, openings, seed, exclude
        self.rows, self.split, self._part = rows, split, part
        self.validation = in_part(split.validation, part)
        self._by_id = {row.id: row for row in rows or ()}

    @property
    def pool(self) -> list[Problem] | None:
        """The rows to train on."""
        pool = self.split.pool
        return None if pool is None else in_part((self._by_id[id] for id, _ in pool), self._part)

    def take_outlines(self) -> dict[str, Outline]:
        """Of the rows to train on, by id. They are needed once, so their memory is given up."""
        if not (openings := self._openings).outlines:  # the split was stored
            openings.of_rows(self.pool or ())
        found, openings.outlines = openings.outlines, {}
        return {id: found[opening] for id, opening in self.split.pool or () if opening in found}

    def questions(self, problems: Sequence[Problem], *, are_rows: bool) -> set[str]:
        return {key for pair in questions_of(problems, self._openings, are_rows=are_rows) for key in pair}

    def hold_out(self, held: frozenset[str], questions: frozenset[str]) -> None:
        """What other parts score: their ids and openings, and their questions."""
        split, pool, timeout = self.split, self.pool, self._openings.timeout
        own = list(
            generated(self._env, ("survey",), _SURVEYED, split.period, timeout)
            if pool is None
            else unique(pool)
        )
        pairs = questions_of(own, self._openings, are_rows=pool is not None)
        questions -= too_common(pairs)
        held |= {one.id for one, pair in zip(own, pairs, strict=True) if not questions.isdisjoint(pair)}
        clean = split.pool and [row for row in split.pool if held.isdisjoint(row)]
        self.split = replace(
            split,
            held=split.held | held,
            questions=questions,
            pool=clean if self._exclude else split.pool,
            shared=len(split.pool or ()) - len(clean or ()),
        )

    def openings(self, problems: Sequence[Problem]) -> list[str]:
        return self._openings.of(problems) if self.rows is None else self._openings.of_rows(problems)

    def for_step(self, step: int, count: int) -> tuple[list[Problem], int]:
        """The problems of a step, counted from 1, and how many draws hit a held-out problem."""
        drawn = self.at(range((step - 1) * count, step * count))
        return [problem for problem, _ in drawn], sum(hit for _, hit in drawn)

    def at(self, places: Iterable[int]) -> list[tuple[Problem, bool]]:
        async def pick_all() -> list[tuple[Problem, bool]]:
            return [await self.pick(place) for place in places]

        return self._openings.events.run(pick_all())

    async def pick(self, place: int) -> tuple[Problem, bool]:
        """The problem at a place, counted from 0, and whether the first draw was a held-out one."""
        split = self.split
        if split.pool is not None:
            row = split.pool[row_at(place, len(split.pool), self._seed)]
            seed = derive_seed(self._seed, "problem", place) % _SEEDS
            problem = replace(self._by_id[row[0]], seed=seed, training=True, part=self._part)
            return problem, not split.held.isdisjoint(row)
        first, hit = (_FIRST_SEED + self._seed * _SEEDS_PER_RUN + place) % _SEEDS, False
        seeds = accumulate(
            range(1, ATTEMPTS), lambda seed, _: derive_seed(seed, "again") % _SEEDS, initial=first
        )
        for problem in _from_seeds(self._env, seeds, split.period, self._openings.timeout):
            is_held = problem.id in split.held
            if not is_held and split.held and split.duplicates.by_opening:
                is_held = await self._openings.read(problem) in split.held
            if not is_held and split.questions:
                is_held = not split.questions.isdisjoint(
                    (written(problem), await self._openings.read(problem, asked))
                )
            hit |= is_held
            if not (self._exclude and is_held):
                return replace(problem, training=True, part=self._part), hit
        where = f" in {self._part}" * bool(self._part)
        raise InputError(
            f"{ATTEMPTS} generated problems in a row were evaluation problems, so too few are left to "
            f"train on{where}. Lower eval.episodes, or set eval.exclude=false."
        )


def in_part(problems: Iterable[Problem], part: str) -> list[Problem]:
    return [problem if problem.part == part else replace(problem, part=part) for problem in problems]


def row_at(place: int, count: int, seed: int) -> int:
    """Which of so many rows a run's group trains on."""
    epoch, index = divmod(place, count)
    return _order(count, seed, epoch)[index]


def generated(
    env: Env, key: Sequence[object], tries: int, period: int | None, timeout: float
) -> Iterator[Problem]:
    """The different problems among so many whose seeds come from the key."""
    seeds = (derive_seed(*key, index) % _SEEDS for index in range(tries))
    return unique(_from_seeds(env, seeds, period, timeout))


def generate_problem(env: Env, seed: int, timeout: float = _TIMEOUT) -> Problem:
    try:
        content = Call(f"{type(env).__name__}.generate({seed})", timeout).run(env.generate, seed)
    except Failure as failure:
        raise InputError(str(failure)) from None
    return Problem(content, identity(content), seed, place=f"The problem of seed {seed}")


def _from_seeds(env: Env, seeds: Iterable[int], period: int | None, timeout: float) -> Iterator[Problem]:
    """A seed on which `generate` fails is passed over, unless several in a row do."""
    errors: list[InputError] = []
    for seed in seeds:
        try:
            problem = generate_problem(env, seed % (period or _SEEDS), timeout)
        except InputError as error:
            errors.append(error)
            if len(errors) == _FAILURES_IN_A_ROW:
                raise errors[0] from None
            continue
        if errors:
            _log.warning("A seed is passed over: %s", errors[0])
            errors.clear()
        yield problem


def read_problems(env: Env, source: str) -> list[Problem]:
    named = [(place, content, identity(content)) for place, content in env.read(source)]
    if not named:
        raise InputError(f"{source} holds no problem. Add some, or name another file.")
    return [Problem(content, id, int(id, 16) % _SEEDS, place=place) for place, content, id in named]


def training_rows(env: Env) -> list[Problem] | None:
    """All of `env.data`, or None if problems are generated."""
    return None if env.settings.data is None else read_problems(env, env.settings.data)


def limited(problems: Sequence[Problem], settings: EvalSettings) -> list[Problem]:
    """At most `eval.episodes`, drawn at random, since files are often sorted."""
    if settings.episodes is None or len(problems) <= settings.episodes:
        return list(problems)
    return shuffled(problems, settings.seed)[: settings.episodes]


def unique(problems: Iterable[Problem]) -> Iterator[Problem]:
    seen = set()
    for problem in problems:
        if problem.id not in seen:
            seen.add(problem.id)
            yield problem


def shuffled(problems: Sequence[Problem], seed: int) -> list[Problem]:
    return sorted(problems, key=lambda problem: derive_seed(seed, problem.id))


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return Random(derive_seed(seed, "order", epoch)).sample(range(count), count)
