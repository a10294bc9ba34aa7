"""Later wins: defaults, site.env, the run file, the environment, the command line."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from espalier.base.errors import InputError
from espalier.config.envfile.keys import COUNTERPARTS, KEYS, KNOWN, MARKS, PATHS, REQUIRED, SAME_AS, Command
from espalier.config.envfile.lines import read_lines
from espalier.config.envfile.unused import answer_for, nearest_key
from espalier.config.files import Entry, dotted
from espalier.config.layers import Overrides, as_arguments, last_layers

_OFF = ("", "null", "none")


@dataclass(frozen=True)
class RunFile:
    command: Command
    values: dict[str, Any]
    """Each key of the command as it will launch. None is off, or missing."""
    entries: dict[str, Entry]
    """Where those that are not defaults were set."""
    overrides: list[str]
    """The `section.key=value` settings among the arguments."""
    unused: dict[str, Entry]
    """The keys of Lego-RL that were given, and set nothing here."""

    @property
    def missing(self) -> list[str]:
        keys = KEYS[self.command].items()
        return [
            name for name, key in keys if key.default_for(self.command) is REQUIRED and self[name] is None
        ]

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)


def is_run_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".env")


def resolve(path: Path, overrides: Overrides, command: Command | None) -> RunFile:
    """Without a command, the file's keys decide."""
    arguments = as_arguments(overrides)
    own = [text for text in arguments if re.match(r"[A-Z][A-Z0-9_]*=", text)]
    given = {name: Entry(os.environ[name], f"${name}") for name in KNOWN & set(os.environ)}
    typed = {name: Entry(value, "the command line") for name, _, value in (one.partition("=") for one in own)}
    given |= (typed := _with_usual_names(typed, ()))
    entries, used, above = dict[str, Entry](), set[str](), {name: one.value for name, one in given.items()}
    for file in (*_site_file(path), path):
        below = {"REPO_ROOT": str(Path.cwd()), **os.environ, **{name: e.value for name, e in entries.items()}}
        lines = read_lines(file, below, above)
        in_file = _with_usual_names(lines.entries, lines.used)
        entries, used = entries | in_file, used | lines.used
    entries |= given
    unused = {name: one for name, one in entries.items() if name not in {*KNOWN, *SAME_AS, *used}}
    for name in (name for name in unused if answer_for(name) is None):
        near, place = nearest_key(name), entries[name].place
        advice = "Remove it. A setting that has no key goes on the command line, as section.key=value."
        raise InputError(f"{place}: Unknown key {name}. {f'Did you mean {near}?' if near else advice}")
    marked = [one for one, marks in MARKS.items() if marks & entries.keys()]
    command = command or (marked[0] if marked else "train")
    # The site's file and the environment serve many runs, so only what is this run's own must apply to it.
    for name in sorted({*in_file, *typed} & KNOWN - used):
        if not any(name in KEYS[one] for one in (command, *marked)):
            raise InputError(
                f"{entries[name].place}: {name} has no effect on {command}. {_instead(name, command)}"
            )
    rest = [text for text in arguments if text not in own]
    by_target = {key.target: name for name, key in KEYS[command].items()}
    for key, entry in (item for layer in last_layers(rest) for item in layer.items()):
        if dotted(key) in by_target:  # the rules must see what will really launch
            entries[by_target[dotted(key)]] = replace(entry, place=entry.place or "the command line")
    values = {name: _value(name, entries.get(name), command) for name in KEYS[command]}
    for name in (name for name in PATHS if values.get(name)):
        values[name] = _located(
            name, values[name], entries.get(name, Entry(None)).folder, values["MODEL_ROOT"]
        )
    return RunFile(command, values, {name: entries[name] for name in values if name in entries}, rest, unused)


def _with_usual_names(entries: Mapping[str, Entry], used: Collection[str]) -> dict[str, Entry]:
    """A name that another line refers to may be the user's own variable."""
    found = dict(entries)
    for other, entry in entries.items():
        name = None if other in used else SAME_AS.get(other)
        if name and found.setdefault(name, entry).value != entry.value:
            raise InputError(
                f"{entry.place}: {other} and {name} are one setting here, and differ. Remove one."
            )
    return found


def _site_file(run_file: Path) -> list[Path]:
    places = [run_file.with_name("site.env"), Path("~/.config/espalier/site.env").expanduser()]
    return [path for path in places if path.is_file() and path != run_file][:1]


def _instead(name: str, command: Command) -> str:
    others = [other for names in COUNTERPARTS if name in names for other in names if other in KEYS[command]]
    return f"Set {others[0]} instead." if others else "Remove it."


def _value(name: str, entry: Entry | None, command: Command) -> Any:
    key = KEYS[command][name]
    default = None if key.default_for(command) is REQUIRED else key.default_for(command)
    if entry is None:
        return default
    if (text := entry.value.strip()).lower() in _OFF or (name, text) == ("N_TASKS", "all"):
        if key.kind is str or name == "HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC":
            return None
        return False if key.kind is bool else default if key.off is None else key.off
    try:
        return TypeAdapter(key.kind).validate_python(text)
    except ValidationError as error:
        raise InputError(
            f"{entry.place}: {name}={text[:80]} is not valid: {error.errors()[0]['msg']}."
        ) from None


def _located(name: str, text: str, folder: Path | None, model_root: str | None) -> str:
    """A path starts at the file that set it. A list of them is joined by commas."""
    if name == "MODEL_PATH":
        path = (folder or Path()) / Path(model_root or "").expanduser() / Path(text).expanduser()
        is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not model_root and not path.parent.is_dir()
        return text if is_on_hub else str(path.absolute())
    parts = [part.strip(" '\"") for part in text.strip("[]").split(",")]
    paths = (
        part if part.startswith("pack:") else ((folder or Path()) / Path(part).expanduser()).absolute()
        for part in parts
    )
    return ",".join(map(str, paths))
