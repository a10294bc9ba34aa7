"""A task folder in Harbor's format."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from espalier.base.errors import InputError
from espalier.base.files import checksum
from espalier.base.keys import identity
from espalier.data.text import read_text
from espalier.envs.coding.dockerfile import Dockerfile, read_dockerfile
from espalier.envs.protocol import NamedContent

_MAX_BYTES = 2**20
_CANARY = re.compile(r"\A(?:\s*(?:<!--.*canary.*-->|#.*canary.*)\n)+", re.IGNORECASE)
_Amount = Annotated[float, Field(gt=0)]


class _Table(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class Phase(_Table):
    timeout_sec: _Amount | None = None
    user: str | None = None
    env: dict[str, str] = {}


class Verifier(Phase):
    environment_mode: str | None = None
    environment: dict[str, Any] | None = None

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Environment(_Table):
    docker_image: str | None = None
    build_timeout_sec: _Amount = 600
    cpus: _Amount | None = None
    memory_mb: _Amount | None = None
    memory: Annotated[str, Field(pattern=r"(?i)^\d+(\.\d+)?\s*[MG]i?B?$")] | None = None
    storage_mb: _Amount | None = None
    gpus: int | None = None
    os: str = "linux"
    workdir: Annotated[str, Field(pattern="^/")] | None = None
    env: dict[str, str] = {}

    @property
    def megabytes(self) -> float | None:
        if self.memory_mb or self.memory is None:
            return self.memory_mb
        return float(self.memory.upper().rstrip("IMGB ")) * (1024 if "G" in self.memory.upper() else 1)


class TaskFile(_Table):
    agent: Phase = Phase()
    verifier: Verifier = Verifier()
    solution: Phase = Phase()
    environment: Environment = Environment()
    steps: list[Any] | None = None


@dataclass(frozen=True)
class Task(NamedContent):
    name: str
    folder: Path
    instruction: str
    file: TaskFile
    dockerfile: Dockerfile | None
    environment_id: str
    """Tasks with the same one share an image."""
    fingerprint: str
    row: Mapping[str, Any] = field(default_factory=dict)
    """Its row in an index."""

    @property
    def context(self) -> Path:
        return self.folder / "environment"

    @property
    def workdir(self) -> str | None:
        """None leaves it to the image."""
        return self.file.environment.workdir or (self.dockerfile.workdir if self.dockerfile else None)

    @property
    def needs_building(self) -> bool:
        return self.dockerfile is None or self.dockerfile.runs_commands

    @property
    def has_solution(self) -> bool:
        return (self.folder / "solution/solve.sh").is_file()


def read_task(folder: Path, row: Mapping[str, Any] | None = None) -> Task:
    """Raises `InputError` for a task that is broken, or that asks for what we cannot give."""
    try:
        return _read(folder, row or index_row(folder))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


def index_row(folder: Path) -> dict[str, Any]:
    path = str(folder.absolute())
    return {
        "prompt": [{"role": "user", "content": path}],
        "reward_model": {"style": "rule", "ground_truth": None},
        "extra_info": {
            "harbor_task_path": path,
            "instance_id": folder.absolute().name,
            "data_source": "harbor",
        },
    }


def with_defaults(variables: Mapping[str, str]) -> dict[str, str]:
    """Harbor fills `${NAME}` from the host. Here a task gets only its own default, never our secrets."""
    return {name: re.sub(r"^\$\{\w+(?::-(.*))?\}$", r"\1", value) for name, value in variables.items()}


def _read(folder: Path, row: Mapping[str, Any]) -> Task:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. If the tasks have moved, build the index again.")
    file = _read_settings(folder / "task.toml")
    context, environment = folder / "environment", file.environment
    unsupported = {
        "several steps": file.steps,
        "a separate environment for its verifier": file.verifier.is_separate,
        "GPUs": environment.gpus,
        environment.os: environment.os.lower() != "linux",
        "several containers": any(context.glob("docker-compose.y*ml")),
    }
    if need := next((name for name, asked in unsupported.items() if asked), None):
        raise InputError(f"{folder} needs {need}, which is not supported.")
    instruction = _CANARY.sub("", _text(folder / "instruction.md")).strip()
    if not instruction or not _text(folder / "tests/test.sh").strip():
        raise InputError(
            f"{folder / ('tests/test.sh' if instruction else 'instruction.md')} is empty. Write it."
        )
    for part in (folder / "tests", folder / "solution"):
        for link in filter(Path.is_symlink, part.rglob("*")):
            if link.readlink().is_absolute() or not link.resolve().is_relative_to(part.resolve()):
                raise InputError(
                    f"{link} links out of its folder, where a sandbox cannot follow. Copy the file."
                )
    path = context / "Dockerfile"
    dockerfile = read_dockerfile(_text(path), path) if path.exists() or not environment.docker_image else None
    built = identity([environment.docker_image, checksums(context)])
    fingerprint = identity([instruction, built, checksums(folder / "tests")])
    name = str((row.get("extra_info") or {}).get("instance_id") or folder.name)
    return Task(name, folder.absolute(), instruction, file, dockerfile, built, fingerprint, row)


def _read_settings(path: Path) -> TaskFile:
    try:
        return TaskFile.model_validate(tomllib.loads(_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{path}: {'.'.join(map(str, first['loc']))} is not valid: {first['msg']}."
        ) from None


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} is missing. Add it.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MB. Shorten it.")
    return read_text(path) if path.stat().st_size else ""


def checksums(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): checksum(path) for path in files}
