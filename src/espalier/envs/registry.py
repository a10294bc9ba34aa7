"""Environments by name."""

from espalier.base.plugins import load_class
from espalier.envs.protocol import Env

BUILTIN_ENVS = {
    "gym": "espalier.envs.gym:Gym",
    "prompts": "espalier.envs.prompts:Prompts",
    "sokoban": "espalier.envs.sokoban:Sokoban",
}


def env_class(name: str) -> type[Env]:
    return load_class(name, "env.name", Env, BUILTIN_ENVS)  # type: ignore[type-abstract]
