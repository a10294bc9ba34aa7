"""The config of an online learner: `model`, `chat`, `task`, and a section named after each rule."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from espalier.base.errors import InputError, suggest
from espalier.base.files import checksum
from espalier.base.plugins import load_class
from espalier.base.secrets import dump_settings
from espalier.base.settings import Settings
from espalier.chat.settings import ChatSettings
from espalier.config.files import recipes
from espalier.config.layers import Overrides, Source, override_layer, source_layers
from espalier.config.sections import Sections
from espalier.model.settings import ModelSettings
from espalier.online.prompts import TaskSettings
from espalier.online.rule import OnlineRule
from espalier.online.rules import BUILTIN_RULES, OnlineSdft

if TYPE_CHECKING:
    from espalier.online.policy import ChoicePolicy

_DEFAULTS = {"model": {"precision": "fp32", "lora": {"rank": 4, "alpha": 8, "last_layers": 4}}}
_SECTIONS: dict[str, type[Settings]] = {"model": ModelSettings, "chat": ChatSettings, "task": TaskSettings}


@dataclass(frozen=True)
class OnlineConfig:
    model: ModelSettings
    chat: ChatSettings
    task: TaskSettings
    rules: dict[str, OnlineRule]
    """The built-in ones and those that were named, each by its reference."""

    @property
    def rule(self) -> OnlineRule:
        return self.rules[self.task.rule]

    def load_policy(self, twin: "ChoicePolicy | None" = None) -> "ChoicePolicy":
        """With a `twin`, only the adapter takes more memory."""
        from espalier.model.load import load_policy, share_frozen_weights
        from espalier.online.policy import ChoicePolicy

        model = load_policy(self.model, trainable=True)
        if twin is not None:
            share_frozen_weights(model, twin.model)
        return ChoicePolicy(model, self.task, self.chat)

    def to_dict(self, rule: OnlineRule) -> dict[str, Any]:
        values = {name: dump_settings(getattr(self, name), name) for name in _SECTIONS}
        return values | {rule.name: dump_settings(rule, rule.name)}


def load_online_config(
    source: Source, overrides: Overrides, rules: Sequence[str] = (), *, stored_rule: str | None = None
) -> OnlineConfig:
    """`source` is a preset's name, a file or the sections themselves. `stored_rule` is that of the state."""
    if isinstance(source, str) and not Path(source).exists() and not Path(source).suffix:
        if source not in (known := recipes("online")):
            raise InputError(f"{source} is neither a file nor a preset. {suggest(source, known)}")
        source = known[source]
    sections = Sections([*source_layers(_DEFAULTS), *source_layers(source), override_layer(overrides)])
    sections.check_shape(_SECTIONS)
    task = sections.settings("task", TaskSettings)
    kinds = {one: _rule_class(one) for one in (*BUILTIN_RULES, task.rule, *rules)}
    known_sections = _SECTIONS | {kind.name: kind for kind in kinds.values()}
    sections.check_names(known_sections)
    model = sections.settings("model", ModelSettings)
    if model.lora is None:
        raise InputError("An online learner trains an adapter, so model.lora cannot be off. Remove that key.")
    named = {reference: sections.settings(kind.name, kind) for reference, kind in kinds.items()}
    for rule in named.values():
        if isinstance(rule, OnlineSdft):
            rule.probe_action(list(task.actions))
    return OnlineConfig(model, sections.settings("chat", ChatSettings), task, named)


def source_checksum(rule: OnlineRule) -> str | None:
    """Of a user's own rule, whose results an edit makes stale."""
    return None if rule.name in BUILTIN_RULES else checksum(Path(inspect.getfile(type(rule))))


def _rule_class(reference: str) -> type[OnlineRule]:
    kind = load_class(reference, "rule", OnlineRule, BUILTIN_RULES)
    is_taken = kind.name in _SECTIONS or (kind.name in BUILTIN_RULES and reference != kind.name)
    if is_taken or not kind.name.replace("-", "_").isidentifier():
        raise InputError(f'{reference} needs a name of its own, as in `name = "my-rule"`.')
    return kind
