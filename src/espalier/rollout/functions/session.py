"""The chat server's session for one run of an agent function.

Calls that overlap form a wave, whose replies are delivered together and recorded in the order of their keys.
So a call's place in the chain depends neither on which request came first nor on the length of its own reply,
and every call comes after those whose replies it could have seen.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import count

from espalier.base.errors import EspalierError, InputError
from espalier.chat.exchange import Answer, Question
from espalier.envs.protocol import Observation
from espalier.rollout.agent import Agent, allowed_tokens
from espalier.rollout.functions.replay import REQUEST, WAVE, Replay, request_key
from espalier.rollout.histories import Histories, Prompt
from espalier.rollout.replay import Given
from espalier.rollout.session import Generation, Session
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

_LOST = "This run of the agent is a replay that has left its record, so it gets no more replies."


@dataclass
class _Call:
    name: str
    prompt: Prompt
    generation: Generation
    is_abandoned: Callable[[], bool]


@dataclass
class _Wave:
    calls: list[_Call] = field(default_factory=list)
    drawing: int = 0
    delivered: asyncio.Event = field(default_factory=asyncio.Event)


class FunctionSession(Session):
    """The run's sampling settings hold, and a request's own seed only tells it from an equal one."""

    def __init__(
        self,
        agent: Agent,
        seed: Callable[[str], int],
        openings: dict[tuple[int, ...], Tokens],
        replay: Replay,
        typed: str | None = None,
    ) -> None:
        """`seed` is asked with the name of each request. `typed` is the reply at the replay's target."""
        super().__init__(agent)
        self._seed, self._replay, self._typed = seed, replay, typed
        self._histories = Histories(self._renderer, openings, is_exact=True)
        self._names = {decision.notes[REQUEST] for decision in replay.path}
        self._target = replay.target.notes if replay.target else {}
        self._wave = self._first_wave = _Wave()
        self._decisions: list[Decision] = []
        self._fault: Exception | None = None
        self._is_closed = False
        self.limit: str | None = None
        """The ending, if its last request was past the context or the turns."""

    def is_drawing(self) -> bool:
        return bool(self._wave.drawing) and self._replay.has_arrived

    def count_tokens(self, question: Question) -> int:
        return len(self._histories.prompt(question).context)

    def ask(
        self, question: Question, is_abandoned: Callable[[], bool], is_trained: bool = True
    ) -> AsyncIterator[Answer]:
        agent, prompt = self._agent, self._histories.prompt(question, self._agent.prompt_limit)
        if self._is_closed or self._replay.is_lost:
            raise InputError("This episode is over." if self._is_closed else _LOST)
        self.limit = "context" if len(prompt.context) > agent.prompt_limit else None
        if self.limit:
            prompt.note_refused()
        generation = self._generation(question, prompt)
        stored = self._replay.take(key := request_key(question, is_trained), prompt.context)
        if stored is None and len(self._names) >= agent.settings.max_turns:
            self.limit = "turns"
            prompt.note_refused()
            raise InputError(f"This episode has had its rollout.max_turns={agent.settings.max_turns} calls.")
        unused = (name for n in count(1) if (name := f"{key}-{n:06}") not in self._names)
        generation.key = name = stored.notes[REQUEST] if stored else next(unused)
        self._names.add(name)
        call = _Call(name, prompt, generation, is_abandoned)
        if stored is not None and stored is not self._replay.target:
            generation.decision = stored
            return self._start(self._replayed(call), None)
        if not is_trained:
            generation.decision.role = generation.decision.untrained = "side"
        self._wave.calls.append(call)
        self._wave.drawing += 1
        return self._start(self._drawn(call, self._wave), None)

    async def close(self) -> list[Decision]:
        """Those that it did not replay, in order. Their places in the tree are not set."""
        self._is_closed = True
        self._replay.end()
        await asyncio.gather(*self._running, return_exceptions=True)
        if self._fault is not None:
            raise self._fault
        return self._decisions

    async def _replayed(self, call: _Call) -> Answer:
        if (wave := call.generation.decision.notes.get(WAVE)) and wave == self._target.get(WAVE):
            if not await self._replay.arrival():
                raise InputError(_LOST)
            await self._first_wave.delivered.wait()  # as it was the first time
        self._remember(call)
        return call.generation.whole()

    async def _drawn(self, call: _Call, wave: _Wave) -> Answer:
        try:
            if not await self._replay.arrival():
                raise InputError(_LOST)
            await self._draw(call)
        finally:
            wave.drawing -= 1
            if not wave.drawing:
                self._deliver(wave)
        await wave.delivered.wait()
        return call.generation.whole()

    async def _draw(self, call: _Call) -> None:
        generation, question, decision = call.generation, call.generation.question, call.generation.decision
        try:
            if self._typed is not None and call.name == self._target[REQUEST]:
                shown = Observation(question.messages, prefill=question.prefill, tools=question.tools)
                Given(decision, typed=self._typed).reply(decision, self._agent, shown)
                return
            seed, replica = self._seed(call.name), str(self._seed(""))
            await generation.run(seed, lambda: self._is_closed or call.is_abandoned(), replica)
            decision.allowed = allowed_tokens(generation.constraint, decision.tokens)
        except Exception as error:  # the sampler's fault ends the step, not only the episode
            self._fault, self._is_closed = error, True
            raise EspalierError("The sampler failed.") from None

    def _deliver(self, wave: _Wave) -> None:
        """A fork's own call comes first, as the sibling of the one that it replaces."""
        calls = sorted(wave.calls, key=lambda call: (call.name != self._target.get(REQUEST), call.name))
        name = self._target.get(WAVE) if wave is self._first_wave else None
        name = name or (calls[0].name if len(calls) > 1 else None)
        for call in calls:
            self._decisions.append(decision := call.generation.decision)
            decision.notes = {**decision.notes, REQUEST: call.name} | ({WAVE: name} if name else {})
            if self._is_closed or call.is_abandoned() or not decision.tokens:
                decision.untrained = "undelivered"
            else:
                self._remember(call)
        self._wave = _Wave()
        wave.delivered.set()

    def _remember(self, call: _Call) -> None:
        generation = call.generation
        generation.note_calls(answer := generation.whole())
        if not answer.stop:  # the ids would show a stop that the agent never got
            self._histories.add(call.prompt, generation.decision, generation.message(answer))


class UntrainedCalls:
    """The same session, under the address of `llm.untrained`."""

    def __init__(self, session: FunctionSession) -> None:
        self._session, self.count_tokens = session, session.count_tokens
        self.refusal: str | None = None

    def ask(self, question: Question, is_abandoned: Callable[[], bool]) -> AsyncIterator[Answer]:
        return self._session.ask(question, is_abandoned, is_trained=False)
