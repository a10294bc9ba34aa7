"""What a trial changed, as a unified diff for people to read."""

import base64
import difflib
import io
import tarfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

LARGEST_FILE = 2**18
_MOST_LINES = 10_000
"""Of a file. Comparing takes time that can grow with their square."""
_MOST_UNPACKED = 2**26
_MOST_SHOWN = 2**17
_UNREAD = "/"
"""Stands for the files of an archive that was too large to read to its end."""


def diff_of(work: Mapping[str, Any], originals: IO[bytes], existed: Collection[str] | None) -> str:
    """`work` is a trial's notes, and `originals` an archive of the small files among those that `existed`.

    A file whose earlier text is not known is shown whole.
    """
    changed = dict(_texts(io.BytesIO(base64.b64decode(work["work"]))))
    before = dict(_texts(originals, names := {*changed, *work["removed"]}, most=2**40))
    shown = "[It wrote too much to read, so files may be missing here.]\n" * (_UNREAD in names)
    for name in sorted(names - {_UNREAD}):
        old, new = before.get(name), changed.get(name)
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


def _texts(
    file: IO[bytes], names: Collection[str] | None = None, most: int = _MOST_UNPACKED
) -> Iterator[tuple[str, list[str] | None]]:
    """The lines of each file, or None. An agent can make a small archive unpack to gigabytes."""
    file.seek(0)
    with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r|*") as archive:
        for member in archive:
            if not member.isdir() and (names is None or member.name in names):
                yield member.name, _lines(archive, member)
            if member.offset_data + member.size > most:
                yield from [(_UNREAD, None)] * (names is None)
                return


def _lines(archive: tarfile.TarFile, member: tarfile.TarInfo) -> list[str] | None:
    if member.issym() or member.islnk():
        return [f"A link to {member.linkname}\n"]
    if member.size > LARGEST_FILE or (file := archive.extractfile(member)) is None:
        return None
    lines = io.BytesIO(content := file.read()).readlines()
    is_text = b"\0" not in content and len(lines) <= _MOST_LINES
    return [line.decode(errors="replace") for line in lines] if is_text else None
