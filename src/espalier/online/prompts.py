"""The task as its user describes it, and the student's and teacher's prompts made from that."""

import re
import string
from collections.abc import Sequence
from typing import Any, Self

from pydantic import field_validator, model_validator

from espalier.base.errors import InputError
from espalier.base.locations import PluginName
from espalier.base.settings import Positive, Settings
from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings
from espalier.online.lessons import Feedback

Ids = tuple[int, ...]
Example = tuple[str, int]
"""A text, and the action that was right for it."""

_SLOT = "ESPALIER-TEXT"
MOST_CHARACTERS_IN_A_TOKEN = 64
MAX_ACTIONS = 1000


class TaskSettings(Settings):
    prompt: str = "Choose the right action."
    """This tells a language model what to decide, before the actions. The rule `cases` does not read it."""
    actions: dict[str, str]
    """It chooses among these actions, from 2 to 1,000. Give a list of names, or each with its meaning."""
    codes: tuple[str, ...] | None = None
    """A language model writes these codes for the actions, a single token each. The default is A, B, C."""
    prefill: str = ""
    """A language model's reply starts with these words, before the code.

    Words that ask the real question speed up learning.
    """
    hindsight: str = "You are told how one decision turned out. Choose for a similar case in the future."
    """The teacher, which sees how a decision turned out, is given this instruction after `task.prompt`."""
    max_tokens: Positive = 768
    """A prompt may have this many tokens. A longer one is refused, and never truncated."""
    good_above: float = 0.0
    """If feedback has only a reward, the action counts as right when the reward is above this."""
    rule: PluginName = "cases"
    """This rule decides and learns. It is a built-in rule, or your own as `file.py:Name`.

    If you name none, a state keeps its own, and a config that sets up a language model gets `online-sdft`.
    """

    @field_validator("actions", mode="before")
    @classmethod
    def _accept_names_alone(cls, actions: Any) -> Any:
        if isinstance(actions, list | dict) and any(isinstance(name, bool) for name in actions):
            raise ValueError("YAML reads yes, no, on and off as switches. Put quotes around them")
        return dict.fromkeys(map(str, actions), "") if isinstance(actions, list) else actions

    @model_validator(mode="after")
    def _check_actions(self) -> Self:
        if len(self.actions) < 2:
            raise ValueError("task.actions needs two or more, each as `name: what it means`")
        if len(self.actions) > MAX_ACTIONS:
            raise ValueError(f"task.actions has {len(self.actions):,}. Keep it to {MAX_ACTIONS:,} or fewer")
        if self.codes and len(self.codes) != len(self.actions):
            raise ValueError(f"task.codes needs one code for each of the {len(self.actions)} actions")
        return self

    @property
    def action_codes(self) -> tuple[str, ...]:
        if not self.codes and len(self.actions) > len(string.ascii_letters):
            raise InputError(
                f"A language model has letters for {len(string.ascii_letters)} actions, and task.actions has "
                f"{len(self.actions)}. Set task.rule=cases, or give one token for each in task.codes."
            )
        return self.codes or tuple(string.ascii_letters.swapcase()[: len(self.actions)])

    def view(self, text: str, action: int, feedback: Feedback) -> str:
        """For the teacher: no reward, and no other decision."""
        names = list(self.actions)
        lines = [text, f"Chosen: {names[action]}."]
        if feedback.outcome:
            after = "" if feedback.minutes is None else f" after {feedback.minutes:g} minutes"
            lines.append(f"Outcome{after}: {feedback.outcome}.")
        if feedback.selection is not None:
            lines.append(f"They selected {names[feedback.selection]}.")
        elif feedback.support is not None:
            lines.append(f"They wanted {' or '.join(names[one] for one in feedback.support)}.")
        return "\n".join(lines)


class Prompts:
    """A text is tokenised on its own, so it cannot pose as a turn of the chat, and a device can do alike."""

    def __init__(self, tokenizer: Any, task: TaskSettings, chat: ChatSettings) -> None:
        self._tokenizer, self.task = tokenizer, task
        self._renderer = Renderer(tokenizer, chat)
        self._gap = " " * bool(re.search(r"[\w:,.?!]$", task.prefill))
        self.code_ids = self._code_ids()

    def student(self, text: str, examples: Sequence[Example] = ()) -> Ids:
        frame = self.frame(answers=[action for _, action in examples])
        return self._filled(frame, [*(seen for seen, _ in examples), text])

    def fits(self, text: str, examples: Sequence[Example]) -> bool:
        try:
            return bool(self.student(text, examples))
        except InputError:
            return False

    def teacher(self, view: str) -> Ids:
        return self._filled(self.frame(for_teacher=True), [view])

    def frame(self, answers: Sequence[int] = (), *, for_teacher: bool = False) -> list[Ids]:
        """The ids before, between and after the texts."""
        task, codes = self.task, self.task.action_codes
        menu = [
            f"{code} = {name}: {meaning}" if meaning else f"{code} = {name}"
            for code, (name, meaning) in zip(codes, task.actions.items(), strict=True)
        ]
        system = [task.prompt.strip(), *menu, *[task.hindsight.strip()] * for_teacher, "Reply with one code."]
        asking = {"role": "user", "content": _SLOT}
        messages = [{"role": "system", "content": "\n".join(system)}, asking]
        for answer in answers:
            messages += [{"role": "assistant", "content": task.prefill + self._gap + codes[answer]}, asking]
        return self._renderer.around(messages, _SLOT, task.prefill)

    def _filled(self, frame: Sequence[Ids], texts: Sequence[str]) -> Ids:
        limit, ids = self.task.max_tokens, list(frame[0])
        for text, after in zip(texts, frame[1:], strict=True):
            if len(text) > limit * MOST_CHARACTERS_IN_A_TOKEN:
                raise InputError(self._too_long(f"{len(text):,} characters"))
            ids += self._tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            ids += after
        if len(ids) > limit:
            raise InputError(self._too_long(f"{len(ids):,} tokens"))
        return tuple(ids)

    def _too_long(self, size: str) -> str:
        return (
            f"The prompt has {size}, and task.max_tokens is {self.task.max_tokens}. "
            "Shorten the text, or raise that limit."
        )

    def _code_ids(self) -> Ids:
        found: dict[int, str] = {}
        for code in self.task.action_codes:
            ids = self._renderer.encode(self._gap + code)
            if len(ids) != 1 or ids[0] == self._tokenizer.unk_token_id:
                other = ", or remove task.prefill, which puts a space first" * bool(self._gap)
                raise InputError(
                    f"task.codes: {self._gap + code!r} is not a single token of "
                    f"{self._tokenizer.name_or_path}. Set other codes{other}."
                )
            if ids[0] in found:
                raise InputError(f"task.codes: {code!r} and {found[ids[0]]!r} are one token. Change one.")
            found[ids[0]] = code
        return tuple(found)
