"""What draws the chat server's replies: for any client, or with a record for one attempt by a harness."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from copy import copy
from dataclasses import dataclass, replace

from espalier.base.errors import EspalierError, InputError
from espalier.chat.exchange import Answer, Question, RequestError
from espalier.chat.grammar import Constraint
from espalier.chat.messages import Message, call_message
from espalier.chat.reading import ReplyReader
from espalier.chat.tool_calls import Schema, render_tool_call
from espalier.envs.harnessed import Ending, HarnessedSettings
from espalier.rollout.agent import Agent, allowed_tokens, note_calls
from espalier.rollout.histories import Histories, Prompt, side_calls
from espalier.trace.notes import CALL_IDS, add_note
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens


@dataclass
class Generation:
    """One reply, from its prompt to its reading."""

    agent: Agent
    question: Question
    decision: Decision
    must_call: Sequence[Schema]

    def __post_init__(self) -> None:
        agent, context, limit = self.agent, self.decision.context, self.agent.prompt_limit
        assert agent.renderer is not None
        if not len(context):
            raise InputError("The prompt is empty. Give a message some text.")
        if len(context) > limit:
            # Harnesses know an overflow by the one wording or the other.
            raise RequestError(
                f"This model's maximum context length is {limit + 1} tokens, and the prompt is too long: "
                f"at least {len(context)} tokens > {limit} maximum. Shorten it, or raise rollout.context "
                "and any rollout.max_prompt_tokens.",
                code="context_length_exceeded",
            )
        opened = agent.renderer.opens_thinking(context.tail)
        self.constraint: Constraint | None = None
        schema = self.question.json_schema
        if self.must_call or schema is not None:
            with_optional = agent.settings.constrain_tools != "required"
            self.constraint = agent.renderer.grammars.one_call(
                self.must_call or self.question.tools, with_optional, opened, schema
            )
        self._reader = ReplyReader(agent.renderer, self.question, opened)
        self._drawn: Sequence[int] = ()
        self.key: object = None
        """What the ids of its answer follow from. It differs for each reply of an episode."""
        self.changed = asyncio.Event()

    async def run(self, seed: int, should_end: Callable[[], bool], session: str = "") -> None:
        def watch(tokens: Sequence[int]) -> bool:
            self._drawn = tokens
            self.changed.set()
            return should_end() or self._reader.has_stop(tokens)

        decision, question = self.decision, self.question
        try:
            text = await self.agent.sample(
                decision, self.constraint, seed, question.max_tokens, watch, session
            )
        finally:
            self.changed.set()
        decision.text = question.prefill + text

    def whole(self) -> Answer:
        decision = self.decision
        return replace(
            self._reader.whole(decision.tokens, decision.logprobs).named(self.key),
            prompt_tokens=len(decision.context),
            reply_tokens=len(decision.tokens),
            truncated=decision.truncated,
        )

    def so_far(self) -> Answer:
        self.changed.clear()
        return replace(
            self._reader.so_far(self._drawn).named(self.key), prompt_tokens=len(self.decision.context)
        )

    def note_calls(self, answer: Answer) -> None:
        note_calls(self.decision, "\n".join([answer.text, *map(render_tool_call, answer.calls)]))
        add_note(self.decision, CALL_IDS, [call.id for call in answer.calls])

    def message(self, answer: Answer) -> Message:
        """The reply, as a client sends it back."""
        calls = [call_message(call.id, call.name, call.arguments) for call in answer.calls]
        return {"role": "assistant", "content": self.question.prefill + answer.text, "tool_calls": calls}


class Session:
    def __init__(self, agent: Agent) -> None:
        assert agent.renderer is not None
        self._agent, self._renderer = agent, agent.renderer
        self._running: set[asyncio.Task[Answer]] = set()
        self.refusal: str | None = None

    def _generation(self, question: Question, prompt: Prompt) -> Generation:
        """Of a reply that is to be recorded."""
        decision = Decision(id="", context=prompt.context, messages=prompt.new, extends=prompt.follows)
        if question.tools and not prompt.follows:
            decision.notes = {"tools": list(question.tools)}
        is_held = self._agent.settings.constrain_tools != "off"
        must_call = question.demanded or (question.tools if is_held else ())
        return Generation(self._agent, question, decision, must_call)

    def _start(self, work: Coroutine[None, None, Answer], live: Generation | None) -> AsyncIterator[Answer]:
        """The `work` goes on whether or not anyone reads. A `live` generation is read after each token."""
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)

        async def answers() -> AsyncIterator[Answer]:
            while live and not task.done():
                yield live.so_far()
                await live.changed.wait()
            yield await asyncio.shield(task)

        return answers()


class ServingSession(Session):
    """It keeps nothing, and the agent's settings are only the defaults of a request."""

    def __init__(self, agent: Agent, max_requests: int) -> None:
        super().__init__(agent)
        self._max_requests = max_requests

    def count_tokens(self, question: Question) -> int:
        return len(self._context(question))

    def ask(self, question: Question, is_abandoned: Callable[[], bool]) -> AsyncIterator[Answer]:
        if len(self._running) >= self._max_requests:
            raise RequestError(f"{self._max_requests} requests are already running. Try again soon.", 429)
        agent, options = copy(self._agent), question.options
        own = {**options.decoding, "max_tokens": question.max_tokens or agent.settings.max_tokens}
        agent.settings = agent.settings.model_copy(update=own)
        if question.logprobs and not agent.settings.temperature:
            raise InputError(
                "At temperature 0 every drawn token has the log-prob 0. Raise it, or leave out logprobs."
            )
        decision = Decision(id="", context=self._context(question, agent.prompt_limit))
        generation = Generation(agent, question, decision, question.demanded)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        generation.key = [seed, list(decision.context)]

        async def answer() -> Answer:
            await generation.run(seed, is_abandoned)
            return generation.whole()

        return self._start(answer(), generation if options.stream else None)

    def _context(self, question: Question, limit: int | None = None) -> Tokens:
        return Histories(self._renderer, {}).prompt(question, limit).context


class RecordingSession(Session):
    """It keeps each reply with the exact ids that it was drawn after. The run's sampling settings hold."""

    def __init__(
        self,
        agent: Agent,
        settings: HarnessedSettings,
        seed: Callable[[int], int],
        openings: dict[tuple[int, ...], Tokens],
    ) -> None:
        """`seed` is asked with the number of each request."""
        super().__init__(agent)
        self._settings, self._seed = settings, seed
        self._histories = Histories(self._renderer, openings)
        self._replies: list[tuple[Prompt, Decision]] = []
        self._requests = self._without_tool = 0
        self._fault: Exception | None = None
        self.spent = asyncio.Event()
        self.ending: Ending = "agent_completed"

    def count_tokens(self, question: Question) -> int:
        return len(self._histories.prompt(question).context)

    def ask(self, question: Question, is_abandoned: Callable[[], bool]) -> AsyncIterator[Answer]:
        """A stream gets the reply once it is whole, as reading it after each token would slow training."""
        agent, self._requests = self._agent, self._requests + 1
        if self._requests > agent.settings.max_turns:
            self.ending = "max_turns_reached" if self.ending == "agent_completed" else self.ending
            self.spent.set()
        if 0 < self._settings.max_no_tool <= self._without_tool:
            self.spent.set()
        prompt = self._histories.prompt(question, agent.prompt_limit)
        if self.spent.is_set():
            prompt.note_refused()
            raise InputError("This trial has had all of its turns.")
        if len(prompt.context) > agent.prompt_limit:
            prompt.note_refused()
            self.ending = "overlong"
        generation = self._generation(question, prompt)
        generation.key = self._seed(self._requests)
        return self._start(self._record(generation, prompt, self._seed(self._requests), is_abandoned), None)

    async def close(self, line: str) -> list[Decision]:
        """One chain in the order that they were made, so a trial counts once however its tokens branch."""
        self.spent.set()
        await asyncio.gather(*self._running, return_exceptions=True)
        if self._fault is not None:
            raise self._fault
        aside = side_calls([prompt for prompt, _ in self._replies]) if self._replies else []
        for turn, ((prompt, decision), is_aside) in enumerate(zip(self._replies, aside, strict=True), 1):
            decision.id, decision.turn = f"{line}/{turn}", turn
            decision.parent = f"{line}/{turn - 1}" if turn > 1 else None
            decision.notes = {**decision.notes, "follows": prompt.follows and prompt.follows.id}
            if is_aside:
                decision.role = "side"
                if not self._settings.train_side_calls:
                    decision.untrained = decision.untrained or "side"
        return [decision for _, decision in self._replies]

    async def _record(
        self, generation: Generation, prompt: Prompt, seed: int, is_abandoned: Callable[[], bool]
    ) -> Answer:
        def is_unwanted() -> bool:
            return is_abandoned() or self.spent.is_set()

        question, decision = generation.question, generation.decision
        try:
            await generation.run(seed, is_unwanted, str(self._seed(0)))
        except Exception as error:  # the sampler's fault ends the step, not only the trial
            self._fault = error
            self.spent.set()
            raise EspalierError("The sampler failed.") from None
        answer, decision.allowed = generation.whole(), allowed_tokens(generation.constraint, decision.tokens)
        generation.note_calls(answer)
        self._replies.append((prompt, decision))
        if is_unwanted():
            decision.untrained = "undelivered"
            return answer
        self._histories.add(prompt, decision, generation.message(answer))
        if question.tools:
            self._without_tool = 0 if answer.calls else self._without_tool + 1
        return answer
