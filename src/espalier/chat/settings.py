"""The `chat` section of a config."""

import datetime
from typing import Any, Literal

from espalier.base.settings import Settings


class ChatSettings(Settings):
    template: bool = True
    """If true, prompts use the model's chat template. If false, each message is a plain line of text."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """These variables, such as `enable_thinking`, are passed to the chat template."""
    tool_format: Literal["hermes", "qwen3_coder"] | None = None
    """The system message teaches the model this format of tool calls, `hermes` or `qwen3_coder`.

    By default the model uses its own, or `hermes` if it has none.
    """
    date: datetime.date = datetime.date(2026, 1, 1)
    """A chat template that reads the clock is given this date, so that prompts do not change overnight."""
