"""Who replies: a model through a sampler, or a scripted player. It turns observations into exact ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.base.plugins import error_text
from espalier.chat.choices import Choices
from espalier.chat.grammar import Constraint
from espalier.chat.messages import Message, split_thinking
from espalier.chat.renderer import Renderer
from espalier.chat.template import Tools
from espalier.chat.tool_calls import OPEN, function_of, parse_tool_calls
from espalier.envs.protocol import Observation, Reply
from espalier.rollout.settings import RolloutSettings
from espalier.sample.protocol import Request, Sampler
from espalier.trace.notes import ANSWER, add_note
from espalier.trace.record import Decision
from espalier.trace.routes import end_of_routes
from espalier.trace.tokens import Tokens


@dataclass(frozen=True)
class Memory:
    """What an agent carries from one turn to the next."""

    last: Decision | None = None
    system: Sequence[Message] = ()
    tools: Tools = None
    answer: str = ""
    """That of the last reply, with its calls."""


def as_reply(
    decision: Decision, observation: Observation, renderer: Renderer | None, tools: Tools = None
) -> Reply:
    """In the standard form, whatever the model's own. Its prompt lists the `tools`."""
    text, prefill = decision.text, observation.prefill
    if (choices := observation.choices) and (own := text.removeprefix(prefill)) not in choices:
        text = prefill + own.removeprefix(" ")  # an environment gets its choice as it offered it
    if renderer is not None and not choices:
        opened = not prefill and renderer.opens_thinking(decision.context.tail)
        text = renderer.format.standard(text, opened, observation.tools or tools, decision.truncated)
    reply = Reply(text, *split_thinking(text), decision.truncated, decision.tokens)
    note_calls(decision, reply.answer)
    return reply


def note_calls(decision: Decision, answer: str) -> None:
    """So that its calls can be read without its model's template. `answer` is in the standard form."""
    if OPEN in answer and answer not in decision.text:
        calls, written = (parse_tool_calls(text, "auto")[1] for text in (answer, decision.text))
        add_note(decision, ANSWER, calls != written and answer)


def allowed_tokens(constraint: Constraint | None, ids: Sequence[int]) -> list[Sequence[int]] | None:
    return [constraint.after(ids[:length]) for length in range(len(ids))] if constraint else None


class Agent:
    def __init__(
        self,
        settings: RolloutSettings,
        renderer: Renderer | None = None,
        sampler: Sampler | None = None,
        context_limit: int | None = None,
    ) -> None:
        """A scripted player needs no sampler, and no renderer unless its replies are to be trained on."""
        self.settings, self.renderer, self._sampler = settings, renderer, sampler
        self.context_limit = settings.context or context_limit or 2**31
        self.prompt_limit = min(settings.max_prompt_tokens or 2**31, self.context_limit - 1)

    def prompt(self, memory: Memory, observation: Observation) -> tuple[Tokens, Memory]:
        """The context of the next reply."""
        try:
            self._choices(observation)
            return self._prompt(memory, observation)
        except Failure as failure:
            raise failure if memory.last else failure.as_unscored() from None
        except Exception as error:
            said = str(error) if isinstance(error, InputError) else error_text(error)
            raise Failure("error", f"The observation cannot be shown. {said}", not memory.last) from None

    def _prompt(self, memory: Memory, observation: Observation) -> tuple[Tokens, Memory]:
        if self.renderer is None:
            return Tokens(), memory
        chat, last, choosing = observation.chat, memory.last, observation.choices is not None
        if last is not None and self.settings.history == "full" and not observation.is_whole:
            kept, bridge = self.renderer.bridge(
                last.tokens,
                chat,
                observation.prefill,
                memory.tools,
                system=memory.system,
                called=[call.name for call in parse_tool_calls(memory.answer, "auto")[1]],
                choosing=choosing,
            )
            return last.context.extend(kept).extend(bridge), memory
        system = [message for message in chat if message["role"] == "system"]
        # Without the history, a tool's result would answer no call.
        chat = [{**m, "role": "user"} if m["role"] == "tool" and last is not None else m for m in chat]
        shown = chat if system else [*memory.system, *chat]
        memory = replace(memory, system=system or memory.system, tools=observation.tools or memory.tools)
        if not (ids := self.renderer.opening(shown, observation.prefill, memory.tools, choosing=choosing)):
            raise Failure("error", "The prompt is empty")
        return Tokens(ids), memory

    def reply_room(self, observation: Observation) -> int:
        """The tokens that the longest reply takes."""
        choices = self._choices(observation)
        return choices.longest if choices else self.settings.max_tokens

    def has_room(self, context: Tokens, observation: Observation) -> bool:
        """A free reply can be cut short, but a choice must fit."""
        needed = 1 if observation.choices is None else self.reply_room(observation)
        return self.renderer is None or len(context) <= min(self.prompt_limit, self.context_limit - needed)

    async def reply(
        self,
        decision: Decision,
        observation: Observation,
        seed: int,
        tools: Tools = None,
        scripted: str | None = None,
    ) -> Reply:
        """Fills in the decision's tokens, drawn unless `scripted`. Its prompt lists the `tools`."""
        choices = self._choices(observation)
        if scripted is not None:
            constraint: Constraint | None = choices
            text = self._scripted(decision, scripted, observation, choices, tools)
        else:
            constraint = choices or self._grammar(decision, observation, observation.tools or tools)
            text = await self.sample(decision, constraint, seed)
        decision.text = observation.prefill + self.gap(decision, observation, text) + text
        decision.allowed = allowed_tokens(constraint, decision.tokens)
        return as_reply(decision, observation, self.renderer, tools)

    def gap(self, decision: Decision, observation: Observation, text: str) -> str:
        """The space that a choice's tokens may have after the prefill."""
        if not (self.renderer and observation.choices and observation.prefill) or text.startswith(" "):
            return ""
        return " " * self.renderer.decode(decision.tokens).startswith(" ")

    def written_ids(self, text: str, observation: Observation, tools: Tools) -> tuple[int, ...]:
        """Of a reply that was not sampled, without its prefill."""
        assert self.renderer is not None
        choices = self._choices(observation)
        return choices.ids[text] if choices else self.renderer.reply_ids(text, observation.tools or tools)

    async def sample(
        self,
        decision: Decision,
        constraint: Constraint | None,
        seed: int,
        max_tokens: int | None = None,
        watch: Callable[[Sequence[int]], bool] | None = None,
        session: str | None = None,
    ) -> str:
        """Fills in the decision's tokens, and returns their text."""
        assert self._sampler is not None
        assert self.renderer is not None
        room = min(self.settings.max_tokens, max_tokens or 2**31, self.context_limit - len(decision.context))
        stop_ids = frozenset() if self.settings.ignore_eos else self.renderer.stop_ids
        choices = constraint if isinstance(constraint, Choices) else None
        room = choices.longest if choices else room
        request = Request(
            decision.context,
            seed,
            room,
            self.settings.decoding,
            stop_ids,
            constraint,
            watch,
            session or decision.problem,
            end_of_routes(decision.extends),
        )
        sample = await self._sampler.sample(request)
        decision.tokens, decision.logprobs, decision.entropy = sample.tokens, sample.logprobs, sample.entropy
        decision.versions, decision.truncated = sample.versions, sample.truncated
        decision.routing = sample.routing
        return choices.texts[tuple(sample.tokens)] if choices else self.renderer.decode(sample.tokens)

    def _scripted(
        self, decision: Decision, text: str, observation: Observation, choices: Choices | None, tools: Tools
    ) -> str:
        """Its text, without the prefill."""
        player = decision.policy = self.settings.player or ""
        if self.renderer is None:
            return text.removeprefix(observation.prefill)
        own = text.removeprefix(observation.prefill)
        if not (choices or observation.prefill):
            own = self.renderer.format.written(
                own, self.renderer.opens_thinking(decision.context.tail), tools
            )
        if choices and own not in choices.ids:
            raise Failure("error", f"The player {player} said {own[:80]!r}, which is not a choice", True)
        decision.tokens = self.written_ids(own, observation, tools)
        if len(decision.context) + len(decision.tokens) > self.context_limit:
            raise Failure("context", f"A reply of the player {player} does not fit rollout.context", True)
        return own

    def _grammar(self, decision: Decision, observation: Observation, tools: Tools) -> Constraint | None:
        mode, names = self.settings.constrain_tools, observation.legal_tools
        legal = [tool for tool in tools or () if names is None or function_of(tool)["name"] in names]
        if mode == "off" or not legal or self.renderer is None:
            return None
        opened = self.renderer.opens_thinking(decision.context.tail)
        return self.renderer.grammars.one_call(legal, mode == "all", opened)

    def _choices(self, observation: Observation) -> Choices | None:
        if observation.choices is None or self.renderer is None:
            return None
        before = observation.prefill or str(observation.chat[-1].get("content", ""))
        return self.renderer.choices(tuple(observation.choices), before[-1:].isspace())
