"""One clear message when a model cannot be fetched, in place of all that transformers would say."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.utils import logging as transformers_logging

from espalier.base.errors import InputError, first_line
from espalier.model import checks
from espalier.model.adapters import ADAPTER_CONFIG, BASE, Adapter, is_adapter
from espalier.model.hardware import is_out_of_memory

_NOT_FOUND = "It is no folder here either. Check the name first, then the network and your hub login."


@contextmanager
def base_of(adapter: Adapter) -> Iterator[tuple[str, str | None]]:
    base = adapter.base
    if Path(base[0]).resolve() == adapter.folder.resolve():
        raise adapter.refusal(f"names itself as its base. Correct {BASE} in its {ADAPTER_CONFIG}.")
    try:
        yield base
    except InputError as error:
        cause = str(error).removeprefix("model.name=")
        raise adapter.refusal(
            f"needs its base. {cause} An adapter's base is named by {BASE} in its {ADAPTER_CONFIG}."
        ) from error


@contextmanager
def without_report() -> Iterator[None]:
    """Of missing and unexpected weights, which we judge ourselves."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


@contextmanager
def quiet() -> Iterator[None]:
    """Without the progress bars of transformers, which would cut into ours."""
    was_on = transformers_logging.is_progress_bar_enabled()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot (en|dis)able progress bars")
        transformers_logging.disable_progress_bar()
        try:
            yield
        finally:
            if was_on:
                transformers_logging.enable_progress_bar()


@contextmanager
def explained(name: str, key: str = "model.name", fix: str | None = None) -> Iterator[None]:
    """`fix` is for a model that has been found, so that its name and the network are not to blame."""
    path = Path(name)
    if not path.is_dir() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise InputError(f"{key}={name}: there is no such folder. Check the path.")
    if path.is_dir() and not is_adapter(name) and not (path / "config.json").is_file():
        fix = checks.GGUF if any(path.glob("*.gguf")) else "Name a folder with a saved model."
        fix = "For a run, name a folder in its checkpoints." if (path / "summary.json").is_file() else fix
        raise InputError(f"{key}={name} holds no config.json. {fix}")
    try:
        with quiet():
            yield
    except Exception as error:  # those of transformers, the hub and each file format share no base
        if is_out_of_memory(error):
            raise
        fix = fix or ("Check its files." if path.is_dir() else _NOT_FOUND)
        raise InputError(f"{key}={name} could not be loaded: {first_line(error)[:200]}. {fix}") from error
