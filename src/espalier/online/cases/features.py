"""What the `cases` rule sees of a text. It needs only numpy, as bundles hold a copy of this file."""

import hashlib
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
"""By name. They are never changed in place, so threads and copies of a learner may share them."""

WORD_BITS = 2048
MAX_NUMBERS = 16

_NAMED_NUMBER = re.compile(
    r"\b([^\W\d]\w*)[\"']?(?:[:=] ?| )[$€£]?(-?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?)"
)


def digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def unit(vectors: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def named_numbers(text: str) -> dict[str, float]:
    """Each by the word before it, as in `amount: 1,200.50`. An encoder can hardly tell which is larger."""
    found: dict[str, float] = {}
    for name, number in _NAMED_NUMBER.findall(text):
        if len(found) < MAX_NUMBERS:
            found.setdefault(name.lower(), float(number.replace(",", "")))
    return found


def embedding(ids: Sequence[int], window: int, encode: Callable[[Sequence[int]], Any]) -> NDArray[np.float32]:
    """A text that is longer than the encoder's `window` is read in equal parts, which are averaged."""
    parts = np.array_split(np.array(ids, np.int64), max(1, -(-len(ids) // window)))
    return unit(sum(unit(np.asarray(encode(part.tolist()), np.float32)) for part in parts))  # type: ignore[arg-type]


def case_of(text: str, ids: Sequence[int], vector: NDArray[np.float32]) -> Arrays:
    """A table of one row. `words` is the set of its tokens as bits, and a name of 0 marks an unused place."""
    bits = np.zeros(WORD_BITS, bool)
    bits[np.array(ids, np.int64) % WORD_BITS] = True
    found = named_numbers(text)
    names, numbers = np.zeros(MAX_NUMBERS, np.int64), np.zeros(MAX_NUMBERS)
    names[: len(found)] = [zlib.crc32(name.encode()) + 1 for name in found]
    numbers[: len(found)] = list(found.values())
    row = {"vectors": vector, "words": np.packbits(bits, bitorder="little").view("<i8")}
    row |= {"names": names, "numbers": numbers, "digests": np.array(digest(text), np.int64)}
    return {name: values[None] for name, values in row.items()}
