"""Manifests: where each public data set comes from, and what its prepared file must be."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import yaml
from pydantic import field_validator

from espalier.base.errors import InputError, suggest
from espalier.base.files import write_text
from espalier.base.settings import Positive, Settings, parse_settings
from espalier.data.text import read_text

PREPARED_PREFIX = "prepared:"
BUILTIN = Path(__file__).with_name("manifest.yaml")
FILE = "manifest.yaml"


class Entry(Settings):
    name: str
    path: str
    """Of the prepared file, within the data folder."""
    kind: Literal["math", "code"] = "math"
    use: Literal["train", "test"] = "test"
    source: str
    """A data set on the hub, or a file beside the manifest."""
    configs: tuple[str, ...] = ()
    split: str = "test"
    revision: str | None = None
    """The commit on the hub. None is unpinned."""
    subtract: tuple[str, ...] = ()
    """Other entries, whose problems are left out: those with the same text or `task_id`."""
    rows: Positive | None = None
    """None is unpinned."""
    sha256: str | None = None
    """Of the prepared file. None is unpinned."""

    @field_validator("path")
    @classmethod
    def _stay_inside(cls, path: str) -> str:
        if Path(path).is_absolute() or ".." in Path(path).parts or Path(path).suffix != ".jsonl":
            raise ValueError("name a .jsonl file within the data folder")
        return path

    @property
    def is_local(self) -> bool:
        return Path(self.source).suffix in (".jsonl", ".json", ".csv", ".tsv", ".parquet")

    @property
    def has_fixed_source(self) -> bool:
        return self.is_local or bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))


def data_folder(folder: str | os.PathLike[str] | None = None) -> Path:
    return Path(folder or os.environ.get("ESPALIER_DATA") or "~/.cache/espalier/data").expanduser()


def known_sets(
    folder: Path, manifest: str | os.PathLike[str] | None = None, *, repin: bool = False
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """All data sets, and those of the named manifest alone, which adds to the folder's and the built-in ones.

    A local source starts at the folder. With `repin`, the named manifest takes no pins from there.
    """
    named: dict[str, Entry] = {}
    if manifest is not None:
        named = read_manifest(file := Path(manifest).expanduser())
        if file.parent.resolve() != folder.resolve():
            named |= {
                name: entry.model_copy(update={"source": str((file.parent / entry.source).resolve())})
                for name, entry in named.items()
                if entry.is_local
            }
    recorded = recorded_sets(folder)
    named = named if repin else _with_pins(named, recorded)
    return overlaid(overlaid(read_manifest(BUILTIN), recorded), named), named


def recorded_sets(folder: Path) -> dict[str, Entry]:
    return read_manifest(folder / FILE) if (folder / FILE).is_file() else {}


def overlaid(below: Mapping[str, Entry], above: Mapping[str, Entry]) -> dict[str, Entry]:
    """An entry replaces the one that has its name, and the one that has its file."""
    taken = {Path(entry.path) for entry in above.values()}
    return {name: e for name, e in below.items() if name in above or Path(e.path) not in taken} | dict(above)


def _with_pins(entries: dict[str, Entry], recorded: Mapping[str, Entry]) -> dict[str, Entry]:
    """Where a manifest leaves a pin out, the one that `--repin` recorded in the folder for that set holds."""
    pinned = dict(entries)
    for name, entry in entries.items():
        own = recorded.get(name)
        if own and (Path(own.source).name, own.configs, own.split) == (
            Path(entry.source).name,
            entry.configs,
            entry.split,
        ):
            pins = {
                key: getattr(own, key)
                for key in ("revision", "rows", "sha256")
                if getattr(entry, key) is None
            }
            pinned[name] = entry.model_copy(update=pins)
    return pinned


def read_manifest(path: Path) -> dict[str, Entry]:
    try:
        items = yaml.load(read_text(path), _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise InputError(
            f"{path} is not a manifest. It must be a list of entries, each starting with `- name:`."
        )
    entries: dict[str, Entry] = {}
    for number, item in enumerate(items, 1):
        try:
            entry = parse_settings(Entry, item, str(item.get("name", f"entry {number}")))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if any(entry.name == other.name or entry.path == other.path for other in entries.values()):
            raise InputError(f"{path}: {entry.name} has the name or the path of an earlier entry. Change it.")
        entries[entry.name] = entry
    return entries


def write_manifest(path: Path, entries: dict[str, Entry]) -> None:
    items = [entry.model_dump(mode="json") for entry in entries.values()]
    write_text(path, yaml.safe_dump(items, sort_keys=False, default_flow_style=None, allow_unicode=True))


def select(entries: dict[str, Entry], names: tuple[str, ...] | list[str]) -> list[Entry]:
    """All of them if none is named."""
    for name in names:
        if name not in entries:
            raise InputError(f"There is no data set {name}. {suggest(name, entries)}")
    return [entries[name] for name in dict.fromkeys(names or entries)]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def prepared_files(source: str) -> list[Path]:
    """The files of `prepared:NAME[+NAME]`. One that differs from its pin is refused."""
    folder = data_folder()
    entries = select(known_sets(folder)[0], source.removeprefix(PREPARED_PREFIX).split("+"))
    for entry in entries:
        path, fix = folder / entry.path, f"Run `espalier data prepare {entry.name}`."
        if not path.is_file():
            raise InputError(f"The data set {entry.name} is not in {folder}. {fix}")
        if entry.sha256 and sha256(path) != entry.sha256:
            raise InputError(f"{entry.name}: the hash of {path} is not the one that is pinned. {fix}")
    return [folder / entry.path for entry in entries]


class _TextLoader(yaml.SafeLoader):
    """A hash may consist of digits alone, and must not be read as a number."""


_TextLoader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)
