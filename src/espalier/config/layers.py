"""Later layers win: site file, recipe or file, environment variables, then `key=value`."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.config.files import RECIPES, Entry, Key, dotted, migrated, read_config_file, recipes, relocated
from espalier.config.objects import with_names
from espalier.data.memory import load_stored_rows

Layer = dict[Key, Entry]


@dataclass(frozen=True)
class Resolved:
    """A source that has been read already."""

    layer: Layer


Source = str | os.PathLike[str] | Mapping[str, Any] | Resolved
"""A recipe's name, a config file, a run directory, or the sections themselves."""
Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` strings, or a mapping such as `{"run.steps": 3}`."""

_PREFIX = "ESPALIER_"


def read_layers(source: Source, overrides: Overrides) -> list[Layer]:
    """The last layer is always the overrides."""
    return [*_site_layer(), *source_layers(source), *last_layers(overrides)]


def last_layers(overrides: Overrides) -> list[Layer]:
    return [_variables(), override_layer(overrides)]


def rate_is_for_all_weights(layers: Sequence[Layer]) -> bool:
    """Whether `optim.lr` is our default, or that of a recipe of ours which does not itself use LoRA."""
    entries = [(dotted(key), entry) for layer in layers for key, entry in layer.items()]
    rates = [entry for key, entry in entries if key == "optim.lr"]
    has_lora = any(key.startswith("model.lora") and entry.folder == RECIPES for key, entry in entries)
    return not rates or (rates[-1].folder == RECIPES and not has_lora)


def as_arguments(overrides: Overrides) -> list[str]:
    """As they would be typed on a command line."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    values = {dotted(key): entry.value for key, entry in flatten(overrides)}
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()
    ]


def _site_layer() -> list[Layer]:
    named = os.environ.get(f"{_PREFIX}SITE")
    if named and not Path(named).is_file():
        raise InputError(f"{_PREFIX}SITE={named}: there is no such file. Correct the variable or unset it.")
    path = Path(named or "~/.config/espalier/site.yaml").expanduser()
    return [read_config_file(path)] if path.is_file() else []


def source_layers(source: Source, folder: Path = Path(), depth: int = 0) -> list[Layer]:
    if isinstance(source, Resolved):
        return [source.layer]
    layer = dict(flatten(source)) if isinstance(source, Mapping) else read_config_file(_find(source, folder))
    if any(key[0] == "provenance" for key in layer):
        layer = {migrated(key): entry for key, entry in layer.items()}
    home = layer.get(("provenance", "directory"), Entry(None))
    if home.folder is not None:
        load_stored_rows(home.folder)
    layer = {
        key: replace(entry, value=relocated(entry.value, home.value, home.folder or Path()))
        for key, entry in layer.items()
        if key[0] != "provenance"
    }
    if (base := layer.pop(("extends",), None)) is None:
        return [layer]
    if depth > 8:
        raise InputError(f"{base.place}: `extends` goes round in a circle. Remove one of them.")
    return [*source_layers(str(base.value), base.folder or Path(), depth + 1), layer]


def _find(source: str | os.PathLike[str], folder: Path) -> Path:
    path = folder / Path(source).expanduser()
    if path.is_file() and path.name.endswith(".env"):
        raise InputError(
            f"{source} is a run file, which only train, check, eval and select take. Name a config."
        )
    if path.is_file():
        return path
    if (path / "config.yaml").is_file():
        return path / "config.yaml"
    known = recipes()
    if str(source) in known:
        return known[str(source)]
    if (path / "config.json").is_file() or (path / "adapter_config.json").is_file():
        raise InputError(
            f"{source} is a model. Name a recipe, a config or a run, and add model.name={source}."
        )
    if path.is_dir():
        raise InputError(f"{source} holds no config.yaml. Name a recipe, a config file or a run.")
    if path.suffix or len(Path(source).parts) > 1:
        raise InputError(f"There is no file or run {path.absolute()}. Check the path.")
    raise InputError(f"{source} is not a recipe, a file or a run. {suggest(str(source), known)}")


def _variables() -> Layer:
    """Such as ESPALIER_RUN__STEPS."""
    return {
        tuple(name.removeprefix(_PREFIX).lower().split("__")): Entry(value, name, is_typed=False)
        for name, value in sorted(os.environ.items())
        if name.startswith(_PREFIX) and "__" in name
    }


def override_layer(overrides: Overrides) -> Layer:
    if isinstance(overrides, Mapping):
        return dict(flatten(overrides))
    layer = {}
    for text in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = text.partition("=")
        if not equals or not key:
            raise InputError(
                f"{text!r} is not a setting. Write key=value with no spaces, as in run.steps=10."
            )
        layer[tuple(key.strip().split("."))] = Entry(value, is_typed=False)
    return layer


def flatten(values: Mapping[Any, Any], key: Key = ()) -> Iterator[tuple[Key, Entry]]:
    for name, value in (values if key else with_names(values)).items():
        inner = (*key, name) if key else tuple(str(name).split("."))
        if isinstance(value, Mapping) and value:
            yield from flatten(value, inner)
        else:
            yield inner, Entry(value)
