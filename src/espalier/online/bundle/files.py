"""What both runners need: a bundle's files, checked, and a state that outlives a crash."""

import hashlib
import io
import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


class BundleError(ValueError):
    """A bundle, a state or an argument cannot be used."""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Slots:
    """Two files, written in turn, each starting with the SHA-256 of the rest. A crash can spoil only one."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._paths, self._serial = (folder / "slot-0", folder / "slot-1"), 0

    def read(self) -> dict[str, Any] | None:
        files = [path.read_bytes() for path in self._paths if path.exists()]
        whole = [np.load(io.BytesIO(f[32:])) for f in files if hashlib.sha256(f[32:]).digest() == f[:32]]
        if len(files) == 2 and not whole:
            raise BundleError(
                f"Both slots in {self._paths[0].parent} are damaged. Move them away to start anew."
            )
        newest = max(whole, key=lambda arrays: int(arrays["serial"]), default=None)
        self._serial = 0 if newest is None else int(newest["serial"])
        return None if newest is None else {name: newest[name] for name in newest if name != "serial"}

    def write(self, arrays: dict[str, Any]) -> None:
        np.savez(content := io.BytesIO(), serial=self._serial + 1, **arrays)
        with self._paths[(self._serial + 1) % 2].open("wb") as file:
            Path(file.name).chmod(0o600)  # it holds people's texts
            file.write(hashlib.sha256(content.getvalue()).digest() + content.getvalue())
            file.flush()
            os.fsync(file.fileno())
        self._serial += 1


def checked_manifest(folder: Path, format: int) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        is_other, files = manifest["format"] != format, manifest["files"]
    except (OSError, KeyError, TypeError, ValueError):
        raise BundleError(
            f"{folder / 'manifest.json'} is missing or damaged. Copy the bundle again."
        ) from None
    if is_other:
        raise BundleError(f"{folder} is of another format. Use the runner.py that is in it.")
    for name, expected in files.items():
        if not (folder / name).is_file() or sha256(folder / name) != expected["sha256"]:
            raise BundleError(f"{folder / name} is missing or has the wrong hash. Copy the bundle again.")
    return manifest


def open_graph(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it warns of each constant that it cannot fold
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the graphs take turns
    return onnxruntime.InferenceSession(path, options)


def open_tokenizer(folder: Path) -> Any:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


class BaseRunner:
    """What a runner does whatever its rule: it opens the bundle, and keeps a state that belongs to it."""

    def __init__(self, bundle: str | os.PathLike[str], format: int) -> None:
        self._folder = Path(bundle)
        self.manifest = checked_manifest(self._folder, format)
        self.actions, self._rule = list(self.manifest["actions"]), self.manifest["rule"]
        self._tokenizer = open_tokenizer(self._folder)

    def _first_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _check_probe(self, ids: list[int]) -> None:
        if ids != self.manifest["probe"]["ids"]:
            raise BundleError("This version of tokenizers reads tokenizer.json differently. Use another.")

    def _open_state(self, state: str | os.PathLike[str]) -> None:
        self._slots, self._changing = Slots(Path(state)), threading.Lock()
        self._state = self._slots.read() or self._first_state()
        if str(self._state["identity"]) != self.manifest["identity"]:
            raise BundleError(f"{state} holds the state of another model or task. Name another folder.")

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _named(self, correct: str | Sequence[str] | None) -> set[str]:
        names = {correct} if isinstance(correct, str) else set(correct or ())
        if unknown := names - set(self.actions):
            raise BundleError(f"{min(unknown)!r} is no action. Choose from: {', '.join(self.actions)}.")
        return names

    def _keep(self, state: dict[str, Any]) -> None:
        self._slots.write(state)
        self._state = state

    def _forget(self) -> None:
        for _ in range(2):  # or the other slot would keep what was learned, and could come back
            self._keep(self._first_state())
