"""The items and tools of a request, and the plain messages and schemas that they stand for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from espalier.chat.exchange import AS_TEXT, RequestPart, parsed_arguments
from espalier.chat.messages import Message, call_message
from espalier.chat.tool_calls import Schema

INPUT = "input"
"""The one argument of a custom tool, which the model calls as it would a function."""


def _of_type(*known: str, advice: str) -> BeforeValidator:
    """The first type is the default."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if (kind := value.get("type") or known[0]) not in known:
            raise ValueError(f"the type {kind!s:.80} is not supported. {advice}")
        return {**value, "type": kind}

    return BeforeValidator(check)


class _Text(RequestPart):
    text: str


_Parts = Annotated[
    list[
        Annotated[
            _Text,
            _of_type(
                "input_text", "output_text", "text", "reasoning_text", "summary_text", advice="Send text"
            ),
            AS_TEXT,
        ]
    ],
    BeforeValidator(lambda content: [{"text": content}] if isinstance(content, str) else content or []),
]


class _Message(RequestPart):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _Reasoning(RequestPart):
    type: Literal["reasoning"]
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)


class _Call(RequestPart):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str = ""


class _Result(RequestPart):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts


Item = Annotated[
    _Message | _Reasoning | _Call | _Result,
    Field(discriminator="type"),
    _of_type(
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        advice="Send whole messages, reasoning, calls of your own tools and their outputs",
    ),
]


class Tool(RequestPart):
    type: str
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: dict[str, Any] | None = None
    tools: "list[OwnTool]" = Field(default_factory=list)
    """Those of a namespace."""
    namespace: str | None = None

    def members(self) -> "list[Tool]":
        if self.type != "namespace":
            return [self]
        return [tool.model_copy(update={"namespace": self.name}) for tool in self.tools]

    def plain(self) -> Schema:
        described, parameters = self.description, self.parameters
        if self.type == "custom":
            grammar = (self.format or {}).get("definition")
            text = {"type": "string"} | (
                {"description": f"Text in this grammar:\n{grammar}"} if grammar else {}
            )
            parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        function = {
            "name": full_name(self.namespace, self.name),
            "description": described,
            "parameters": parameters,
        }
        return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


OwnTool = Annotated[
    Tool,
    _of_type(
        "function",
        "custom",
        "namespace",
        advice='This server runs no tools itself, so leave it out. In Codex, set web_search = "disabled"',
    ),
]
Tool.model_rebuild()


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def as_messages(items: Sequence[Item]) -> list[Message]:
    """One reply is several items: its reasoning, its text and then its calls."""
    messages: list[Message] = []

    def reply(*without: str) -> Message:
        """The last message, if that is a reply which has none of these yet, or else a new one."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if isinstance(item, _Result):
            messages.append({"role": "tool", "content": _joined(item.output), "tool_call_id": item.call_id})
        elif isinstance(item, _Call):
            is_custom = item.type == "custom_tool_call"
            arguments = {INPUT: item.input} if is_custom else parsed_arguments(item.arguments)
            call = call_message(item.call_id, full_name(item.namespace, item.name), arguments)
            reply().setdefault("tool_calls", []).append(call)
        elif isinstance(item, _Reasoning):
            if thinking := _joined(item.content or item.summary):
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thinking
        elif item.role == "assistant":
            reply("content")["content"] = _joined(item.content)
        else:
            messages.append(
                {"role": item.role.replace("developer", "system"), "content": _joined(item.content)}
            )
    return messages


def _joined(parts: Sequence[_Text]) -> str:
    return "\n\n".join(part.text for part in parts)
