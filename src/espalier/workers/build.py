"""Sets up who samples and who learns for a config: in this process, beside vLLM, or on a cluster."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from espalier.cluster.connection import import_ray
from espalier.cluster.scratch import scratch_folder
from espalier.config.model import Config
from espalier.model.text_config import TextConfig
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.roles import SHARED
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.vllm_server import Server, node_rank, serve_arguments, serve_variables
from espalier.sample.vllm_weights import servable
from espalier.workers.diagnostics import token_logprobs
from espalier.workers.engines import Engines, WeightStore
from espalier.workers.learners import Learners
from espalier.workers.memory_plan import MemoryPlan, plan_memory, wanted_tokens
from espalier.workers.model_files import find_weights, read_text_configs
from espalier.workers.policies import Policies
from espalier.workers.pushes import InTurns, Pushes
from espalier.workers.rollout_worker import EnvHosts, RolloutWorker
from espalier.workers.rollouts import Rollouts
from espalier.workers.topology import check_fits_here

if TYPE_CHECKING:
    from espalier.workers.ray_driver import RemoteLearners


_log = logging.getLogger(__name__)


class Workers(NamedTuple):
    learners: "Learners | RemoteLearners"
    rollouts: Rollouts
    plan: MemoryPlan | None = None
    pushes: Pushes | None = None
    """None if the samplers use the learners' own weights."""


def open_rollouts(
    config: Config,
    loop: EventLoop,
    checkpoint: Path | None = None,
    *,
    with_models: bool = True,
    alone: bool = True,
) -> Rollouts:
    """For scoring. What it starts ends with the loop. Unless `alone`, it leaves room for other models."""
    if config.auto_sampler and (config.teacher.name or not alone):  # vLLM would fill the GPU
        config = replace(config, sampler=config.auto_sampler.resolved(suits_vllm=False))
    if not with_models:
        return Rollouts(config, loop, RolloutWorker(config, {}, {}, _open_env_hosts(config, loop.resources)))
    if config.eval.metric == "loss":  # nothing is drawn, so no engine is started
        env_hosts, policies = _open_env_hosts(config, loop.resources), Policies(config, checkpoint=checkpoint)
        tokens = wanted_tokens(config, policies.main.device)
        logprobs = partial(token_logprobs, policies.main, config.rollout.decoding, tokens)
        return Rollouts(config, loop, _on_policies(config, policies, env_hosts), logprobs)
    _say_what_is_lost(config)
    if config.cluster.plays_on_ray:
        check_fits_here(config, trains=False)
        import_ray(config.cluster.address)
        from espalier.workers.ray_driver import RemoteRolloutWorker, open_worker_group

        group = loop.resources.enter_context(open_worker_group(config, trains=False))
        remote = loop.resources.enter_context(
            closing(RemoteRolloutWorker(config, group, loop, checkpoint, None))
        )
        loop.run(remote.refresh())
        return Rollouts(config, loop, remote)
    env_hosts = _open_env_hosts(config, loop.resources)
    if config.sampler.engine.shares_weights:
        return Rollouts(
            config, loop, _on_policies(config, Policies(config, checkpoint=checkpoint), env_hosts)
        )
    engines = loop.resources.enter_context(closing(Engines(config, checkpoint, None)))
    worker = _on_engines(config, engines, env_hosts)
    loop.run(engines.refresh())
    return Rollouts(config, loop, worker)


def serve_for_head(config: Config, checkpoint: Path | None) -> bool:
    """On a further node of a vLLM server, runs its part until the head ends. Elsewhere, returns False."""
    if not node_rank(config.sampler):
        return False
    with servable(config.model, find_weights(config, checkpoint, SHARED)) as (path, _):
        arguments = serve_arguments(path, config.model, config.sampler, config.rollout.context)
        with closing(Server(arguments, config.sampler, serve_variables(config.model, None))) as server:
            _log.info("Serving for %s. Interrupt this once it has finished.", config.sampler.head_host)
            _log.info("vLLM has ended: %s", server.wait())
    return True


def build_workers(
    config: Config,
    loop: EventLoop,
    stack: ExitStack,
    checkpoint: Path | None,
    plan: MemoryPlan | None,
) -> Workers:
    """For training. What it starts ends with the stack. Samplers are running after the first push."""
    _say_what_is_lost(config)
    if config.cluster.trains_on_ray:
        import_ray(config.cluster.address)
        from espalier.workers.ray_driver import RemoteLearners, RemoteRolloutWorker, open_worker_group

        scratch = _scratch(config, stack)
        group = stack.enter_context(open_worker_group(config, trains=True))
        remote = stack.enter_context(closing(RemoteRolloutWorker(config, group, loop, None, scratch)))
        # vLLM takes what is free as it starts, so on a learner's GPU it must not load while that does.
        waits = config.sampler.engine.has_own_models and config.cluster.pools == "shared"
        started = None if waits else loop.start(remote.refresh())
        learners = RemoteLearners(config, group, loop, checkpoint, scratch)
        if started is not None:
            loop.run(started)
        pushes = Pushes(
            config, loop, WeightStore(scratch), remote, learners, partial(learners.call, "publish")
        )
        return _with_pushes(config, loop, learners, remote, None, pushes)
    env_hosts = _open_env_hosts(config, stack)
    plan = plan or plan_memory(config, checkpoint)
    policies = Policies(planned := plan.applied_to(config), trainable=True, checkpoint=checkpoint)
    local = Learners(planned, policies, plan.micro_batch_tokens, checkpoint)
    if config.sampler.engine.shares_weights:
        worker = _on_policies(config, policies, env_hosts, cache_gb=plan.cache_gb)
        return Workers(local, Rollouts(config, loop, worker, local.logprobs), plan)
    weight_store = WeightStore(_scratch(config, stack))
    engines = stack.enter_context(closing(Engines(planned, None, weight_store)))
    pushes = Pushes(config, loop, weight_store, engines, local, local.publish)
    return _with_pushes(config, loop, local, _on_engines(config, engines, env_hosts), plan, pushes)


def _with_pushes(
    config: Config,
    loop: EventLoop,
    learners: Any,
    worker: RolloutWorker,
    plan: MemoryPlan | None,
    pushes: Pushes,
) -> Workers:
    learners = InTurns(learners, pushes) if config.sampler_sleeps else learners
    return Workers(learners, Rollouts(config, loop, worker, learners.logprobs), plan, pushes)


def _say_what_is_lost(config: Config) -> None:
    auto = config.auto_sampler
    if auto and config.sampler.engine.shares_weights and not auto.program() and config.model.device != "cpu":
        _log.warning(
            "vLLM is not installed, so the built-in sampler draws the replies. The run learns the same, but "
            "without vLLM's CUDA graphs and fused kernels expect slower sampling on a GPU. Install "
            "vLLM 0.32, or name its `vllm serve` in sampler.command."
        )


def _open_env_hosts(config: Config, stack: ExitStack) -> EnvHosts:
    """Before the models load, which its workers would otherwise keep a copy of."""
    env_hosts = stack.enter_context(closing(EnvHosts(config)))
    for name, part in config.parts.items():
        env_hosts[name].prepare(part.make_env)
    return env_hosts


def _on_engines(config: Config, engines: Engines, env_hosts: EnvHosts) -> RolloutWorker:
    return RolloutWorker(config, read_text_configs(config), engines.samplers, env_hosts)


def _on_policies(config: Config, policies: Policies, env_hosts: EnvHosts, **changes: float) -> RolloutWorker:
    """Its samplers use these very weights. `changes` replace settings of the `sampler` section."""
    settings = config.sampler.model_copy(update=changes)
    samplers = {name: BuiltinSampler(policy, settings, len(policies)) for name, policy in policies.items()}
    return RolloutWorker(
        config, {name: TextConfig.of(p) for name, p in policies.items()}, samplers, env_hosts
    )


def _scratch(config: Config, stack: ExitStack) -> Path:
    parent = config.cluster.scratch or ("." if config.cluster.address else None)
    return stack.enter_context(scratch_folder(parent))
