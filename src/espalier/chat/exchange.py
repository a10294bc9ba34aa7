"""A request for a reply, and the reply, apart from the API that carries them."""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.chat.messages import Message
from espalier.chat.tool_calls import Schema, ToolCall, function_of, types_of

_log = logging.getLogger(__name__)

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "An image"),
    **dict.fromkeys(("document", "file", "input_file"), "A file"),
    "input_audio": "A recording",
}

Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Field(max_length=16)]


def refused(reason: str) -> AfterValidator:
    """For a field that cannot be honoured, unless it is empty, false or zero."""

    def check(value: object) -> object:
        if value:
            raise ValueError(reason)
        return value

    return AfterValidator(check)


TopLogprobs = Annotated[int | None, refused("only the drawn token's log-prob is kept. Leave this out")]


def _without_media(part: Any) -> Any:
    kind = _MEDIA.get(str(part.get("type"))) if isinstance(part, dict) else None
    return part if kind is None else {"type": "text", "text": _left_out(kind)}


@functools.cache
def _left_out(kind: str) -> str:
    _log.warning("%s in a client's messages is not shown to the model, which gets a note in its place.", kind)
    return f"[{kind} was left out here, as this model reads only text.]"


AS_TEXT = BeforeValidator(_without_media)
"""For a part of a message. An image stays in a client's history, so a refusal would be for good."""


class RequestError(InputError):
    """A request that is turned down with a status or a code that clients act on."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class RequestPart(BaseModel):
    """A part of a request. Clients send many fields that change nothing here."""

    model_config = ConfigDict(allow_inf_nan=False)


class OutputFormat(RequestPart):
    type: Literal["text", "json_object", "json_schema"] = "text"
    described: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    @property
    def json_schema(self) -> Schema | None:
        if self.type == "json_schema" and self.described is None:
            raise InputError("The format json_schema has no schema. Add one, or ask for json_object.")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.described}[self.type]


class SamplingOptions(RequestPart):
    """The fields that every API names alike."""

    temperature: Annotated[float, Field(ge=0, le=10)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    seed: int | None = None
    stream: bool | None = None

    @property
    def decoding(self) -> dict[str, Any]:
        """The `rollout` settings that it sets."""
        found: dict[str, Any] = {}
        if self.temperature is not None:
            found["temperature"] = self.temperature * (self.temperature > 1e-4)
        if self.top_p is not None:
            found["top_p"] = max(self.top_p, 1e-9)
        if self.top_k is not None:
            found["top_k"] = self.top_k if self.top_k > 0 else None
        return found


@dataclass(frozen=True)
class Question:
    messages: Sequence[Message]
    tools: Sequence[Schema] = ()
    demanded: Sequence[Schema] = ()
    """The tools of which one must be called."""
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    prefill: str = ""
    options: SamplingOptions = field(default_factory=SamplingOptions)
    json_schema: Schema | None = None
    """What a reply that calls no tool must fit."""
    one_call: bool = False
    """Whether the client takes only the first call of a reply."""
    logprobs: bool = False

    def __post_init__(self) -> None:
        """Clients' schemas are often lax, so only one by which no call could be read is refused."""
        for function in map(function_of, self.tools):
            schema = function.get("parameters") or {}
            try:
                properties = schema.get("properties")
                for parameter in () if properties is None else properties.values():
                    types_of(parameter, schema)
            except (AttributeError, TypeError):
                raise InputError(f"The tool {function['name']} has a malformed schema. Correct it.") from None


class DrawnToken(NamedTuple):
    text: bytes
    logprob: float

    def described(self) -> dict[str, Any]:
        """As both of OpenAI's APIs have it."""
        token = self.text.decode(errors="backslashreplace")
        return {"token": token, "logprob": self.logprob, "bytes": list(self.text), "top_logprobs": []}


@dataclass(frozen=True)
class Answer:
    """A reply, or as much of it as is certain while it is drawn."""

    text: str = ""
    thinking: str = ""
    calls: Sequence[ToolCall] = ()
    stop: str | None = None
    """The one of the question's stops that ended it."""
    prompt_tokens: int = 0
    reply_tokens: int = 0
    truncated: bool = False
    thinking_tokens: int = 0
    logprobs: Sequence[DrawnToken] = ()
    """Once it is whole, if the question asks for them."""
    id: str = ""
    choice: int = 0
    """Which of a request's replies it is."""

    def named(self, key: object) -> "Answer":
        """Its id and those of its calls follow from `key`, as an agent may put them into later prompts."""
        id = identity(key)
        calls = [replace(call, id=f"call_{identity([id, number])}") for number, call in enumerate(self.calls)]
        return replace(self, id=id, calls=calls)

    def since(self, earlier: "Answer") -> dict[str, str]:
        """The `thinking` and the `text` that it adds, in that order, where there is any."""
        added = {"thinking": self.thinking[len(earlier.thinking) :], "text": self.text[len(earlier.text) :]}
        return {kind: text for kind, text in added.items() if text}


def parsed_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    try:
        found = json.loads(arguments or "{}") if not isinstance(arguments, dict) else arguments
    except (RecursionError, ValueError):
        found = None
    if not isinstance(found, dict):
        raise InputError("The arguments of an earlier tool call are not a JSON object. Correct them.")
    return found


def named_event(kind: str, **body: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **body})}\n\n"
