"""From messages to ids. Text is tokenised once, and a history only ever grows at its end."""

import contextlib
import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

from espalier.base.errors import InputError
from espalier.chat.choices import Choices
from espalier.chat.grammar import Grammars
from espalier.chat.messages import Message
from espalier.chat.reply_format import ReplyFormat
from espalier.chat.settings import ChatSettings
from espalier.chat.template import ASKED, MARK, TRIAL_CALL, ChatTemplate, Tools, exchange
from espalier.chat.tool_calls import ToolCall, function_of

Ids = tuple[int, ...]
_CUT_MARGIN = 256
"""More tokens than a cut can add, by splitting those near it."""
_TRIED_ROLES = {"system", "developer", "user", "assistant", "tool"}


class Renderer:
    def __init__(self, tokenizer: Any, settings: ChatSettings, stop_ids: Collection[int] = ()) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._render_cached = functools.lru_cache(maxsize=256)(self._render_json)
        self.encode = functools.lru_cache(maxsize=1024)(self._encode)
        self.choices = functools.lru_cache(maxsize=256)(self._choices)
        self.template = ChatTemplate.fitted(tokenizer, settings)
        self.format = ReplyFormat(self.template, stop_ids)
        self.stop_id, self.stop_ids = self.format.stop_id, self.format.stop_ids
        two_calls = self.template.reply(exchange([TRIAL_CALL] * 2, [])[0])
        self._writes_many_calls = two_calls.count(MARK) == 2

    def opening(
        self,
        messages: Sequence[Message],
        prefill: str = "",
        tools: Tools = None,
        *,
        choosing: bool = False,
        limit: int | None = None,
    ) -> Ids:
        """The ids of a first prompt. `choosing` says that the reply is one of some choices.

        Of a prompt that is far over `limit` tokens, only a start is given, which is over it too.
        """
        return self.encode(self._cut(self._started(self._render(messages, tools), prefill, choosing), limit))

    def around(self, messages: Sequence[Message], slot: str, prefill: str) -> list[Ids]:
        """The ids of a first prompt for a choice, in pieces that leave out each occurrence of `slot`."""
        return [*map(self.encode, self._started(self._render(messages, None), prefill, True).split(slot))]

    def bridge(
        self,
        reply: Sequence[int],
        messages: Sequence[Message],
        prefill: str = "",
        tools: Tools = None,
        *,
        system: Sequence[Message] = (),
        called: Sequence[str] = (),
        choosing: bool = False,
        limit: int | None = None,
    ) -> tuple[Sequence[int], Ids]:
        """The ids of a sampled reply that stay in the history, and those between it and the next reply.

        All stay but a stop token that is not the one which the template has there. The template sees a
        stand-in for the history, so it cannot rewrite the real one. `called` names the reply's calls.
        """
        count = next((n for n, message in enumerate(messages) if message["role"] != "tool"), len(messages))
        stand_in = [*system, ASKED, *self._reply_to(messages[:count], called), *messages[count:]]
        text = self._render(stand_in, tools)
        marks = text.count(MARK) - sum(str(message.get("content")).count(MARK) for message in messages)
        if marks < 1:
            raise InputError("The chat template leaves out earlier replies. Set rollout.history=state.")
        text, has_stopped = text.split(MARK, marks)[-1], bool(reply) and reply[-1] in self.stop_ids
        text = text.removeprefix(self.format.call_tail if count else self.format.tail * has_stopped)
        ids = self._continuation(self._cut(self._started(text, prefill, choosing), limit))
        if has_stopped:
            return (reply, ids[1:]) if ids[:1] == (reply[-1],) else (reply[:-1], ids)
        return reply, ids

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self.format)

    def check_tools(self) -> None:
        if self.template.tool_fault:
            raise InputError(self.template.tool_fault)

    def read_calls(self, answer: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """The text outside the calls that the model wrote in its own format, and the calls."""
        return self.template.calls.read(self._tokenizer, answer, tools) if tools else (answer, [])

    def reply_ids(self, text: str, tools: Tools = None) -> Ids:
        """The ids of a reply that was written, not sampled."""
        has_calls = self.read_calls(self.format.standard(text, False), tools)[1]
        return (*self._continuation(text), self.format.call_stop_id if has_calls else self.stop_id)

    def decode(self, ids: Sequence[int]) -> str:
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def opens_thinking(self, prompt_end: Sequence[int]) -> bool:
        return self._settings.template and self.format.opens_thinking(self.decode(prompt_end[-24:]))

    def _reply_to(self, results: Sequence[Message], called: Sequence[str]) -> list[Message]:
        """A stand-in for the reply, and its results, which templates label with the names of the calls."""
        if not results:
            return [{"role": "assistant", "content": MARK}]
        names = [*called, *["unknown"] * len(results)][: len(results)]  # a call may have been unreadable
        stand_ins = [ToolCall(name, TRIAL_CALL.arguments) for name in names]
        reply, *results = exchange(stand_ins, results)
        reply["tool_calls"] = reply["tool_calls"][0 if self._writes_many_calls else -1 :]
        return [reply, *results]

    def _started(self, prompt: str, prefill: str, choosing: bool) -> str:
        is_begun = self._settings.template and (prefill or choosing)
        return self.format.answering(prompt, prefill) if is_begun else prompt + prefill

    def _cut(self, text: str, limit: int | None) -> str:
        """Megabytes of text would take many seconds to tokenise, only to be refused."""
        enough = len(text) if limit is None else limit + _CUT_MARGIN
        size = 2 * enough
        while size < len(text) and len(self._encode(text[:size])) <= enough:
            size *= 2
        return text[:size]

    def _encode(self, text: str) -> Ids:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _continuation(self, text: str) -> Ids:
        """Some tokenizers put a space before the start of a text. After a special token most do not."""
        ids = self.encode(self._tokenizer.decode([self.stop_id]) + text)
        return ids[1:] if ids[0] == self.stop_id else self.encode(text)

    def _choices(self, texts: tuple[str, ...], after_space: bool) -> Choices:
        gap = "" if self._settings.template or after_space else " "
        return Choices({text: self._continuation(gap + text) for text in texts}, self.stop_id)

    def _render(self, messages: Sequence[Message], tools: Tools) -> str:
        return self._render_cached(json.dumps([messages, tools or None], default=str))

    def _render_json(self, arguments: str) -> str:
        messages, tools = json.loads(arguments)
        if tools or any(message["role"] == "tool" for message in messages):
            self.check_tools()
        if not self._writes_many_calls and any(len(one.get("tool_calls") or ()) > 1 for one in messages):
            raise InputError(
                "This model makes one tool call in a reply. Give each call a message of its own."
            )
        for role in {message["role"] for message in messages} - _TRIED_ROLES:
            if not self.template.shows(["user", "assistant", role]):
                raise InputError(f"The chat template leaves out messages with the role {role}. Use user.")
        return self.template.render([*map(_as_templates_take_it, messages)], tools)


def _as_templates_take_it(message: Message) -> Message:
    """OpenAI's API has null for no text, and a call's arguments as JSON text."""
    message["content"] = "" if message.get("content") is None else message["content"]
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    for call in map(function_of, message.get("tool_calls", ())):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            call["arguments"] = json.loads(call["arguments"])  # type: ignore[index]
    return message
