"""What both runners need: a bundle's files, checked, and a state that outlives a crash."""

import hashlib
import io
import json
import os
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
