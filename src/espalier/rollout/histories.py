"""Finds the sampled ids behind the text that a harness sends back, and tells its conversations apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from espalier.base.keys import identity
from espalier.chat.exchange import Question
from espalier.chat.messages import Message
from espalier.chat.renderer import Renderer
from espalier.chat.tool_calls import function_of
from espalier.trace.notes import note_results
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

_SHARED_CHARACTERS = 256


@dataclass(frozen=True)
class Prompt:
    context: Tokens
    follows: Decision | None
    """The reply whose ids it extends."""
    new: Sequence[Message]
    key: str
    system: str
    has_tools: bool

    def note_refused(self) -> None:
        """No turn will hold the results that it brings, so the reply that asked for them does."""
        if self.follows is not None:
            note_results(self.follows, self.new)


class Histories:
    def __init__(
        self, renderer: Renderer, openings: dict[tuple[int, ...], Tokens], is_exact: bool = False
    ) -> None:
        """`openings` may be shared with other trials, so that an equal first prompt is stored once.

        If it `is_exact`, a reply whose text or calls were edited is another one, whatever their ids.
        """
        self._renderer, self._openings, self._is_exact = renderer, openings, is_exact
        self._ends: dict[str, tuple[Decision, Tokens]] = {}

    def prompt(self, question: Question, limit: int | None = None) -> Prompt:
        """It goes on from the last reply that the question repeats with all before it.

        A prompt that is over `limit` tokens may be cut, to a length that is still over it.
        """
        messages, tools = question.messages, question.tools or None
        system = [*takewhile(lambda message: message["role"] == "system", messages)]
        keys = list(accumulate(messages, self._extended, initial=identity(tools)))
        count = next((n for n in reversed(range(len(messages))) if keys[n] in self._ends), 0)
        if count:
            follows, ids = self._ends[keys[count]]
            new, calls = messages[count:], messages[count - 1].get("tool_calls", ())
            names = {call.get("id"): function_of(call)["name"] for call in calls}
            called = [names.get(message.get("tool_call_id"), "unknown") for message in new]
            kept, bridge = self._renderer.bridge(
                follows.tokens, new, question.prefill, tools, system=system, called=called, limit=limit
            )
            history = ids if len(kept) == len(follows.tokens) else follows.context.extend(kept)
            context = history.extend(bridge)
        else:
            opening = self._renderer.opening(messages, question.prefill, tools, limit=limit)
            follows, context = None, self._openings.setdefault(opening, Tokens(opening))
        text = "\n\n".join(message["content"] for message in system)
        return Prompt(context, follows, messages[count:], keys[-1], text, tools is not None)

    def add(self, prompt: Prompt, decision: Decision, reply: Message) -> None:
        self._ends[self._extended(prompt.key, reply)] = decision, decision.context.extend(decision.tokens)

    def _extended(self, key: str, message: Message) -> str:
        """Harnesses reformat a call's arguments and even rename its tool, so a call is known by its id."""
        calls = message.get("tool_calls", ())
        ids = [call.get("id") or call for call in calls]
        text = message["content"].strip() if message["role"] == "assistant" else message["content"]
        said = [text, ids, *map(function_of, calls)] if self._is_exact else ids or text
        return identity([key, message["role"], said, message.get("tool_call_id")])


def side_calls(prompts: Sequence[Prompt]) -> list[bool]:
    """Whether each has another system prompt than the main conversation.

    That is the first to offer tools, or else the first to go on, or else the longest.
    """
    candidates = [p for p in prompts if p.has_tools] or [p for p in prompts if p.follows]
    main = candidates[0] if candidates else max(prompts, key=lambda prompt: len(prompt.context))
    return [not _is_alike(prompt.system, main.system) for prompt in prompts]


def _is_alike(first: str, second: str) -> bool:
    needed = min(_SHARED_CHARACTERS, len(first), len(second))
    return first == second or (needed > 0 and first[:needed] == second[:needed])
