"""What every bundle holds, whatever its rule."""

import json
import re
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from espalier.online.bundle.graphs import OPSET
from espalier.rundir.fingerprints import commit_at_hand

SAMPLE_TEXT = "Probe 12:30, naïve café\n<|endoftext|>  ✓"


def origin(name: str, revision: str | None) -> dict[str, str | None]:
    if Path(name).is_dir():
        return {"name": Path(name).name, "revision": None}
    return {"name": name, "revision": commit_at_hand(name, revision)}


def write_runner(bundle: Path, *modules: ModuleType) -> None:
    """As one file that needs nothing of Espalier. Each module imports only from those before it."""
    sources = (Path(str(module.__file__)).read_text(encoding="utf-8") for module in modules)
    text = re.sub(r"^from espalier\..*\n", "", "\n\n".join(sources), flags=re.MULTILINE)
    (bundle / "runner.py").write_text(text, encoding="utf-8")


def write_manifest(bundle: Path, values: dict[str, Any]) -> dict[str, Any]:
    from espalier.online.bundle.files import sha256

    files = sorted(path for path in bundle.iterdir() if path.name != "manifest.json")
    packages = ("espalier-rl", "torch", "onnxruntime", "tokenizers")
    values = values | {
        "graphs": {path.stem: _contract(path) for path in files if path.suffix == ".onnx"},
        "versions": {"opset": OPSET} | {one: metadata.version(one) for one in packages},
        "files": {path.name: {"bytes": path.stat().st_size, "sha256": sha256(path)} for path in files},
    }
    (bundle / "manifest.json").write_text(text := json.dumps(values, indent=1) + "\n")
    return dict(json.loads(text))


def _contract(path: Path) -> dict[str, Any]:
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    return {
        side: {one.name: [d.dim_value or "tokens" for d in one.type.tensor_type.shape.dim] for one in values}
        for side, values in (("inputs", graph.input), ("outputs", graph.output))
    }
