"""A problem's opening is what the model is first shown. Problems are held out by it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.base.progress import progress
from espalier.envs.protocol import Env, Observation, Problem
from espalier.rollout.env_session import EnvSession
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.hosting.env_host import EnvHost
from espalier.rollout.settings import RolloutSettings

IdsAndOpenings = Sequence[tuple[str, str]]

Digest = Callable[[Observation], str]

_AT_ONCE = 16
_FIRST_TRIES = 3


def _whole(seen: Observation) -> str:
    return identity([seen.chat, seen.prefill, seen.tools])


class Outline(NamedTuple):
    """Of two openings with one `form`, the tokens of either are at most the other's plus its own `size`."""

    form: int
    """A hash of all but the text of its plain messages."""
    size: int
    """The bytes of that text, as no token is shorter than a byte."""

    @classmethod
    def of(cls, seen: Observation) -> "Outline":
        forms, size = [seen.prefill, str(seen.choices), str(seen.tools)], 0
        for message in seen.chat:
            text = message.get("content")
            if len(message) == 2 and message["role"] != "tool" and text and isinstance(text, str):
                forms.append(message["role"])
                size += len(text.encode()) + 1  # a tokenizer may put a space in front
            else:
                forms.append(repr(message))
        return cls(hash(tuple(forms)), size)


class Openings:
    """Hashes of openings. A problem whose `reset` fails is known by its content alone."""

    def __init__(self, make_env: Callable[[], Env], settings: RolloutSettings, events: EventLoop) -> None:
        self._make_env, self.events, self.timeout = make_env, events, settings.timeout
        self._env_host = EnvHost(settings.timeout, settings.workers, settings.isolate)
        self._at_once, self._works = min(_AT_ONCE, settings.concurrency), False
        self.outlines: dict[str, Outline] = {}
        """Of the rows that have been read, by their openings."""
        events.resources.callback(self._env_host.close)

    async def read(self, problem: Problem, digest: Digest = _whole) -> str:
        try:
            return await self._read(problem, digest)
        except Failure:
            return problem.id

    def of_rows(self, rows: Sequence[Problem]) -> list[str]:
        """All with one seed, or two copies of a question would differ by how its options are shuffled."""

        def outlined(seen: Observation) -> str:
            self.outlines[opening := _whole(seen)] = Outline.of(seen)
            return opening

        return self.of([replace(row, seed=0) for row in rows], outlined)

    def of(self, problems: Sequence[Problem], digest: Digest = _whole) -> list[str]:
        found = [problem.id for problem in problems]
        waiting = iter(enumerate(problems))

        async def work(advance: Callable[[], None]) -> None:
            for index, problem in waiting:
                found[index] = await self.read(problem, digest)
                advance()

        async def read_all() -> None:
            with progress("Reading prompts", len(problems)) as advance:
                await self._start(waiting, found, digest)
                await asyncio.gather(*(work(advance) for _ in range(self._at_once)))

        if problems:
            self.events.run(read_all())
        return found

    async def _start(self, waiting: Iterator[tuple[int, Problem]], found: list[str], digest: Digest) -> None:
        """A `reset` that never works is reported before it has hung on every problem."""
        failures = []
        while not self._works and (item := next(waiting, None)):
            try:
                found[item[0]] = await self._read(item[1], digest)
            except Failure as failure:
                failures.append(f"{item[1].place}: {str(failure).rstrip('.')}.")
                if len(failures) == _FIRST_TRIES:
                    raise InputError(failures[0]) from None

    async def _read(self, problem: Problem, digest: Digest) -> str:
        session = EnvSession(self._make_env, problem, self._env_host)
        try:
            await session.start()
            self._works = True
            return digest(session.observation) if session.instance.opening_tells_problem else problem.id
        finally:
            await session.close()


@dataclass(frozen=True)
class DuplicateRule:
    """When two problems count as the same one: by their openings, where those tell problems apart."""

    by_opening: bool = True
    common: frozenset[str] = frozenset()
    """Openings that too many problems share to tell them apart."""

    @classmethod
    def among(cls, openings: Sequence[str]) -> "DuplicateRule":
        """From the openings of different problems. In a small file, a few copies are a large share."""
        most = max(len(openings) / 5, min(8, len(openings) / 2))
        return cls(common=frozenset(one for one, count in Counter(openings).items() if count > most))

    def key(self, id: str, opening: str) -> str:
        return opening if self.by_opening and opening not in self.common else id

    def keys(self, known: IdsAndOpenings) -> frozenset[str]:
        """A problem is a duplicate of one of them if its id or its opening is among these."""
        return frozenset(key for id, opening in known for key in (id, self.key(id, opening)))


def with_ids(problems: Sequence[Problem], openings: Sequence[str]) -> list[tuple[str, str]]:
    return [(problem.id, opening) for problem, opening in zip(problems, openings, strict=True)]
