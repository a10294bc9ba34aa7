"""Fetching a model and its tokenizer through transformers, with one clear message if that fails."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForTokenClassification,
    AutoTokenizer,
    GenerationConfig,
    Mxfp4Config,
    PreTrainedConfig,
)
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from espalier.base.errors import InputError, first_line
from espalier.model import checks
from espalier.model.adapters import ADAPTER_CONFIG, BASE, Adapter, is_adapter
from espalier.model.hardware import is_out_of_memory

GENERATION_CONFIG = "generation_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_NO_CLASSIFIER = "Set critic.name to a model that transformers can load as a token classifier."
_NOT_FOUND = "It is no folder here either. Check the name first, then the network and your hub login."


def find_adapter(name: str, revision: str | None = None) -> Adapter | None:
    """If the name is that of an adapter, here or on the hub."""
    if Path(name).exists():
        return Adapter(Path(name), name) if is_adapter(name) else None
    try:
        found = HfApi().file_exists(name, ADAPTER_CONFIG, revision=revision)
    except HFValidationError:
        return None
    except Exception:  # the hub cannot be reached
        found = isinstance(try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision), str)
    if not found:
        return None
    with _explained(name):
        unused = ["*/*", "*.gguf", "optimizer*"]
        return Adapter(Path(snapshot_download(name, revision=revision, ignore_patterns=unused)), name)


def read_tokenizer(name: str, revision: str | None, key: str = "model.name") -> Any:
    adapter = find_adapter(name, revision)
    if adapter and not has_tokenizer(adapter.folder):
        with _base_of(adapter) as base:
            return read_tokenizer(*base, key)
    if not adapter:
        _read_config(name, revision, key)
    with _explained(name, key, "Check its tokenizer's files."):
        source = adapter.folder if adapter else name
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    checks.check_has_vocabulary(f"{key}={name}", tokenizer)
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def read_configs(name: str, revision: str | None) -> tuple[Any, Any]:
    """Of the model, and of its generation."""
    if adapter := find_adapter(name, revision):
        adapter.peft_config()
        with _base_of(adapter) as base:
            config, generation = read_configs(*base)
        return config, own_generation(adapter.folder) or generation
    config = _read_config(name, revision)
    checks.check_causal(f"model.name={name}", config)
    try:
        return config, GenerationConfig.from_pretrained(name, revision=revision)
    except OSError:
        return config, GenerationConfig.from_model_config(config)


def own_generation(folder: Path) -> Any:
    """That of an adapter which has one, or None. transformers and peft read only the base's."""
    with _explained(str(folder)):
        return GenerationConfig.from_pretrained(folder) if (folder / GENERATION_CONFIG).is_file() else None


def read_model(name: str, revision: str | None, dtype: torch.dtype) -> Any:
    """An adapter gives its base model with the adapter merged in.

    A multimodal model keeps its own class and towers, so that whatever is saved has the names it came with.
    """
    if adapter := find_adapter(name, revision):
        adapter.peft_config()
        with _base_of(adapter) as base:
            model = read_model(*base, torch.float32)  # bf16 would round a small update away
        return merged(model, adapter)
    config = _read_config(name, revision)
    checks.check_causal(f"model.name={name}", config)
    kind = AutoModelForImageTextToText if checks.is_multimodal(config) else AutoModelForCausalLM
    unpack = {"quantization_config": Mxfp4Config(dequantize=True)} if checks.is_mxfp4(vars(config)) else {}
    with _explained(name, fix="Check that it has all its weights' files, whole."), _without_report():
        model, report = kind.from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **unpack,
        )
        model.processor_files = _processor_files(name, revision) if checks.is_multimodal(config) else {}
    _check_loaded(f"model.name={name}", report)
    _make_savable(model.generation_config)
    return model


def merged(model: Any, adapter: Adapter) -> Any:
    adapter.merge_into(model)
    model.name_or_path = model.config.name_or_path = adapter.name
    model.generation_config = own_generation(adapter.folder) or model.generation_config
    _make_savable(model.generation_config)
    return model.requires_grad_(True)


def save_model(model: Any, folder: Path, **options: Any) -> None:
    """With the files that its processor needs, if it is multimodal."""
    with quiet():
        model.save_pretrained(folder, **options)
    for name, content in getattr(model, "processor_files", {}).items():
        (folder / name).write_bytes(content)


def write_whole(folder: Path, name: str, revision: str | None) -> None:
    """A model or an adapter as whole weights in fp32, with its tokenizer."""
    tokenizer = read_tokenizer(name, revision)
    save_model(read_model(name, revision, torch.float32), folder)
    tokenizer.save_pretrained(folder)


@contextmanager
def as_whole(name: str, revision: str | None) -> Iterator[str]:
    """A name for a reader that cannot merge: that of a temporary folder if this one is an adapter's."""
    if not find_adapter(name, revision):
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="espalier-merged-") as folder:
        write_whole(Path(folder), name, revision)
        yield folder


def read_value_model(name: str, revision: str | None) -> Any:
    """A token classifier with one label, in fp32. Its head is new unless the files have one."""
    with (
        as_whole(name, revision) as whole,
        _explained(name, "critic.name", _NO_CLASSIFIER),
        _without_report(),
    ):
        model, report = AutoModelForTokenClassification.from_pretrained(
            whole,
            revision=revision,
            dtype=torch.float32,
            num_labels=1,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    _check_loaded(f"critic.name={name}", report, within=f"{model.base_model_prefix}.")
    return model


def empty_model(name: str, revision: str | None, key: str) -> tuple[Any, Callable[[torch.dtype], Any]]:
    """The config, and what builds the `model` or `critic` from it alone, on torch's default device."""
    if key == "critic" and not find_adapter(name, revision):
        config = _read_config(name, revision, "critic.name")
    else:
        config, _ = read_configs(name, revision)
    kind: Any = AutoModelForImageTextToText if checks.is_multimodal(config) else AutoModelForCausalLM
    fix = "Correct its config.json."
    if key == "critic":
        kind, config.num_labels, fix = AutoModelForTokenClassification, 1, _NO_CLASSIFIER

    def build(dtype: torch.dtype) -> Any:
        with _explained(name, f"{key}.name", fix):
            return kind.from_config(config, dtype=dtype, trust_remote_code=False)

    return config, build


def _read_config(name: str, revision: str | None, key: str = "model.name") -> Any:
    if name.lower().endswith(".gguf"):
        raise InputError(f"{key}={name}: {checks.GGUF}")
    with _explained(name, key):
        values, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    if not values:
        raise InputError(f"{key}={name} holds no config.json. Name a transformers model. {checks.GGUF}")
    checks.check_readable(f"{key}={name}", values)
    with _explained(name, key, "Correct its config.json."):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def _check_loaded(place: str, report: dict[str, Any], within: str = "") -> None:
    """transformers fills a weight at random if the files lack it."""
    faults = {
        "has no weights for": report["missing_keys"],
        "has another shape than its config.json gives for": [one[0] for one in report["mismatched_keys"]],
    }
    for fault, keys in faults.items():
        if key := min((key for key in keys if key.startswith(within)), default=None):
            raise InputError(
                f"{place} {fault} {key}. Name a causal language model whose files are all from one "
                "`save_pretrained`."
            )


def _processor_files(name: str, revision: str | None) -> dict[str, bytes]:
    """Read now, as a checkpoint that a run starts from may be gone by its next save."""
    options: dict[str, Any] = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    found = {
        file: cached_file(name, file, **options, _raise_exceptions_for_connection_errors=False)
        for file in PROCESSOR_FILES
    }
    return {file: Path(path).read_bytes() for file, path in found.items() if path}


def _make_savable(generation: Any) -> None:
    """transformers loads a temperature without `do_sample`, and then refuses to save it."""
    try:
        generation.validate(strict=True)
    except ValueError:
        generation.do_sample = True


@contextmanager
def _base_of(adapter: Adapter) -> Iterator[tuple[str, str | None]]:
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
def _without_report() -> Iterator[None]:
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
def _explained(name: str, key: str = "model.name", fix: str | None = None) -> Iterator[None]:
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
