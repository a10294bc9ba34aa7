"""Single-turn training on a user's own prompts and reward functions."""

from espalier.envs.prompts.env import Prompts
from espalier.envs.prompts.settings import PromptsSettings

__all__ = ["Prompts", "PromptsSettings"]
