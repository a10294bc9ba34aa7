"""Finds each policy's weights and reads its tokenizer, which takes none of the code that runs models."""

from collections.abc import Mapping
from pathlib import Path

from espalier.base.errors import InputError
from espalier.chat.renderer import Renderer
from espalier.config.model import Config
from espalier.config.policies import policy_settings, trained_policies
from espalier.model.text_config import TextConfig
from espalier.rundir.checkpoints import ROLES
from espalier.workers.start import check_base, starting_folder


def find_weights(config: Config, checkpoint: Path | None, name: str) -> Path | None:
    """Another team may play a run's shared model. With a model for each role, the role must be there."""
    trained = trained_policies(config)
    start = None if checkpoint else config.run.start_from
    if name not in trained or not (folder := starting_folder(start, config.model) if start else checkpoint):
        return None
    if (folder / ROLES / name).is_dir():
        folder = folder / ROLES / name
    elif (folder / ROLES).is_dir() and name != trained[-1]:
        raise InputError(f"{folder} has no model for the role {name}. Use the run's own team.")
    if start:
        check_base(folder, start, policy_settings(config)[name])
    return folder


def read_text_configs(config: Config) -> dict[str, TextConfig]:
    """A start may have been deleted since the run made checkpoints of its own."""
    start = Path(config.run.start_from or "")
    is_gone = start.is_absolute() and not start.exists()
    return {
        name: TextConfig.read(settings, None if is_gone else find_weights(config, None, name))
        for name, settings in policy_settings(config).items()
    }


def make_renderers(config: Config, texts: Mapping[str, TextConfig]) -> dict[str, Renderer]:
    return {name: Renderer(text.tokenizer, config.chat, text.stop_ids) for name, text in texts.items()}
