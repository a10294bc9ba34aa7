"""Hashes that are the same in every process: identities of content and seeds of random draws."""

import hashlib
import json


class Identified:
    """Content whose identity leaves something out, such as where its files lie."""

    fingerprint: str


def _digest(value: object) -> bytes:
    return hashlib.sha256(_ENCODER.encode(value).encode()).digest()


def _plain(value: object) -> object:
    if isinstance(value, Identified):
        return value.fingerprint
    if isinstance(value, set | frozenset):
        return sorted(value, key=_digest)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__dict__"):
        return vars(value)
    return str(value)


_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_plain)


def identity(content: object) -> str:
    """Sixteen hex digits that name JSON-like content."""
    return _digest(content)[:8].hex()


def derive_seed(*key: object) -> int:
    """A 63-bit seed that depends on the key alone, so a draw never depends on batching or order."""
    return int.from_bytes(_digest(key)[:8]) >> 1
