"""Looking at an environment without a model: `env list`, `env sample` and `env play`."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from espalier.base.calls import Failure
from espalier.base.errors import InputError, suggest
from espalier.chat.messages import split_thinking
from espalier.config.files import recipes
from espalier.config.layers import Overrides, read_layers
from espalier.config.sections import Sections
from espalier.config.stages import with_stage
from espalier.envs import registry
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Progress, Reply
from espalier.envs.registry import BUILTIN_ENVS, env_class
from espalier.evaluate.problems import generate_problem, read_problems
from espalier.rollout.env_session import EnvSession
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.hosting.env_host import EnvHost

_TIMEOUT = 300


def list_envs() -> dict[str, str]:
    """The name and a description of each built-in environment."""
    return {name: (env_class(name).__doc__ or "").strip().partition("\n")[0] for name in BUILTIN_ENVS}


def sample_problems(
    name: str, overrides: Overrides = (), *, count: int = 1, seed: int = 0, part: str | None = None
) -> list[dict[str, Any]]:
    """The identity and first observation of some problems of an environment, a recipe or a config.

    They are generated from `seed` and the seeds after it, or are the rows of `env.data` from that index.
    """
    make_env = partial(registry.make_env, *find_env(name, overrides, part)[1:])
    rows = []
    for problem in _problems(make_env(), count, seed):
        seen: list[Observation] = []
        _play(make_env, problem, seen.append)
        first = seen[0]
        extras = {"choices": first.choices, "prefill": first.prefill, "tools": first.tools}
        rows.append({"id": problem.id, "observation": first.chat} | {k: v for k, v in extras.items() if v})
    return rows


def play(
    name: str,
    overrides: Overrides = (),
    *,
    reply: Callable[[Observation], str | None],
    seed: int = 0,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    part: str | None = None,
) -> list[Outcome]:
    """Play one episode. `reply` gives the text that follows each prefill, or None to give up."""
    make_env = partial(registry.make_env, *find_env(name, overrides, part)[1:])
    return _play(make_env, _problems(make_env(), 1, seed)[0], reply, on_outcome)


def find_env(name: str, overrides: Overrides, part: str | None = None) -> tuple[str, type[Env], EnvSettings]:
    """The name, class and settings of an environment, or of the one in a config or its `part`."""
    name = name.removeprefix("env.name=")
    is_env = name in BUILTIN_ENVS or ":" in name
    if not is_env and name not in recipes() and not Path(name).exists():
        raise InputError(
            f"{name} is not an environment, a recipe or a file. {suggest(name, {*BUILTIN_ENVS, *recipes()})}"
        )
    sections = Sections(with_stage(read_layers({"env.name": name} if is_env else name, overrides)))
    if other := sorted(key for key in sections.overridden if not key.startswith("env.")):
        advice = "Remove it." if "." in other[0] else f"Did you mean env.{other[0]}?"
        raise InputError(f"{other[0]} is not an env key, and only those apply here. {advice}")
    if part is None:
        return sections.env()
    if part not in (parts := sections.parts()):
        advice = suggest(part, parts) if parts else "This is no mix, so remove it."
        raise InputError(f"--part {part} is not a part of {name}. {advice}")
    return parts[part].name, parts[part].kind, parts[part].settings


def _problems(env: Env, count: int, seed: int) -> list[Problem]:
    if count < 1 or seed < 0:
        raise InputError("--count must be 1 or more, and --seed must be 0 or more.")
    if env.settings.data is None:
        return [generate_problem(env, seed + offset) for offset in range(count)]
    rows = read_problems(env, env.settings.data)
    return [rows[(seed + offset) % len(rows)] for offset in range(min(count, len(rows)))]


def _play(
    make_env: Callable[[], Env],
    problem: Problem,
    reply: Callable[[Observation], str | None],
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    env_host, outcomes = EnvHost(_TIMEOUT), list[Outcome]()
    session = EnvSession(make_env, problem, env_host)
    with closing(EventLoop()) as events, closing(env_host):
        try:
            events.run(session.start())
            while (not outcomes or outcomes[-1].observation) and (
                text := reply(session.observation)
            ) is not None:
                text = session.observation.prefill + text
                outcomes.append(events.run(session.step(Reply(text, *split_thinking(text)))))
                on_outcome(outcomes[-1])
            if outcomes and outcomes[-1].observation is None:
                extra = events.run(env_host.score_group(make_env, problem, [session.replies], Progress()))
                if extra is not None:
                    outcomes.append(Outcome(extra[0]))
                    on_outcome(outcomes[-1])
        except Failure as failure:
            raise InputError(f"{problem.place}: {failure}") from None
        finally:
            events.run(session.close())
    return outcomes
