"""Reads a YAML config, and remembers the line of each key."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from espalier.base.errors import InputError, first_line
from espalier.base.secrets import masked
from espalier.data.text import read_text

RECIPES = Path(__file__).parents[1] / "recipes"

MAX_BYTES = 10**6
MAX_VALUES = 100_000
MAX_DEPTH = 32

Key = tuple[Any, ...]


@dataclass(frozen=True)
class Entry:
    """One value of one layer."""

    value: Any
    place: str = ""
    """Where it was set, for messages. Empty on the command line."""
    folder: Path | None = None
    """What a path in it is relative to. None is the working folder."""
    is_typed: bool = True
    """False for text from the command line, whose type depends on its key."""

    @property
    def is_null(self) -> bool:
        return self.value is None or (not self.is_typed and self.value == "null")

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}" if self.place else message)


def recipes(folder: str = "") -> dict[str, Path]:
    return {path.stem: path for path in (RECIPES / folder).glob("*.yaml")}


def read_config_file(path: Path) -> dict[Key, Entry]:
    loader = yaml.SafeLoader("")
    entries: dict[Key, Entry] = {}

    def visit(node: yaml.Node, key: Key, line: int) -> None:
        if not (isinstance(node, yaml.MappingNode) and node.value):
            value = loader.construct_object(node, deep=True)
            entries[key] = Entry(value, f"{path}, line {line}", path.absolute().parent)
            return
        names = [name.value for name, _ in node.value]
        for index, (name, _) in enumerate(node.value):
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{path}, line {line}: put quotes around text that starts with a brace.")
            if name.value in names[:index] and name.value != "<<":
                place = f"{path}, line {name.start_mark.line + 1}"
                raise InputError(f"{place}: {dotted((*key, name.value))} is given twice. Merge the two.")
        loader.flatten_mapping(node)
        for name, child in node.value:
            part = loader.construct_object(name)
            visit(child, (*key, part) if key else tuple(str(part).split(".")), name.start_mark.line + 1)

    with _composed(path) as root:
        if not isinstance(root, yaml.MappingNode) or not root.value:
            raise InputError(f"{path} is not a config. It needs sections such as `model:` and `env:`.")
        visit(root, (), 1)
    return entries


def read_yaml(path: Path) -> Any:
    """Plain values, within the limits of a config."""
    if not path.is_file():
        raise InputError(f"There is no file {path.absolute()}. Check the path.")
    with _composed(path) as root:
        return root and yaml.SafeLoader("").construct_object(root, deep=True)


@contextmanager
def _composed(path: Path) -> Iterator[yaml.Node | None]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a config. Put data in a file of its own.")
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
        _check_size(root, path)
        yield root
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}, line {line}: not valid YAML ({error.problem}). Indent with spaces, and put quotes "
            "around text that has a colon or starts with a brace."
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} is not valid YAML: {first_line(error)}.") from None


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Settings by dotted key, to show or to compare. Secrets are masked, so a new key is no change."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", masked(str(key), value)


def migrated(key: Key) -> Key:
    """Today's name for a setting of a config that a run stored."""
    return {("model", "path"): ("model", "layout")}.get(key, key)


def relocated(value: Any, old: str | None, new: Path) -> Any:
    """A value of a run's frozen config, with new paths for the files that have moved along with the run."""
    if isinstance(value, list):
        return [relocated(item, old, new) for item in value]
    if isinstance(value, dict):
        return {relocated(key, old, new): relocated(item, old, new) for key, item in value.items()}
    if not (old and isinstance(value, str) and re.match(r"/\w[^\n]*/", value)):
        return value
    file, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    moved = os.path.normpath(new.resolve() / os.path.relpath(file, old))
    return f"{moved}{colon}{name}" if os.path.exists(moved) else value  # noqa: PTH110 (it never raises)


def _check_size(root: yaml.Node | None, path: Path) -> None:
    """Aliases can make a small file endless."""
    waiting = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(node, yaml.CollectionNode):
            children = (
                [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
            )
            waiting += [(child, depth + 1) for child in children]
    raise InputError(f"{path} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Make it simpler.")
