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
from espalier.config.files import dotted, recipes
from espalier.config.layers import Layer, Overrides, Source, override_layer, source_layers
from espalier.config.sections import Sections
from espalier.model.settings import ModelSettings
from espalier.online.cases.rule import Cases
from espalier.online.prompts import TaskSettings
from espalier.online.rule import OnlineRule, probe_among
from espalier.online.rules import BUILTIN_RULES, OnlineSdft

if TYPE_CHECKING:
    from espalier.online.policy import ChoicePolicy
    from espalier.online.rule import AnyPolicy

_DEFAULTS = {"model": {"precision": "fp32", "lora": {"rank": 4, "alpha": 8, "last_layers": 4}}}
_SECTIONS: dict[str, type[Settings]] = {"model": ModelSettings, "chat": ChatSettings, "task": TaskSettings}
_OF_A_LANGUAGE_MODEL = ("model", "chat", OnlineSdft.name, "task.codes", "task.prefill", "task.hindsight")


@dataclass(frozen=True)
class OnlineConfig:
    model: ModelSettings
    chat: ChatSettings
    task: TaskSettings
    rules: dict[str, OnlineRule]
    """The built-in ones and those that were named, each by its reference."""
    implied_by: str | None = None
    """The key for whose sake the rule is `online-sdft`, if none was named or stored."""

    @property
    def rule(self) -> OnlineRule:
        return self.rules[self.task.rule]

    def load_policy(self, twin: Any = None) -> "AnyPolicy":
        """That of the rule. With a `twin` of the same kind, only what is learned takes more memory."""
        if isinstance(self.rule, Cases):
            return self.rule.load_policy(self.task, twin)
        return self.load_language_model(twin)

    def load_language_model(self, twin: "ChoicePolicy | None" = None) -> "ChoicePolicy":
        from espalier.model.load import load_policy, share_frozen_weights
        from espalier.online.policy import ChoicePolicy

        model = load_policy(self.model, trainable=True)
        if twin is not None:
            share_frozen_weights(model, twin.model)
        return ChoicePolicy(model, self.task, self.chat)

    def to_dict(self, rule: OnlineRule) -> dict[str, Any]:
        used = ["task"] if isinstance(rule, Cases) else _SECTIONS
        values = {name: dump_settings(getattr(self, name), name) for name in used}
        return values | {rule.name: dump_settings(rule, rule.name)}


def load_online_config(
    source: Source, overrides: Overrides, rules: Sequence[str] = (), *, stored_rule: str | None = None
) -> OnlineConfig:
    """`source` is a preset's name, a file or the sections themselves. `stored_rule` is that of the state."""
    if isinstance(source, str) and not Path(source).exists() and not Path(source).suffix:
        if source not in (known := recipes("online")):
            raise InputError(f"{source} is neither a file nor a preset. {suggest(source, known)}")
        source = known[source]
    layers = [*source_layers(source), override_layer(overrides)]
    sections = Sections([*source_layers(_DEFAULTS), *layers])
    sections.check_shape(_SECTIONS)
    task, implied_by = sections.settings("task", TaskSettings), None
    if "rule" not in task.model_fields_set:
        if stored_rule in BUILTIN_RULES and stored_rule != Cases.name:
            task = task.model_copy(update={"rule": stored_rule})
        elif implied_by := _key_of_a_language_model(layers):
            task = task.model_copy(update={"rule": OnlineSdft.name})
    kinds = {one: _rule_class(one) for one in (*BUILTIN_RULES, task.rule, *rules)}
    known_sections = _SECTIONS | {kind.name: kind for kind in kinds.values()}
    sections.check_names(known_sections)
    model = sections.settings("model", ModelSettings)
    if model.lora is None:
        raise InputError("An online learner trains an adapter, so model.lora cannot be off. Remove that key.")
    named = {reference: sections.settings(kind.name, kind) for reference, kind in kinds.items()}
    for rule in named.values():
        if isinstance(rule, OnlineSdft | Cases):
            probe_among(rule.name, rule.probe, list(task.actions))
    if not isinstance(named[task.rule], Cases):
        _ = task.action_codes  # too many actions are refused before a model is loaded
    return OnlineConfig(model, sections.settings("chat", ChatSettings), task, named, implied_by)


def source_checksum(rule: OnlineRule) -> str | None:
    """Of a user's own rule, whose results an edit makes stale."""
    return None if rule.name in BUILTIN_RULES else checksum(Path(inspect.getfile(type(rule))))


def _key_of_a_language_model(layers: Sequence[Layer]) -> str | None:
    """One that the default rule would ignore."""
    entries = {key: entry for layer in layers for key, entry in layer.items()}
    keys = (key for key, entry in entries.items() if entry.value not in (None, {}, "", "null"))
    return next((dotted(key) for key in keys if {key[0], dotted(key)} & {*_OF_A_LANGUAGE_MODEL}), None)


def _rule_class(reference: str) -> type[OnlineRule]:
    kind = load_class(reference, "rule", OnlineRule, BUILTIN_RULES)
    is_taken = kind.name in _SECTIONS or (kind.name in BUILTIN_RULES and reference != kind.name)
    if is_taken or not kind.name.replace("-", "_").isidentifier():
        raise InputError(f'{reference} needs a name of its own, as in `name = "my-rule"`.')
    return kind
