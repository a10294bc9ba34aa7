"""Tool calls as text, in the two formats that environments read and that a prompt of ours can teach."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from espalier.base.errors import InputError, suggest

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FORMATS = ("hermes", "qwen3_coder")
Schema = Mapping[str, Any]

_KEYS_OF_A_CALL = {"name", "arguments", "parameters", "id", "type"}
_JSON = json.JSONDecoder(strict=False)  # models write raw newlines in strings
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
_END_OF_VALUE = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>))")
_END_OF_FUNCTION = re.compile(r"\s*</function>")
_END_OF_CALL = re.compile(rf"\s*(?:{CLOSE}|\Z|(?={OPEN}))")
_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


EXAMPLE_CALL = ToolCall("tool_name", {"argument": "value"})


def parse_tool_calls(
    text: str, format: str, tools: Sequence[Schema] | None = None
) -> tuple[str, list[ToolCall]]:
    """The text outside the calls, and the calls. `format` is `hermes`, `qwen3_coder`, or `auto` for either.

    A call that cannot be read, or lies within the thinking, stays in the text. In `qwen3_coder` a value is
    converted by its tool's schema, and one that does not fit stays a string, for the tool to refuse.
    """
    if format not in (*FORMATS, "auto"):
        raise InputError(f"There is no tool-call format {format}. {suggest(format, [*FORMATS, 'auto'])}")
    schemas = {
        function_of(tool).get("name"): function_of(tool).get("parameters") or {} for tool in tools or ()
    }
    found = list(_spans(text, format, schemas))
    edges = [0, *(edge for start, end, _ in found for edge in (start, end)), len(text)]
    between = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    never_closed = len(found) * text.lstrip().startswith("<think>")
    drafts = next((number for number, part in enumerate(between) if "</think>" in part), never_closed)
    if not (calls := [call for _, _, call in found[drafts:]]):
        return text, []
    return "".join([text[: found[drafts][0]], *between[drafts + 1 :]]).strip(), calls


def _spans(text: str, format: str, schemas: Mapping[Any, Schema]) -> Iterator[tuple[int, int, ToolCall]]:
    at = misses = 0
    while (start := text.find(OPEN, at)) >= 0 and misses < 100:  # each miss may have read to the end
        at = start + len(OPEN)
        read = _read_tags(text, at, schemas) if format != "hermes" else None
        read = read or (_read_json(text, at) if format != "qwen3_coder" else None)
        if read and (end := _END_OF_CALL.match(text, read[1])):
            yield start, (at := end.end()), read[0]
        else:
            misses += 1


def render_tool_call(call: ToolCall, format: str = "hermes") -> str:
    if format == "hermes":
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        return f"{OPEN}\n{body}\n{CLOSE}"
    values = {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in call.arguments.items()
    }
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"{OPEN}\n<function={call.name}>\n{parameters}</function>\n{CLOSE}"


def describe_tools(tools: Sequence[Schema], example_call: str) -> str:
    """For a chat template that does not list tools itself."""
    listed = "\n".join(
        json.dumps(function_of(tool), ensure_ascii=False, separators=(",", ":")) for tool in tools
    )
    return f"You have these tools:\n{listed}\n\nCall one like this:\n{example_call}"


def function_of(tool: Schema) -> Schema:
    """OpenAI's form wraps a tool's name and parameters, and others do not."""
    inner = tool.get("function")
    return inner if isinstance(inner, Mapping) else tool


def types_of(schema: Any, root: Schema, depth: int = 0) -> set[str]:
    """The JSON types that a parameter may have. Empty if its schema does not say."""
    if not isinstance(schema, Mapping) or depth > 8:
        return set()
    if isinstance(reference := schema.get("$ref"), str):
        return types_of(root.get("$defs", {}).get(reference.rpartition("/")[2]), root, depth + 1)
    named = schema.get("type", [])
    found = {named} if isinstance(named, str) else set(named)
    for value in schema.get("enum", ()):
        found.add(next((name for name, kinds in _TYPES.items() if type(value) in kinds), "string"))
    options = (option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ()))
    return found.union(*(types_of(option, root, depth + 1) for option in options))


def _read_json(text: str, at: int) -> tuple[ToolCall, int] | None:
    while text[at : at + 1].isspace():
        at += 1
    try:
        body, end = _JSON.raw_decode(text, at)
        arguments = body.get("arguments", body.get("parameters")) or {}
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    except (AttributeError, RecursionError, ValueError):
        return None
    is_call = isinstance(body.get("name"), str) and isinstance(arguments, dict)
    is_call = is_call and body.keys() <= _KEYS_OF_A_CALL  # any other would be lost
    return (ToolCall(body["name"], arguments), end) if is_call else None


def _read_tags(text: str, at: int, schemas: Mapping[Any, Schema]) -> tuple[ToolCall, int] | None:
    if not (function := _FUNCTION.match(text, at)):
        return None
    name, at, arguments = function[1].strip(), function.end(), {}
    schema = schemas.get(name, {})
    while parameter := _PARAMETER.match(text, at):
        if not (end := _END_OF_VALUE.search(text, parameter.end())):
            return None
        key = parameter[1].strip()
        value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
        if any(f"\n<parameter={other}>\n" in value for other in schema.get("properties", ())):
            return None  # a closing tag is missing
        arguments[key] = _converted(value, types_of(schema.get("properties", {}).get(key), schema))
        at = end.end()
    closed = _END_OF_FUNCTION.match(text, at)
    return closed and (ToolCall(name, arguments), closed.end())


def _converted(text: str, types: set[str]) -> Any:
    try:  # Qwen's own template prints True and None
        value = _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except (RecursionError, ValueError):
        return text
    if type(value) is float and value.is_integer() and "number" not in types and "string" not in types:
        value = int(value)
    return value if any(type(value) in _TYPES.get(name, ()) for name in types) else text
