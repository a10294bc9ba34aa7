"""`serve` and `env serve`."""

import os
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp

from espalier.base.errors import InputError, import_extra
from espalier.base.keys import identity
from espalier.commands.envs.explore import find_env
from espalier.config.layers import Overrides
from espalier.envs.protocol import Problem
from espalier.envs.registry import make_env
from espalier.evaluate.problems import generate_problem, read_problems
from espalier.serve.hosting import AccessControl, choose_token, listen, run_server


def serve_model(
    model: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    max_requests: int = 64,
) -> None:
    """Serve a model, or the best model of a run, by OpenAI's and Anthropic's APIs until interrupted."""
    from espalier.chat.renderer import Renderer
    from espalier.chat.server import ChatServer
    from espalier.config.model import load_config
    from espalier.rollout.agent import Agent
    from espalier.rollout.session import ServingSession
    from espalier.rundir.directory import RunDirectory
    from espalier.rundir.sources import choose_model, with_fitting_model
    from espalier.sample.builtin import BuiltinSampler
    from espalier.workers.policies import Policies
    from espalier.workers.rollouts import workspace

    token, run, source = choose_token(host, token), RunDirectory(model), {"model.name": os.fspath(model)}
    if run.exists:  # its environment's code need not be at hand
        run.summary()
        frozen = run.frozen_config()
        source = {name: frozen[name] for name in ("model", "chat", "rollout", "run")}
    config = load_config(source, overrides, has_env=False)
    config = with_fitting_model(run, config) if run.exists else config
    if not config.sampler.engine.shares_weights:
        raise InputError(
            "`serve` uses the built-in sampler. For vLLM, export the model and run `vllm serve`."
        )
    with listen(host, port) as listener, workspace():
        policy = Policies(config, checkpoint=choose_model(run if run.exists else None, config)[1]).main
        agent = Agent(
            config.rollout.model_copy(update={"ignore_eos": False, "max_prompt_tokens": None}),
            Renderer(policy.tokenizer, config.chat, policy.stop_ids),
            BuiltinSampler(policy, config.sampler),
            policy.context_limit or 2**20,
        )
        name = Path(model).resolve().name if Path(model).exists() else os.fspath(model)
        run_server(
            AccessControl(ChatServer(name, {"": ServingSession(agent, max_requests)}), token), listener, "/v1"
        )


def env_app(
    name: str,
    overrides: Overrides = (),
    *,
    token: str | None = None,
    max_sessions: int = 64,
    part: str | None = None,
) -> ASGIApp:
    """An environment, or that of a recipe or config, as an OpenEnv server for any ASGI host."""
    import_extra("openenv", "openenv")
    from espalier.serve import env_server

    if max_sessions < 1:
        raise InputError(f"--max-sessions {max_sessions} would let nobody in. Set it to 1 or more.")
    label, kind, settings = find_env(name, overrides, part)
    env = make_env(kind, settings)
    env.check(training=False)
    rows = None if settings.data is None else read_problems(env, settings.data)

    def problem(seed: int, content: Any) -> Problem:
        if content is None:
            return generate_problem(env, seed) if rows is None else rows[seed % len(rows)]
        return Problem(checked := env.accept(content), identity(checked), seed)

    description = (kind.__doc__ or kind.__name__).strip().partition("\n")[0]
    served = env_server.ServedEnv(
        label.rpartition(":")[2],
        description,
        lambda: make_env(kind, settings),
        problem,
        len(rows) if rows else None,
    )
    app = env_server.env_app(served, max_sessions)
    env.add_routes(app)
    return AccessControl(app, choose_token("localhost", token))


def serve_env(
    name: str,
    overrides: Overrides = (),
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    max_sessions: int = 64,
    part: str | None = None,
) -> None:
    """Serve `env_app` until interrupted."""
    app = env_app(name, overrides, token=choose_token(host, token), max_sessions=max_sessions, part=part)
    with listen(host, port) as listener:
        run_server(app, listener)
