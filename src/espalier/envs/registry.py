"""Environments by name."""

from espalier.base.errors import EspalierError, InputError
from espalier.base.plugins import describe_error, load_class
from espalier.envs.protocol import Env, EnvSettings

BUILTIN_ENVS = {
    "agent": "espalier.envs.agent_function:AgentFunction",
    "belongings": "espalier.envs.kinds:Belongings",
    "code": "espalier.envs.code.env:Code",
    "coding": "espalier.envs.coding.env:Coding",
    "conversations": "espalier.envs.conversations.env:Conversations",
    "cricket": "espalier.envs.cricket.env:Cricket",
    "gym": "espalier.envs.gym:Gym",
    "math": "espalier.envs.math.env:Math",
    "mcp": "espalier.envs.mcp.env:Mcp",
    "mix": "espalier.envs.mix:Mix",
    "openenv": "espalier.envs.remote:Remote",
    "prompts": "espalier.envs.prompts:Prompts",
    "reasoning-gym": "espalier.envs.reasoning.env:ReasoningGym",
    "sokoban": "espalier.envs.sokoban:Sokoban",
    "tally": "espalier.envs.kinds:Tally",
    "textarena": "espalier.envs.arena.env:TextArena",
}


def env_class(name: str) -> type[Env]:
    return load_class(name, "env.name", Env, BUILTIN_ENVS)  # type: ignore[type-abstract]


def make_env(kind: type[Env], settings: EnvSettings) -> Env:
    try:
        env = kind(settings)
    except EspalierError:
        raise
    except Exception as error:
        raise InputError(
            f"{kind.__name__} could not be made: {describe_error(error)}. An __init__ of your own takes "
            "(self, settings)."
        ) from error
    if not hasattr(env, "settings"):  # its __init__ did not call ours
        env.settings = settings
    return env
