"""Merges the layers into typed sections. An error says where its key was set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from espalier.base.errors import InputError, suggest
from espalier.base.locations import PLUGIN
from espalier.base.secrets import DEFAULT, resolved
from espalier.base.settings import SettingError, parse_settings
from espalier.config.files import Entry, Key, dotted
from espalier.config.layers import Layer
from espalier.config.parts import PARTS, PartEnv, check_name, part_class, section_of
from espalier.config.values import annotation_of, from_text, with_locations
from espalier.envs.mix import MixSettings, PartSettings
from espalier.envs.protocol import Env, EnvSettings
from espalier.envs.registry import BUILTIN_ENVS, env_class

S = TypeVar("S", bound=BaseModel)
T = TypeVar("T")

_ALTERNATIVES: dict[Key, Key] = {("eval", "data"): ("eval", "fraction"), ("run", "steps"): ("run", "epochs")}
_EITHER_OR = _ALTERNATIVES | {second: first for first, second in _ALTERNATIVES.items()}
_NAMED = ("model", "env", "credit", "filter", "loss", "teacher")


class Sections:
    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        needs_variables: bool = True,
        advice: Mapping[str, str] | None = None,
    ) -> None:
        """`advice` has what to say of an unknown key, by its last part."""
        self._needs_variables, self._advice = needs_variables, advice or {}
        self.missing: dict[str, str] = {}
        """For each key that names a variable which is not set, the message that says so."""
        self._entries: dict[Key, tuple[int, Entry]] = {}
        self._renamed_in: dict[str, int] = {}
        self.overridden = {dotted(key) for key in layers[-1]}
        for level, layer in enumerate(layers):
            for key, entry in layer.items():
                self._set(key, level, entry)

    def check_shape(self, kinds: Mapping[str, type[BaseModel]]) -> None:
        for key, (_, entry) in self._entries.items():
            if key[0] in kinds and len(key) == 1:
                example = f"{key[0]}.{next(iter(kinds[key[0]].model_fields))}"
                raise entry.error(f"{key[0]} is a section. Set its keys, such as {example}.")

    def check_names(self, kinds: Mapping[str, type[BaseModel]]) -> None:
        """`steps=3` is pointed to `run.steps`."""
        self.check_shape(kinds)
        keys = [f"{name}.{key}" for name, kind in kinds.items() for key in kind.model_fields]
        for key, (_, entry) in self._entries.items():
            if key[0] not in kinds and key[0] != "sweep":
                exact = [known for known in keys if known.endswith(f".{key[-1]}")]
                known = exact or [dotted((kind, *key[1:])) for kind in kinds]
                nearest, is_misspelt_section = suggest(dotted(key), known), exact and key[1:]
                advice = nearest if is_misspelt_section else self._advice.get(str(key[-1]), nearest)
                raise entry.error(f"Unknown key {dotted(key)}. {advice}")

    def settings(self, section: str, kind: type[S], **fixed: Any) -> S:
        values: dict[Any, Any] = {}
        for key, (level, entry) in self._entries.items():
            if _owner(key) != section or not (own := key[section.count(".") + 1 :]) or key == ("env", "name"):
                continue
            if own[0] not in kind.model_fields and level < self._renamed_in.get(section, 0):
                continue  # it belonged to the class that a later layer replaced
            if isinstance(entry.value, str) and DEFAULT in entry.value:
                continue
            holder = values
            for part in own[:-1]:
                holder = holder.setdefault(part, {})
            holder[key[-1]] = self._prepared(key, entry, annotation_of(kind, own))
        if self.missing and self._needs_variables:
            raise InputError(" ".join(self.missing.values()))
        try:
            return parse_settings(kind, values | fixed, section, self._advice)
        except SettingError as error:
            if error.key in self.missing:
                raise InputError(self.missing[error.key]) from None
            path = tuple(error.key.split("."))
            about = [entry for key, (_, entry) in self._entries.items() if _is_nested(key, path)]
            raise (about[-1] if about else Entry(None)).error(str(error)) from None

    def plugin(self, section: str, default: str, load: Callable[[str], type[S]]) -> S:
        name, kind = self._named(section, default, load)
        return self.settings(section, kind, name=name)

    def env(self) -> tuple[str, type[Env], EnvSettings]:
        name, kind = self.env_class()
        return name, kind, self.settings("env", kind.Settings)

    def env_class(self) -> tuple[str, type[Env]]:
        if ("env", "name") not in self._entries:
            raise InputError(
                f"env.name is not set. Choose {', '.join(BUILTIN_ENVS)}, or your own file.py:Name."
            )
        return self._named("env", "", env_class)

    def class_with_defaults(self) -> type[Env]:
        """Whose `defaults` the run takes. A mix takes those that all its parts have."""
        kinds = [kind for _, kind in self._part_classes().values()]
        if len({str(kind.defaults.get("loss")) for kind in kinds}) > 1:
            raise InputError(
                "The parts of a mix share one loss, and some of these bring their own, as conversations "
                "does. Put those in an earlier one of `stages`."
            )
        is_shared = kinds and all(kind.defaults == kinds[0].defaults for kind in kinds)
        return kinds[0] if is_shared else self.env_class()[1]

    def parts(self) -> dict[str, PartEnv]:
        classes = self._part_classes()
        try:
            return {
                part: PartEnv(name, kind, self.settings(section_of(part), kind.Settings))
                for part, (name, kind) in classes.items()
            }
        except InputError as error:
            more = f" Every part also takes: {', '.join(PartSettings.model_fields)}."
            raise InputError(f"{error}{more * ('Choose from' in str(error))}") from None

    def _part_classes(self) -> dict[str, tuple[str, type[Env]]]:
        """Of a mix. Any other environment has none."""
        if not issubclass((kind := self.env_class()[1]).Settings, MixSettings):
            return {}
        named = [str(key[2]) for key in self._entries if key[:2] == PARTS and key[3:] == ("name",)]
        for key, (_, entry) in self._entries.items():
            if named and key[:2] == PARTS and key[3:] and (part := str(key[2])) not in named:
                advice = f"{suggest(part, named)} For a new part, set {section_of(part)}.name."
                raise entry.error(f"The mix has no part {part}. {advice}")
        names = self.settings("env", kind.Settings).parts
        return {name: self._named(section_of(name), "", partial(part_class, name)) for name in names}

    def _prepared(self, key: Key, entry: Entry, annotation: Any) -> Any:
        def note_missing(variable: str) -> None:
            name = dotted(key)
            message = f"{name} needs the variable {variable}, which is not set. Set it, or give {name} again."
            self.missing[name] = str(entry.error(message))

        value = entry.value if entry.is_typed else from_text(entry.value, annotation)
        return with_locations(resolved(value, str(key[-1]), note_missing), annotation, entry.folder)

    def _named(self, section: str, default: str, load: Callable[[str], T]) -> tuple[str, T]:
        entry = self._entries.get((*section.split("."), "name"), (0, Entry(default)))[1]
        name = PLUGIN.locate(str(entry.value), entry.folder)
        with _at(entry):
            return name, load(name)

    def _set(self, key: Key, level: int, entry: Entry) -> None:
        if len(key) == 1:
            if entry.value in (None, {}):
                return
            if key[0] in _NAMED:
                key = (*key, "name")  # `loss=gspo` can mean nothing else
        if key[:2] == PARTS and key[2:]:
            with _at(entry):
                check_name(key[2])
            key = (*key, "name") if len(key) == 3 and not entry.is_null else key
        earlier = self._entries.get(key)
        if key[-1] == "name" and (earlier is None or earlier[1].value != entry.value):
            if len(key) == 2 and key[0] in _NAMED[1:]:
                self._renamed_in[key[0]] = level if earlier or key[0] != "env" else 0
            elif len(key) == 4 and key[:2] == PARTS and earlier:
                self._renamed_in[dotted(key[:3])] = level
        for other in [other for other in self._entries if _is_nested(other, key)]:
            del self._entries[other]
        alternative = _EITHER_OR.get(key)
        if (
            alternative in self._entries
            and self._entries[alternative][0] < level
            and entry.value not in (None, "null")
        ):
            del self._entries[alternative]
        if not (entry.is_null and len(key) == 3 and key[:2] == PARTS):  # that removes the part
            self._entries[key] = level, entry


def _owner(key: Key) -> str:
    """The section that a key belongs to. A part's environment has a section of its own."""
    is_of_part = key[:2] == PARTS and key[3:] and key[3] not in PartSettings.model_fields
    return dotted(key[:3]) if is_of_part else str(key[0])


def _is_nested(first: Key, second: Key) -> bool:
    """Whether one key is the other, or lies within it."""
    return first[: len(second)] == second[: len(first)]


@contextmanager
def _at(entry: Entry) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise entry.error(str(error)) from error.__cause__
