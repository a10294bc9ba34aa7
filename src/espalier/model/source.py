"""Fetching a model and its tokenizer through transformers."""

import tempfile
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

from espalier.base.errors import InputError
from espalier.model import checks
from espalier.model.adapters import ADAPTER_CONFIG, Adapter, is_adapter
from espalier.model.source_errors import base_of, explained, quiet, without_report

GENERATION_CONFIG = "generation_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_NO_CLASSIFIER = "Set critic.name to a model that transformers can load as a token classifier."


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
    with explained(name):
        unused = ["*/*", "*.gguf", "optimizer*"]
        return Adapter(Path(snapshot_download(name, revision=revision, ignore_patterns=unused)), name)


def read_tokenizer(name: str, revision: str | None, key: str = "model.name") -> Any:
    adapter = find_adapter(name, revision)
    if adapter and not has_tokenizer(adapter.folder):
        with base_of(adapter) as base:
            return read_tokenizer(*base, key)
    if not adapter:
        _read_config(name, revision, key)
    with explained(name, key, "Check its tokenizer's files."):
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
        with base_of(adapter) as base:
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
    with explained(str(folder)):
        return GenerationConfig.from_pretrained(folder) if (folder / GENERATION_CONFIG).is_file() else None


def read_model(name: str, revision: str | None, dtype: torch.dtype) -> Any:
    """An adapter gives its base model with the adapter merged in.

    A multimodal model keeps its own class and towers, so that whatever is saved has the names it came with.
    """
    if adapter := find_adapter(name, revision):
        adapter.peft_config()
        with base_of(adapter) as base:
            model = read_model(*base, torch.float32)  # bf16 would round a small update away
        return merged(model, adapter)
    config = _read_config(name, revision)
    checks.check_causal(f"model.name={name}", config)
    kind = AutoModelForImageTextToText if checks.is_multimodal(config) else AutoModelForCausalLM
    unpack = {"quantization_config": Mxfp4Config(dequantize=True)} if checks.is_mxfp4(vars(config)) else {}
    with explained(name, fix="Check that it has all its weights' files, whole."), without_report():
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
    checks.check_loaded(f"model.name={name}", report)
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
        explained(name, "critic.name", _NO_CLASSIFIER),
        without_report(),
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
    checks.check_loaded(f"critic.name={name}", report, within=f"{model.base_model_prefix}.")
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
        with explained(name, f"{key}.name", fix):
            return kind.from_config(config, dtype=dtype, trust_remote_code=False)

    return config, build


def _read_config(name: str, revision: str | None, key: str = "model.name") -> Any:
    if name.lower().endswith(".gguf"):
        raise InputError(f"{key}={name}: {checks.GGUF}")
    with explained(name, key):
        values, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    if not values:
        raise InputError(f"{key}={name} holds no config.json. Name a transformers model. {checks.GGUF}")
    checks.check_readable(f"{key}={name}", values)
    with explained(name, key, "Correct its config.json."):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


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
