"""`export`: a run's model as a folder of its own, with a model card."""

import errno
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from espalier.base.errors import EspalierError, InputError, first_line
from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings
from espalier.commands.models.model_card import model_card
from espalier.rundir.best_model import holding_model, holding_step
from espalier.rundir.checkpoints import ROLES
from espalier.rundir.directory import RunDirectory

_log = logging.getLogger(__name__)

_MODEL_FILES = [
    *("adapter_*", "model*.safetensors*", "pytorch_model*.bin*", "config.json", "generation_config.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*", f"{ROLES}/*"),
    *("*processor_config.json", "vocab.*", "merges.txt", "*.model", "additional_chat_templates/*"),
]
"""Left in a repository by an earlier upload, they would be loaded in place of the new model."""


def export(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    step: int | None = None,
    merge: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write the run's best model to `out`. A LoRA run gives an adapter, or whole weights with `merge`.

    `step` names another checkpoint than the best, and 0 the starting model.
    `push` names a repository on the Hugging Face hub to upload to. A new one is private unless `public`.
    """
    directory, target = RunDirectory(run), Path(out).expanduser()
    directory.summary()
    if public and not push:
        raise InputError("--public is about an upload. Add --push OWNER/NAME, or remove it.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not empty. Choose another --out.")
    config = directory.frozen_config()
    of_main = config | {"model": directory.main_model()}
    holding = holding_model(directory) if step is None else holding_step(directory, step, "--step ")
    try:
        with holding as (found, checkpoint), ExitStack() as stack:
            repository = push and _open_repository(push, public)
            (parent := target.absolute().parent).mkdir(parents=True, exist_ok=True)
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(dir=parent, prefix=".export-")), "model"
            )
            _copy_model(folder, checkpoint, of_main)
            for own in (folder, *folder.glob(f"{ROLES}/*")):
                _finish_model(own, config, merge)
            is_adapter = (folder / "adapter_config.json").exists()
            card = model_card(directory, of_main, found, is_adapter=is_adapter, is_best=step is None)
            (folder / "README.md").write_text(card, encoding="utf-8")
            for path in filter(Path.is_file, folder.rglob("*")):
                shutil.copymode(folder / "README.md", path)  # safetensors ignores the umask
            folder.replace(target)
    except OSError as error:
        kind = EspalierError if error.errno == errno.ENOSPC else InputError
        raise kind(f"{target} could not be written: {error}. Choose another --out.") from error
    if repository:
        _upload(target, repository)
    return target


def _copy_model(folder: Path, checkpoint: Path | None, config: Mapping[str, Any]) -> None:
    """Its files alone, as a start that another tool saved may lie among logs and an optimiser's state."""
    from espalier.model.source import find_adapter, write_whole

    if checkpoint is None and (start := config["run"].get("start_from")):
        checkpoint = adapter.folder if (adapter := find_adapter(start)) else Path(start)
    if checkpoint is None:
        write_whole(folder, config["model"]["name"], config["model"]["revision"])
        return
    if not checkpoint.is_dir():
        raise InputError(f"The run's model is its start, {checkpoint}, which is gone. Put it back.")
    for source in (checkpoint, *checkpoint.glob(f"{ROLES}/*")):
        for file in filter(Path.is_file, (one for pattern in _MODEL_FILES for one in source.glob(pattern))):
            (copy := folder / file.relative_to(checkpoint)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _finish_model(folder: Path, config: Mapping[str, Any], merge: bool) -> None:
    """So that an engine with this folder alone prompts the model, and stops it, as training did."""
    from espalier.model.adapters import is_adapter
    from espalier.model.source import GENERATION_CONFIG, read_tokenizer
    from espalier.model.text_config import stop_ids_of

    if is_adapter(folder):
        _finish_adapter(folder, config, merge)
    tokenizer, (generation, as_loaded) = read_tokenizer(str(folder), None), _generation_configs(folder)
    renderer = Renderer(tokenizer, ChatSettings(**config["chat"]), stop_ids_of(generation))
    if is_adapter(folder) and renderer.stop_id not in stop_ids_of(as_loaded):
        _log.warning(
            "transformers takes end tokens from an adapter's base, and may not stop where replies end. "
            "Load the adapter as its README shows, or export with --merge."
        )
    others = sorted(renderer.stop_ids - {renderer.stop_id})
    generation.eos_token_id = [renderer.stop_id, *others] if others else renderer.stop_id
    generation._from_model_config = False  # or transformers may take the model's config over it
    generation.to_json_file(folder / GENERATION_CONFIG)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(renderer.template.source, encoding="utf-8")
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)  # the source has them


def _finish_adapter(folder: Path, config: Mapping[str, Any], merge: bool) -> None:
    from espalier.model.adapters import ADAPTER_CONFIG, BASE, Adapter
    from espalier.model.source import find_adapter, write_whole

    settings = Adapter(folder, str(folder)).config
    settings[BASE] = base = _present_name(settings.get(BASE) or "", config)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2))
    if not merge and (merge := bool(find_adapter(base, settings.get("revision")))):
        _log.warning("The export is whole weights, as peft and vLLM cannot load one adapter on another.")
    if merge:
        write_whole(folder, str(folder), None)
        for path in folder.glob("adapter_*"):
            path.unlink()


def _generation_configs(folder: Path) -> tuple[Any, Any]:
    """The model's, and the one that transformers loads with it."""
    from transformers import GenerationConfig

    from espalier.model.source import find_adapter, own_generation, read_configs

    adapter = find_adapter(str(folder))
    try:
        as_loaded = read_configs(*(adapter.base if adapter else (str(folder), None)))[1]
    except InputError:  # an adapter can be exported where its base is not at hand
        as_loaded = GenerationConfig()
    return own_generation(folder) or as_loaded, as_loaded


def _present_name(base: str, config: Mapping[str, Any]) -> str:
    """A local model may have moved with the run. Of the run's, it is the one whose path ends most alike."""
    roles = config.get("team", {}).get("roles", {}).values()
    names: list[str] = [config["model"]["name"], *filter(None, (role.get("model") for role in roles))]
    return max(names, key=lambda name: sum(name.endswith(base[start:]) for start in range(len(base))))


def _open_repository(name: str, public: bool) -> str:
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        repository = api.create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = api.model_info(repository).private
    except Exception as error:
        raise InputError(
            f"--push {name} failed: {first_line(error)}. Check the name, and log in with `hf auth login`."
        ) from error
    if not is_private and not public:
        raise InputError(f"{repository} exists and is public. Add --public to upload there, or name another.")
    return repository


def _upload(folder: Path, repository: str) -> None:
    from huggingface_hub import HfApi

    try:
        HfApi().upload_folder(
            repo_id=repository,
            folder_path=folder,
            commit_message="Upload from Espalier",
            delete_patterns=_MODEL_FILES,
        )
    except Exception as error:
        raise EspalierError(
            f"The upload failed: {first_line(error)}. The model is in {folder}; "
            "to try again, export it with another --out."
        ) from error
    _log.info("Uploaded to %s.", repository)
