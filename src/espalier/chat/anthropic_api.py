"""Messages, as Anthropic's clients send and read them."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from espalier.base.errors import InputError
from espalier.base.settings import Positive
from espalier.chat.exchange import (
    AS_TEXT,
    Answer,
    OutputFormat,
    Question,
    RequestPart,
    SamplingOptions,
    Stops,
    named_event,
)
from espalier.chat.messages import Message, call_message

_ERRORS = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error", 500: "api_error"}
_AS_BLOCKS = BeforeValidator(
    lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content
)


class _Text(RequestPart):
    type: Literal["text"]
    text: str


class _ToolUse(RequestPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(RequestPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[_Text, AS_TEXT]] | None, _AS_BLOCKS] = None


class _Thinking(RequestPart):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_Block = Annotated[_Text | _ToolUse | _ToolResult | _Thinking, Field(discriminator="type"), AS_TEXT]


class _Turn(RequestPart):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], _AS_BLOCKS]

    def plain(self) -> Iterator[Message]:
        """The results of tools come ahead of the turn's own text."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        for result in results:
            yield {"role": "tool", "content": _joined(result.content), "tool_call_id": result.tool_use_id}
        message: Message = {"role": self.role, "content": _joined(self.content)}
        if calls := [block for block in self.content if isinstance(block, _ToolUse)]:
            message["tool_calls"] = [call_message(call.id, call.name, call.input) for call in calls]
        if thinking := "".join(block.thinking for block in self.content if isinstance(block, _Thinking)):
            message["reasoning_content"] = thinking
        if message["content"] or not results:
            yield message


class _Tool(RequestPart):
    name: str
    description: str = ""
    input_schema: dict[str, Any] | None = None
    """None for a tool that Anthropic's own servers would run, which is not offered."""


class _ToolChoice(RequestPart):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _OutputConfig(RequestPart):
    format: OutputFormat | None = None


class CountRequest(SamplingOptions):
    messages: Annotated[list[_Turn], Field(min_length=1)]
    system: Annotated[list[_Text] | None, _AS_BLOCKS] = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: Positive | None = None
    stop_sequences: Stops | None = None
    output_config: _OutputConfig | None = None

    @property
    def question(self) -> Question:
        messages = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        messages += [message for turn in self.messages for message in turn.plain()]
        has_begun = (
            len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        )
        prefill = messages.pop()["content"] if has_begun else ""
        choice = self.tool_choice or _ToolChoice()
        offered = {
            t.name: {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.input_schema},
            }
            for t in self.tools or ()
            if t.input_schema is not None and choice.type != "none"
        }
        demanded = [tool for name, tool in offered.items() if choice.type == "any" or name == choice.name]
        if choice.type in ("any", "tool") and not demanded:
            raise InputError("tool_choice asks for a tool that is not in tools. Add it.")
        format = (self.output_config or _OutputConfig()).format or OutputFormat()
        if prefill and format.json_schema is not None:
            raise InputError("A reply that is begun for the model cannot be held to a format. Leave out one.")
        return Question(
            messages,
            [*offered.values()],
            demanded,
            self.max_tokens,
            self.stop_sequences or (),
            prefill,
            self,
            json_schema=None if demanded else format.json_schema,
            one_call=choice.disable_parallel_tool_use,
        )

    @staticmethod
    def error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
        return {
            "type": "error",
            "error": {"type": _ERRORS.get(status, "invalid_request_error"), "message": message},
        }


class MessagesRequest(CountRequest):
    max_tokens: Positive
    thinking: dict[str, Any] | None = None
    """As at Anthropic, only a client that asks gets thinking blocks. Others read the first block as text."""

    def whole(self, answers: Sequence[Answer], model: str) -> dict[str, Any]:
        (answer,) = answers
        texts = self._shown(answer).since(Answer())
        blocks = [_block(kind, text) for kind, text in texts.items()] + _tool_uses(answer)
        reason = "tool_use" if answer.calls else "stop_sequence" if answer.stop else "end_turn"
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": blocks + [_block("text", "")] * (not answer.text and not answer.calls),
            "stop_reason": "max_tokens" if answer.truncated else reason,
            "stop_sequence": answer.stop,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.reply_tokens},
        }

    async def events(self, answers: AsyncIterator[Answer], model: str) -> AsyncIterator[str]:
        sent: Answer | None = None
        begun: list[str] = []

        def delta(block: dict[str, Any], **change: str) -> Iterator[str]:
            """Text joins the open block of its kind, and anything else starts the next."""
            if block["type"] == "tool_use" or begun[-1:] != [block["type"]]:
                if begun:
                    yield named_event("content_block_stop", index=len(begun) - 1)
                yield named_event("content_block_start", index=len(begun), content_block=block)
                begun.append(block["type"])
            yield named_event("content_block_delta", index=len(begun) - 1, delta=change)

        async for answer in answers:
            if sent is None:
                sent = Answer(prompt_tokens=answer.prompt_tokens, id=answer.id)
                yield named_event(
                    "message_start", message=self.whole([sent], model) | {"content": [], "stop_reason": None}
                )
            for kind, text in (answer := self._shown(answer)).since(sent).items():
                yield "".join(delta(_block(kind, ""), type=f"{kind}_delta", **{kind: text}))
            sent = answer
        assert sent is not None
        if not sent.text and not sent.calls:
            yield "".join(delta(_block("text", ""), type="text_delta", text=""))
        for use in _tool_uses(sent):
            yield "".join(
                delta(use | {"input": {}}, type="input_json_delta", partial_json=json.dumps(use["input"]))
            )
        yield named_event("content_block_stop", index=len(begun) - 1)
        message = self.whole([sent], model)
        end = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        yield named_event("message_delta", delta=end, usage=message["usage"])
        yield named_event("message_stop")

    def error_event(self, message: str) -> str:
        return named_event("error", **self.error(500, message))

    def _shown(self, answer: Answer) -> Answer:
        is_asked = (self.thinking or {}).get("type", "disabled") != "disabled"
        return answer if is_asked else replace(answer, thinking="")


def _block(kind: str, text: str) -> dict[str, Any]:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _tool_uses(answer: Answer) -> list[dict[str, Any]]:
    return [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in answer.calls]


def _joined(blocks: list[Any] | None) -> str:
    return "\n\n".join(block.text for block in blocks or () if isinstance(block, _Text))
