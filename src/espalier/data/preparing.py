"""`data prepare`: from a manifest's sources to files of JSON Lines."""

import hashlib
import json
import logging
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError, first_line
from espalier.base.files import PathLike, replacing, writing
from espalier.data.hub import read_dataset
from espalier.data.manifest import (
    BUILTIN,
    FILE,
    Entry,
    data_folder,
    known_sets,
    overlaid,
    read_manifest,
    recorded_sets,
    select,
    sha256,
    write_manifest,
)
from espalier.data.problem_text import PROBLEM_COLUMNS, problem_text
from espalier.data.sources import read_rows
from espalier.data.table import Row, build_table

_log = logging.getLogger(__name__)


def prepare_data(
    names: Sequence[str] = (),
    *,
    folder: PathLike | None = None,
    manifest: PathLike | None = None,
    mirror: PathLike | None = None,
    repin: bool = False,
    dry_run: bool = False,
) -> list[dict[str, Any]]:
    """Prepare the named data sets, and return each one's entry with its `file`.

    Without names, it takes those of the `manifest`, of the folder's own, or else the built-in ones.
    `mirror` is a folder of local copies, each in `owner/name`. Only `repin` changes a revision or a hash.
    """
    target = data_folder(folder)
    entries, named = known_sets(target, manifest, repin=repin)
    chosen = select(entries, [*(names or named or recorded_sets(target))])
    if dry_run and not names and (others := [name for name, entry in entries.items() if entry not in chosen]):
        _log.info("These can be prepared too, by their names: %s.", ", ".join(others))
    sources = _Sources(entries, target, None if mirror is None else Path(mirror).expanduser())
    for entry in () if dry_run else chosen:
        path = target / entry.path
        if repin or not (entry.sha256 and path.is_file() and sha256(path) == entry.sha256):
            entries[entry.name] = _prepare(entry, sources, path, repin)
        _record(target, entries[entry.name], named)
    return [{**entries[e.name].model_dump(mode="json"), "file": str(target / e.path)} for e in chosen]


class _Sources:
    def __init__(self, entries: Mapping[str, Entry], home: Path, mirror: Path | None) -> None:
        self._entries, self._home, self._mirror = entries, home, mirror

    def rows(self, entry: Entry) -> list[Row]:
        others = select(dict(self._entries), entry.subtract) if entry.subtract else []
        left_out = {key for other in others for row in self._read(other) for key in _keys(row)}
        return [row for row in self._read(entry) if left_out.isdisjoint(_keys(row))]

    def commit(self, entry: Entry) -> str | None:
        """The one that its rows would be read from, if that can be known."""
        if entry.is_local:
            return None
        if self._mirror is not None:
            return _commit_of_copy(self._mirror / entry.source)
        from huggingface_hub import HfApi

        try:
            return HfApi().dataset_info(entry.source, revision=entry.revision).sha
        except Exception as error:
            reason = first_line(error)
            raise InputError(
                f"{entry.name}: {entry.source} was not found: {reason}. Check the network, or use --mirror."
            ) from error

    def _read(self, entry: Entry) -> list[Row]:
        if entry.is_local:
            return read_rows(str(self._home / entry.source))
        source, revision = entry.source, entry.revision
        if self._mirror is not None:
            source, revision = str(self._mirror / entry.source), None
            if not Path(source).is_dir():
                raise InputError(f"{entry.name}: there is no folder {source}. Copy the data set there.")
        rows = []
        for config in entry.configs or (None,):
            label = f"{entry.name} ({'/'.join(filter(None, (entry.source, config)))}, split {entry.split})"
            rows += build_table(label, read_dataset(label, source, config, entry.split, revision)).rows
        return rows


def _keys(row: Row) -> set[str]:
    """MBPP+ rewords many of MBPP's problems, but keeps their numbers."""
    number = str(row.values.get("task_id", "")).rpartition("/")[2]
    return {problem_text(row.values), number and f"task {number}"} - {""}


def _prepare(entry: Entry, sources: _Sources, path: Path, repin: bool) -> Entry:
    """A file that fails a check never takes the place of one that is there."""
    if repin:
        entry = entry.model_copy(update={"revision": sources.commit(entry) or entry.revision})
    rows = sources.rows(entry)
    if not rows or entry.rows not in (None, len(rows)):
        raise InputError(
            f"{entry.name}: {entry.source} gave {len(rows)} rows, and the manifest says {entry.rows}. "
            "Use the right source and split, or correct the manifest."
        )
    content = "".join(json.dumps(_normal(row, entry), ensure_ascii=False) + "\n" for row in rows).encode()
    found = hashlib.sha256(content).hexdigest()
    if entry.sha256 not in (None, found) and not repin:
        raise InputError(
            f"{entry.name}: the rows have the hash {found}, and {entry.sha256} is pinned. "
            "If the source was meant to change, add --repin."
        )
    with writing(path, "Choose another --folder."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(content)
    _log.info("Prepared %s.", entry.name)
    return entry.model_copy(update={"sha256": found, "rows": len(rows)}) if repin else entry


def _record(folder: Path, entry: Entry, named: Mapping[str, Entry]) -> None:
    """The folder's own manifest keeps the pins of what was prepared there, and the sets listed with it."""
    kept = recorded_sets(folder)
    others = named if entry.name in named else {} if entry.name in kept else read_manifest(BUILTIN)
    if (merged := overlaid(overlaid(others, kept), {entry.name: entry})) != kept:
        write_manifest(folder / FILE, merged)


def _normal(row: Row, entry: Entry) -> dict[str, Any]:
    values = row.values

    def column(*names: str) -> Any:
        found = next((values[name] for name in names if name in values), "")
        if not (str(found).strip() if found != [] else ""):
            raise InputError(
                f"{row.place}: the {names[0]} is blank or missing. Use another source for {entry.name}."
            )
        return found

    question = column(*PROBLEM_COLUMNS)
    if entry.kind == "math":
        return {"question": question, "answer": column("answer", "golden", "final_answer", "solution")}
    tests = column("tests", "test_list")
    setup = "\n".join(
        [*values.get("test_imports", []), values.get("test_setup_code", values.get("setup", ""))]
    )
    # EvalPlus keeps its longer check, as one program, beside MBPP's three asserts.
    longer = {"tests": [values["test"]], "example": tests[0]} if values.get("test") else {}
    return {"question": question, "setup": setup.strip(), "tests": tests, **longer}


def _commit_of_copy(folder: Path) -> str | None:
    """A snapshot in the hub's cache, what `hf download --local-dir` wrote, or a clone."""
    notes = folder.glob(".cache/huggingface/download/**/*.metadata")
    found = {note.read_text(errors="replace").partition("\n")[0] for note in notes} or {folder.resolve().name}
    if (folder / ".git").exists() and shutil.which("git"):
        git = subprocess.run(["git", "-C", folder, "rev-parse", "HEAD"], capture_output=True, text=True)
        found = {git.stdout.strip()}
    return found.pop() if len(found) == 1 and re.fullmatch(r"[0-9a-f]{40}", min(found)) else None
