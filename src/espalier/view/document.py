"""The page as one file. Only its own script may run, and that may reach only its own server."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = (
    "common",
    "curves",
    "chart",
    "overview",
    "settings",
    "episodes",
    "layout",
    "tree",
    "transcript",
    "outcome",
    "decision",
    "forks",
    "main",
)


def document(
    data: Mapping[str, Any] | None = None, page: str = "index", scripts: Sequence[str] = _SCRIPTS
) -> str:
    """With `data` it is a report, and asks no server."""
    script = "\n".join((_PAGE / f"{name}.js").read_text("utf-8") for name in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:"
    parts = {
        "policy": policy + "; connect-src 'self'" * (data is None),
        "style": "".join(
            file.read_text("utf-8") for file in (_PAGE / "style.css", *_PAGE.glob(f"{page}.css"))
        ),
        "data": as_json(data).replace("<", "\\u003c"),
        "script": script,
    }
    return "".join((_PAGE / f"{name}.html").read_text("utf-8") for name in ("head", page)).format(**parts)


def as_json(value: Any) -> str:
    """A browser reads no NaN."""
    try:
        return json.dumps(value, default=str, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return as_json(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
