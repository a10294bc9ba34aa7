"""An episode of a Gymnasium environment."""

from random import Random
from typing import Annotated, Any

from pydantic import Field, field_validator

from espalier.base.errors import InputError, import_extra, suggest
from espalier.base.locations import PluginName
from espalier.base.plugins import describe_error, load_object
from espalier.base.settings import Positive
from espalier.envs.gym.text import from_ansi, from_value
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply, with_system

SEED_RANGE = 2**32  # many environments pass their seed on to NumPy's legacy generator


class GymSettings(EnvSettings):
    id: PluginName
    """This names the environment, by its registered id or as `file.py:Name` of a class or a factory.

    `package.module:Name` also works.
    """
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to the environment when it is made."""
    actions: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    """The model chooses among these names of the discrete actions, in order. The default is their numbers."""
    system: str = ""
    """This system message starts every prompt."""
    max_turns: Positive = 100
    """An episode ends after this many turns, if the environment has not ended it."""

    @field_validator("actions")
    @classmethod
    def _distinct(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names)) < len(names):
            raise ValueError("each action needs a name of its own")
        return names


class Gym(Env):
    """A Gymnasium environment with discrete or text actions.

    It has no snapshot, so forks replay: the wrapped environment must depend on its seed alone.
    """

    Settings = GymSettings
    baselines = ("random",)
    settings: GymSettings
    _world: Any = None

    def reset(self, problem: Problem) -> Observation:
        self.close()
        self._world = _make(self.settings)
        self._actions = _named_actions(self._world.action_space, self.settings)
        self._turns = 0
        first = self._world.reset(seed=problem.seed % SEED_RANGE)
        if not (isinstance(first, tuple) and len(first) == 2):
            raise InputError(f"env.id={self.settings.id}: reset() must return (observation, info).")
        return self._observe(first[0], self.settings.system)

    def step(self, reply: Reply) -> Outcome:
        if self._actions is not None and reply.text not in self._actions:
            raise InputError(f"{reply.text!r} is not an action. {suggest(reply.text, self._actions)}")
        result = self._world.step(reply.answer if self._actions is None else self._actions[reply.text])
        if len(result) != 5:
            raise InputError(
                f"env.id={self.settings.id}: step() must return "
                "(observation, reward, terminated, truncated, info)."
            )
        value, reward, terminated, truncated, info = result
        self._turns += 1
        if terminated or truncated or self._turns == self.settings.max_turns:
            success = info.get("is_success")
            return Outcome(float(reward), success=None if success is None else bool(success))
        return Outcome(float(reward), self._observe(value))

    def scripted(self, player: str, observation: Observation, rng: Random) -> str | None:
        if player == "random" and self._actions is None:
            self._world.action_space.seed(rng.randrange(SEED_RANGE))
            return str(self._world.action_space.sample())
        return super().scripted(player, observation, rng)

    def check(self, *, training: bool) -> list[str]:
        if self.settings.data is not None:
            raise InputError("A Gymnasium environment makes its problems from seeds. Remove env.data.")
        try:
            self.reset(Problem(content=None, id=""))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"env.id={self.settings.id} failed to reset: {describe_error(error)}") from error
        finally:
            self.close()
        return []

    def read(self, source: str) -> list[tuple[str, Any]]:
        raise InputError(
            f"A Gymnasium environment makes its problems from seeds and cannot read {source}. "
            "Remove env.data and eval.data."
        )

    def close(self) -> None:
        world, self._world = self._world, None
        if world is not None:
            world.close()

    def _observe(self, value: object, system: str = "") -> Observation:
        if not isinstance(value, str) and self._world.render_mode == "ansi":
            screen = self._world.render()
            text = from_ansi(screen if isinstance(screen, str) else screen.getvalue())
        else:
            text = from_value(value)
        choices = None if self._actions is None else tuple(self._actions)
        return Observation(with_system(system, text), choices)


def _make(settings: GymSettings) -> Any:
    gymnasium = import_extra("gymnasium", "gym")
    source, _, name = settings.id.rpartition(":")
    # Gymnasium has a colon form of its own, `module:Name-v0`, which imports a module that registers the id.
    is_code = settings.id.endswith(".py") or source.endswith(".py") or (source and name.isidentifier())
    factory = load_object(settings.id, "env.id") if is_code else None
    try:
        if factory is None:
            world = gymnasium.make(settings.id, disable_env_checker=True, **settings.options)
        else:
            world = factory(**settings.options)
    except gymnasium.error.UnregisteredEnv as error:
        raise InputError(
            f"env.id={settings.id} is not registered. {suggest(name, gymnasium.registry)} "
            "For your own, write file.py:Name or package.module:Name."
        ) from error
    except Exception as error:
        raise InputError(
            f"env.id={settings.id} could not be made: {describe_error(error)}. Check env.id and env.options."
        ) from error
    if not isinstance(world, gymnasium.Env):
        raise InputError(f"env.id={settings.id} must make a gymnasium.Env, not a {type(world).__name__}.")
    # The modes are known only once it is made, and making it a second time would double that cost.
    unset = world.render_mode is None and "render_mode" not in settings.options
    if unset and "ansi" in world.metadata.get("render_modes", ()):
        world.unwrapped.render_mode = "ansi"
    return world


def _named_actions(space: Any, settings: GymSettings) -> dict[str, int] | None:
    """The discrete actions by name, or None if actions are text."""
    spaces = import_extra("gymnasium", "gym").spaces
    if isinstance(space, spaces.Text):
        if settings.actions is not None:
            raise InputError(f"env.id={settings.id} takes text, not discrete actions. Remove env.actions.")
        return None
    if not isinstance(space, spaces.Discrete):
        raise InputError(
            f"env.id={settings.id} has a {type(space).__name__} action space. "
            "Use an environment with Discrete or Text actions, or wrap this one to give it those."
        )
    numbers = range(int(space.start), int(space.start + space.n))
    names = tuple(map(str, numbers)) if settings.actions is None else settings.actions
    if len(names) != len(numbers):
        raise InputError(
            f"env.actions has {len(names)} names, but {settings.id} has {len(numbers)} actions. "
            "Give one name for each, in order."
        )
    return dict(zip(names, numbers, strict=True))
