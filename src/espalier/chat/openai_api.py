"""Chat completions, as OpenAI's clients send and read them."""

import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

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
    TopLogprobs,
    parsed_arguments,
)
from espalier.chat.messages import Message, call_message


class _Function(RequestPart):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: str | dict[str, Any] | None = None


class _Wrapped(RequestPart):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Part(RequestPart):
    type: Literal["text"]
    text: str


class _Message(RequestPart):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Part, AS_TEXT]] | None = None
    tool_calls: list[_Wrapped] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def plain(self) -> Message:
        """As chat templates take it: text for content, and a mapping for arguments."""
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message: Message = {"role": self.role.replace("developer", "system"), "content": text or ""}
        if self.tool_calls:
            message["tool_calls"] = [
                call_message(call.id, call.function.name, parsed_arguments(call.function.arguments))
                for call in self.tool_calls
            ]
        extra = {"tool_call_id": self.tool_call_id, "reasoning_content": self.reasoning_content}
        return message | {name: value for name, value in extra.items() if value}


class ChatRequest(SamplingOptions):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Wrapped] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Wrapped | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: Stops = Field(default_factory=list)
    stream_options: dict[str, Any] | None = None
    n: Annotated[int, Field(ge=1, le=64)] | None = None
    parallel_tool_calls: bool | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs = None
    response_format: OutputFormat | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop or []

    @field_validator("response_format", mode="before")
    @classmethod
    def _lift_the_schema(cls, format: Any) -> Any:
        inner = format.get("json_schema") if isinstance(format, dict) else None
        return {**format, "schema": inner.get("schema")} if isinstance(inner, dict) else format

    @property
    def question(self) -> Question:
        choice = self.tool_choice
        tools = [] if choice == "none" else [tool.model_dump(exclude_none=True) for tool in self.tools or ()]
        name = choice.function.name if isinstance(choice, _Wrapped) else None
        demanded = [tool for tool in tools if choice == "required" or tool["function"]["name"] == name]
        if (choice == "required" or name is not None) and not demanded:
            raise InputError("tool_choice asks for a tool that is not in tools. Add it.")
        messages = [message.plain() for message in self.messages]
        return Question(
            messages,
            tools,
            demanded,
            self.max_completion_tokens or self.max_tokens,
            self.stop,
            options=self,
            json_schema=None if demanded else (self.response_format or OutputFormat()).json_schema,
            one_call=self.parallel_tool_calls is False,
            logprobs=bool(self.logprobs),
        )

    def whole(self, answers: Sequence[Answer], model: str) -> dict[str, Any]:
        choices = [{"message": _message(answer), **self._ending(answer)} for answer in answers]
        return _head(answers[0], model) | {
            "object": "chat.completion",
            "choices": choices,
            "usage": _usage(answers),
        }

    async def events(self, answers: AsyncIterator[Answer], model: str) -> AsyncIterator[str]:
        head: dict[str, Any] = {}
        sent: dict[int, Answer] = {}

        def delta(answer: Answer, change: dict[str, Any], **ending: Any) -> str:
            choice = {"index": answer.choice, "delta": change, "finish_reason": None} | ending
            return _event({**head, "choices": [choice]})

        async for answer in answers:
            head = head or {**_head(answer, model), "object": "chat.completion.chunk"}
            if answer.choice not in sent:
                yield delta(answer, {"role": "assistant", "content": ""})
            for kind, text in answer.since(sent.get(answer.choice, Answer())).items():
                yield delta(answer, {"content" if kind == "text" else "reasoning_content": text})
            sent[answer.choice] = answer
        for answer in sent.values():
            for index, call in enumerate(_message(answer).get("tool_calls", ())):
                yield delta(answer, {"tool_calls": [{"index": index, **call}]})
            yield delta(answer, {}, **self._ending(answer))
        if (self.stream_options or {}).get("include_usage"):
            yield _event({**head, "choices": [], "usage": _usage([*sent.values()])})
        yield "data: [DONE]\n\n"

    def _ending(self, answer: Answer) -> dict[str, Any]:
        reason = "length" if answer.truncated else "tool_calls" if answer.calls else "stop"
        logprobs = {"content": [token.described() for token in answer.logprobs]} if self.logprobs else None
        return {"index": answer.choice, "finish_reason": reason, "logprobs": logprobs}

    @staticmethod
    def error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def error_event(self, message: str) -> str:
        return _event(self.error(500, message))


def model_list(name: str) -> dict[str, Any]:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "espalier"}]}


def _head(answer: Answer, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{answer.id}", "created": int(time.time()), "model": model}


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _message(answer: Answer) -> Message:
    message: Message = {"role": "assistant", "content": answer.text or (None if answer.calls else "")}
    if answer.thinking:
        message["reasoning_content"] = answer.thinking
    if answer.calls:
        message["tool_calls"] = [call_message(c.id, c.name, json.dumps(c.arguments)) for c in answer.calls]
    return message


def _usage(answers: Sequence[Answer]) -> dict[str, int]:
    usage = {
        "prompt_tokens": answers[0].prompt_tokens,
        "completion_tokens": sum(answer.reply_tokens for answer in answers),
    }
    return usage | {"total_tokens": sum(usage.values())}
