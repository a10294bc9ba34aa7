"""The arguments that reward functions get for the replies to one prompt."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from espalier.envs.prompts.prompt import as_messages, build_prompt
from espalier.envs.prompts.settings import PromptsSettings
from espalier.envs.protocol import Problem, Progress, Reply

_log = logging.getLogger(__name__)

RESERVED_NAMES = frozenset(
    {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
    | {"final_answers", "thoughts"}
)
WITHHELD_COLUMNS = frozenset({"prompt", "completion"})
"""As in TRL. A function that names one of these most likely means `prompts` or `completions`."""


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that rewards use to follow a schedule."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class Group:
    place: str
    size: int
    as_messages: bool
    columns: frozenset[str]
    arguments: Mapping[str, Any]


def build_group(
    settings: PromptsSettings,
    problem: Problem,
    replies: Sequence[Reply],
    progress: Progress,
    spellings: Mapping[str, str],
) -> Group:
    """`spellings` holds all the file's headings, so a column that this row lacks is passed as None."""
    prompt = build_prompt(settings, problem.content)
    form = settings.reward_input
    use_messages = form == "messages" or (form == "auto" and not isinstance(prompt, str))
    shown = as_messages(prompt) if use_messages else as_messages(prompt)[-1]["content"]
    columns = frozenset({*problem.content, *spellings.values()} - WITHHELD_COLUMNS)
    keywords = {column: column for column in sorted(columns)} | {
        heading: column for heading, column in spellings.items() if column in columns
    }
    arguments = {
        **{keyword: [problem.content.get(column)] * len(replies) for keyword, column in keywords.items()},
        "prompts": [shown] * len(replies),
        "completions": [
            [{"role": "assistant", "content": r.text}] if use_messages else r.text for r in replies
        ],
        "completion_ids": [list(reply.token_ids) for reply in replies],
        "final_answers": [reply.answer for reply in replies],
        "thoughts": [reply.thinking for reply in replies],
        "trainer_state": TrainerState(progress.step, progress.steps),
        "log_metric": _log_metric,
        "log_extra": _log_extra,
    }
    return Group(problem.place or f"problem {problem.id}", len(replies), use_messages, columns, arguments)


def _log_metric(name: str, value: float) -> None:
    _log.debug("%s: %s", name, value)


def _log_extra(column: str, values: list[Any]) -> None:
    _log.debug("%s: %s", column, values)
