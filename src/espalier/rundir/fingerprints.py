"""What a stored score is known by: the content of its weights and code, and the settings of its episodes."""

import ast
import importlib.util
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from espalier.base import objects
from espalier.base.files import checksum
from espalier.base.keys import identity
from espalier.base.settings import OPERATIONAL, SOURCE_CODE, marked_keys
from espalier.config.files import leaves
from espalier.config.model import Config
from espalier.config.parts import section_of
from espalier.rundir.checkpoints import ROLES, STATE

PLAYER = "the player"

_DECISIVE = re.compile(r"(model|chat|env|team|rollout)\.|eval\.(seed|temperature)$")
_HARMLESS = re.compile(
    r"env\.(parts\.[^.]+\.)?(data$|max_problems)|env\.parts\.[^.]+\.(weight$|eval\.)|model\.(name|revision|device)"
    r"|rollout\.(concurrency|problems|group_size|budget_|revisit|staleness|partial)"
)
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")
_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")


def fingerprint(config: Config, checkpoint: Path | None, player: str | None = None) -> dict[str, Any]:
    """All that decides an episode but its problem. A file counts by its content, wherever it lies."""
    operational = tuple(f"{key}." for key in _marked(config, OPERATIONAL))
    found = settings_by_content(config, lambda k: decides_episodes(k) and not f"{k}.".startswith(operational))
    if config.eval.metric != "reward":  # scores that were stored without this key stay valid
        found["eval.metric"] = config.eval.metric
    start = config.run.start_from or config.model.name
    weights = [start, checkpoint] if config.model.lora else [checkpoint or start]
    found[PLAYER] = player or identity(
        [weights_of(str(one), config.model.revision) for one in weights if one]
    )
    return found | {"the version of Espalier": metadata.version("espalier-rl")}


def settings_by_content(config: Config, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    return {key: _by_content(config, key, one) for key, one in leaves(config.to_dict()) if is_wanted(key)}


def commit_at_hand(name: str, revision: str | None) -> str | None:
    """The commit that the hub's cache has for a revision, or else the revision as it was given."""
    with suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent.name
    return revision


def decides_episodes(key: str) -> bool:
    """Whether a setting can change how a given model fares on a given problem."""
    return bool(_DECISIVE.match(key) and not _HARMLESS.match(key))


def weights_of(name: str, revision: str | None = None) -> str:
    """A folder by its files, an adapter with its base, and a model on the hub by the commit at hand."""
    folder = Path(name)
    if not folder.is_dir():
        return identity([name, commit_at_hand(name, revision)])
    files = [*folder.iterdir(), *(folder / ROLES).rglob("*")]
    sums = {
        str(file.relative_to(folder)): checksum(file)
        for file in files
        if file.suffix in _MODEL_FILES and file.name != STATE and file.is_file()
    }
    with suppress(OSError, KeyError, ValueError):
        adapter = json.loads((folder / "adapter_config.json").read_bytes())
        sums["base"] = weights_of(adapter["base_model_name_or_path"], adapter.get("revision"))
    return identity(sums)


def source_checksums(config: Config, skip: Collection[str] = ()) -> dict[str, str]:
    """Of the user's own code: plug-ins with what they import, and files marked as code. `skip` holds keys."""
    found: dict[str, str] = {}
    for key, value in leaves(config.to_dict()):
        for text in () if key in skip else _strings(value):
            found |= _code(config, key, text)
    return dict(sorted(found.items()))


def _marked(config: Config, mark: str) -> list[str]:
    return [
        key for name, part in config.parts.items() for key in marked_keys(part.env, mark, section_of(name))
    ]


def _by_content(config: Config, key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_by_content(config, key, item) for item in value]
    if isinstance(value, Mapping):
        return {name: _by_content(config, key, item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if code := _code(config, key, value):
        return f"{Path(value).name} with content {identity(sorted(code.values()))}"
    with suppress(OSError, ValueError):  # most text is no path
        if (path := Path(value)).is_absolute() and path.is_file():
            return f"{path.name} with content {checksum(path)}"
        if path.is_absolute() and any((path / name).is_file() for name in _MODEL_CONFIGS):
            return f"a model with content {weights_of(value)}"
    return value


def _code(config: Config, key: str, text: str) -> dict[str, str]:
    """The checksum of each file of code that a setting names, or of a module under its name."""
    if key in _marked(config, SOURCE_CODE):
        files = (Path(text), *Path(text).rglob("*"))
        return {str(file): checksum(file) for file in files if file.is_file() and file.suffix != ".pyc"}
    if key.endswith("data") or not (named := _REFERENCE.fullmatch(text)):
        return {}
    source, name = named.groups()
    with suppress(AttributeError, ImportError, OSError, TypeError, ValueError):
        if source.endswith(".py"):
            return {str(file): checksum(file) for file in _with_imports(Path(source), Path(source).parent)}
        if source == "__main__":  # the rest of a script holds settings, which are compared as such
            return {f"the code of {text}": objects.fingerprint(getattr(sys.modules[source], name))}
        package = source.partition(".")[0]
        if package != "espalier" and (spec := importlib.util.find_spec(source)) and spec.origin:
            file = Path(spec.origin)
            root = file.parents[source.count(".") + (file.name == "__init__.py")]
            is_installed = root.name.endswith("-packages")
            own = _with_imports(file, root, package if is_installed else None)
            return {f"the code of {source}": identity(sorted(map(checksum, own)))}
    return {}


def _with_imports(first: Path, root: Path, package: str | None = None) -> set[Path]:
    """A file and those below `root` that it imports, directly or not. With `package`, only from that one."""
    found, waiting = set[Path](), [first]
    while waiting:
        if (file := waiting.pop()) in found or not file.is_file():
            continue
        found.add(file)
        for level, parts in _imports(file):
            if level or (parts[0] != "espalier" and package in (None, parts[0])):
                folder = file.parents[min(level, len(file.parents)) - 1] if level else root
                for depth in range(1, len(parts) + 1):
                    module = folder.joinpath(*parts[:depth])
                    waiting += [module.with_suffix(".py"), module / "__init__.py"]
    return found


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """The leading dots and the parts of each name that is imported."""
    with suppress(SyntaxError, ValueError):  # loading it gives the message
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = node.module.split(".") if node.module else []
                yield from ((node.level, [*above, alias.name]) for alias in node.names)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
