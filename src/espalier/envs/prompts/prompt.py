"""What the model is shown for one row, and what a demonstration replies."""

import json
import re
from collections.abc import Mapping
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.chat.messages import Message
from espalier.data.table import shorten
from espalier.envs.prompts.settings import PromptsSettings
from espalier.envs.prompts.template import fill

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_SCHEMA_KEYS = ("type", "function", "name", "description", "parameters", "properties", "required")


def build_prompt(settings: PromptsSettings, values: Mapping[str, Any]) -> str | list[Message]:
    """A string in TRL's standard format, or messages in its conversational one."""
    prompt = _from_column(values) if settings.template is None else _from_template(settings.template, values)
    if not settings.system:
        return prompt
    messages = as_messages(prompt)
    if messages[0]["role"] == "system":
        raise InputError("the prompt has a system message, and env.system is set too. Remove one of them.")
    return [{"role": "system", "content": settings.system}, *messages]


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def build_tools(values: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    tools = values.get("tools")
    if isinstance(tools, str):
        tools = _parse_cell(tools, "tools") if tools.strip() else None
    if tools is None:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"tools is {shorten(tools)}. Give a list of JSON schemas, or rename the column.")
    return [_in_fixed_order(tool) for tool in tools] or None


def build_demonstration(settings: PromptsSettings, values: Mapping[str, Any]) -> str | None:
    """The whole reply, prefill included."""
    if settings.completion is None:
        return None
    text, inserted = fill(settings.completion, values, "env.completion")
    if not "".join(inserted or [text]).strip():
        raise InputError("the values for env.completion are blank. Fill them in or remove the row.")
    text = text.removeprefix(settings.prefill)
    if settings.choices and text not in settings.choices:
        raise InputError(
            f"env.completion gives {shorten(text)}, which is not in env.choices. Correct either one."
        )
    return settings.prefill + text


def _from_template(template: str, values: Mapping[str, Any]) -> str:
    text, inserted = fill(template, values, "env.template")
    if not inserted:
        raise InputError(
            "env.template uses no column, so every prompt would be the same. "
            f"Write a column's name in single braces. {suggest('', values)}"
        )
    if not "".join(inserted).strip():
        raise InputError("the values for env.template are blank. Fill them in or remove the row.")
    return text


def _from_column(values: Mapping[str, Any]) -> str | list[Message]:
    if "prompt" not in values:
        likely = [name for name in values if name in ("question", "problem", "text")]
        example = [*likely, *values, "question"][0]
        raise InputError(
            f"this row has no prompt column (it has: {', '.join(values) or 'none'}). Add one, or build the "
            f"prompt from other columns, as in env.template='{{{example}}}'."
        )
    prompt = values["prompt"]
    if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
        prompt = _parse_cell(prompt, "prompt")
    if not isinstance(prompt, str | list):
        raise InputError(f"the prompt is {shorten(prompt)}. Give a string or a list of chat messages.")
    messages = as_messages(prompt) if isinstance(prompt, str) else [*map(_check_message, prompt)]
    if not messages or not messages[-1]["content"].strip():
        raise InputError("the prompt is blank. Fill it in or remove the row.")
    if messages[-1]["role"] == "assistant":
        raise InputError(
            "the prompt ends with the assistant's message. Move it to a column for env.completion, "
            "or use env.prefill to start the reply."
        )
    return prompt if isinstance(prompt, str) else messages


def _check_message(message: Any) -> Message:
    if isinstance(message, dict) and "role" in message:
        if message["role"] not in _ROLES:
            raise InputError(
                f"the role {shorten(message['role'])} is not known. Use one of {', '.join(_ROLES)}."
            )
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            return dict(_in_fixed_order(message), content=content)
    raise InputError(
        f"{shorten(message)} in the prompt is not a chat message. "
        'Write {"role": "user", "content": "text"}.'
    )


def _parse_cell(text: str, column: str) -> Any:
    """CSV has no lists, so they come as JSON in a cell."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"{column} is {shorten(text)}, which is not valid JSON. Write it as JSON.") from None


def _in_fixed_order(value: Any) -> Any:
    """Templates print keys in their order, which Parquet does not keep for each row."""
    if isinstance(value, list):
        return [_in_fixed_order(item) for item in value]
    if isinstance(value, dict):
        keys = [key for key in _SCHEMA_KEYS if key in value] + sorted(value.keys() - _SCHEMA_KEYS)
        return {key: _in_fixed_order(value[key]) for key in keys}
    return value
