"""What a trial changed, as a unified diff for people to read."""

import base64
import difflib
import io
import tarfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

LARGEST_FILE = 2**18
_MOST_LINES = 10_000
"""Of a file. Comparing takes time that can grow with their square."""
_MOST_UNPACKED = 2**26
_MOST_SHOWN = 2**17
_UNREAD = "/"
"""Stands for the files of an archive that was too large to read to its end."""


def diff_of(work: Mapping[str, Any], originals: Mapping[str, str], existed: Collection[str] | None) -> str:
    """`work` is a trial's notes, and `originals` the earlier texts of some of the files that `existed`.

    A file whose earlier text is not known is shown whole.
    """
    changed = dict(_texts(base64.b64decode(work["work"])))
    names = {*changed, *work["removed"]}
    shown = "[It wrote too much to read, so files may be missing here.]\n" * (_UNREAD in names)
    for name in sorted(names - {_UNREAD}):
        old, new = _lines(originals[name]) if name in originals else None, changed.get(name)
        if len(shown) > _MOST_SHOWN:
            break
        if name not in changed:
            shown += _compared(old, [], f"a/{name}", "/dev/null") if old else f"Removed: {name}\n"
        elif new is None:
            shown += f"Written, and binary or too large to show: {name}\n"
        elif old is not None:
            shown += _compared(old, new, f"a/{name}", f"b/{name}")
        elif existed is not None and name not in existed:
            shown += _compared([], new, "/dev/null", f"b/{name}") or f"Added, and empty: {name}\n"
        else:
            shown += f"Written, and shown whole: {name}\n" + "".join(f" {_ended(line)}" for line in new)
    return shown if len(shown) <= _MOST_SHOWN else f"{shown[:_MOST_SHOWN]}\n[The rest is left out.]\n"


def _compared(old: list[str], new: list[str], old_name: str, new_name: str) -> str:
    return "".join(map(_ended, difflib.unified_diff(old, new, old_name, new_name)))


def _ended(line: str) -> str:
    return line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _texts(packed: bytes) -> Iterator[tuple[str, list[str] | None]]:
    """The lines of each file, or None. An agent can make a small archive unpack to gigabytes."""
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(packed), mode="r|*") as archive:
        for member in archive:
            if member.issym() or member.islnk():
                yield member.name, [f"A link to {member.linkname}\n"]
            elif member.size <= LARGEST_FILE and (file := archive.extractfile(member)):
                yield member.name, _lines(file.read().decode(errors="replace"))
            elif not member.isdir():
                yield member.name, None
            if member.offset_data + member.size > _MOST_UNPACKED:
                yield _UNREAD, None
                return


def _lines(text: str) -> list[str] | None:
    lines = io.StringIO(text, newline="\n").readlines()
    return lines if "\0" not in text and len(lines) <= _MOST_LINES else None
