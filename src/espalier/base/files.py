"""Writing files so that a crash at any moment leaves the old content or the new."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which takes the place of `path` once it is whole."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing(place: PathLike, advice: str = "Choose another --out.") -> Iterator[None]:
    """For a place that the user chose, so that a failure to write there is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{place} cannot be written: {error.strerror or error}. {advice}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_record(path: Path, fields: set[str]) -> dict[str, Any] | None:
    """A JSON object that can be made again, so one that is damaged or lacks a field counts as missing."""
    try:
        record = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return None
    return record if record.keys() >= fields else None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    """The size and CRC-32: quick enough for weights, and it guards against damage, not forgery."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"
