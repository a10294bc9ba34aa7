"""`env space`: a folder that deploys an environment as a Hugging Face Space."""

import os
import re
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from espalier.base.errors import InputError
from espalier.base.files import writing
from espalier.base.secrets import dump_settings, is_secret_name
from espalier.commands.envs.explore import find_env
from espalier.config.layers import Overrides
from espalier.envs.registry import make_env

_ONLY_FOR_TRAINING = ("torch", "transformers", "peft", "safetensors", "llguidance", "matplotlib")
_APP = '''"""The Space's server. It does not start without the secret ESPALIER_TOKEN."""

from pathlib import Path

import espalier

CONFIG = str(Path(__file__).parents[1] / "env.yaml")


def __getattr__(name):
    if name == "app":
        return espalier.env_app(CONFIG)
    raise AttributeError(name)


def main():
    espalier.serve_env(CONFIG, host="0.0.0.0", port=8000)


if __name__ == "__main__":
    main()
'''
_DOCKERFILE = """FROM python:3.11-slim
RUN useradd --create-home --uid 1000 user
WORKDIR /app
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY --chown=user . .
USER user
EXPOSE 8000
CMD ["python", "-m", "server.app"]
"""


def write_space(
    name: str, overrides: Overrides = (), *, out: str | os.PathLike[str], part: str | None = None
) -> Path:
    """It holds Espalier's own source, the environment's settings, and a copy of each file that they name."""
    label, kind, settings = find_env(name, overrides, part)
    env, target = make_env(kind, settings), Path(out).expanduser()
    env.check(training=False)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not empty. Choose another --out.")
    title, copies = re.sub(r"\W", "_", kind.__name__).lower(), dict[Path, str]()
    values = _with_copies({"name": label, **dump_settings(settings, "env")}, copies, "env")
    variables = dict.fromkeys(re.findall(r"\$\{env:(\w+)\}", str(values)))
    description = (kind.__doc__ or title).strip().partition("\n")[0]
    card = {"title": title, "sdk": "docker", "app_port": 8000, "tags": ["openenv"]}
    files = {
        "env.yaml": yaml.safe_dump({"env": values}, sort_keys=False, allow_unicode=True),
        "openenv.yaml": yaml.safe_dump(_manifest(title, env.return_range()), sort_keys=False),
        "README.md": f"---\n{yaml.safe_dump(card)}---\n\n# {title}\n\n{description}\n\n"
        "An OpenEnv server. Set the secret `ESPALIER_TOKEN`, and send it as `Authorization: Bearer`.\n"
        + "".join(f"\nThe environment also needs the secret `{variable}`.\n" for variable in variables),
        "requirements.txt": "\n".join(_requirements()) + "\n",
        "Dockerfile": _DOCKERFILE,
        "server/__init__.py": "",
        "server/app.py": _APP,
    }
    with writing(target):
        shutil.copytree(
            Path(__file__).parents[2], target / "espalier", ignore=shutil.ignore_patterns("__pycache__")
        )
        for folder in ("server", *["files"] * bool(copies)):
            (target / folder).mkdir()
        for file, text in files.items():
            (target / file).write_text(text, encoding="utf-8")
        for source, copy in copies.items():
            shutil.copyfile(source, target / copy)
    return target


def _with_copies(value: Any, copies: dict[Path, str], name: str) -> Any:
    """The settings, with each path changed to that of its copy."""
    if isinstance(value, list):
        return [_with_copies(item, copies, name) for item in value]
    if isinstance(value, dict):
        return {key: _with_copies(item, copies, f"{name}.{key}") for key, item in value.items()}
    if not isinstance(value, str):
        return value
    file, colon, member = value.rpartition(":") if ".py:" in value else (value, "", "")
    if not (os.path.isabs(file) and os.path.isfile(file)):  # noqa: PTH113, PTH117 (they never raise)
        return value
    if is_secret_name(name):
        raise InputError(
            f"{name} names the file {file}, which the Space would publish. Have the environment take the "
            "secret itself as a setting, which the Space reads from a variable."
        )
    path = Path(file)
    prefix = f"{len(copies)}_" * (f"files/{path.name}" in copies.values())
    return f"{copies.setdefault(path, f'files/{prefix}{path.name}')}{colon}{member}"


def _manifest(name: str, returns: tuple[float, float]) -> dict[str, Any]:
    validation = {
        "reward": {"range": list(returns), "floor_margin": 0.1},
        "resources": {"cpu": 1.0, "memory_mb": 2048, "disk_mb": 2048, "episode_timeout_s": 600.0},
        "capabilities": {"verifier": {"kind": "reward_channel"}},
        "types": {"tags": ["espalier"]},
    }
    server = {"type": "space", "runtime": "fastapi", "app": "server.app:app", "port": 8000}
    return {"spec_version": 1, "name": name, "version": "0.1.0", **server, "validation": validation}


def _requirements() -> list[str]:
    needed = [
        line for line in metadata.requires("espalier-rl") or () if ";" not in line or "'openenv'" in line
    ]
    return [line.partition(";")[0].strip() for line in needed if not line.startswith(_ONLY_FOR_TRAINING)]
