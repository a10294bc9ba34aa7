"""Sets up who samples and who learns for a config: in this process, beside vLLM, or on a cluster."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from espalier.cluster.connection import import_ray
from espalier.cluster.scratch import scratch_folder
from espalier.config.model import Config
from espalier.model.text_config import TextConfig
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.roles import SHARED
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.vllm_server import Server, node_rank, serve_arguments
from espalier.sample.vllm_weights import servable
from espalier.workers.diagnostics import token_logprobs
from espalier.workers.engines import Engines, WeightStore
from espalier.workers.learners import Learners
from espalier.workers.memory_plan import MemoryPlan, plan_memory, wanted_tokens
from espalier.workers.model_files import find_weights, read_text_configs
from espalier.workers.policies import Policies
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
    weight_store: WeightStore | None = None
    """None if the samplers use the learners' own weights."""
    refresh: Callable[[], Awaitable[None]] | None = None
    """Has the samplers read the store."""


def open_rollouts(
    config: Config, loop: EventLoop, checkpoint: Path | None = None, *, with_models: bool = True
) -> Rollouts:
    """For scoring. What it starts ends with the loop."""
    if not with_models:
        return Rollouts(config, loop, RolloutWorker(config, {}, {}, _open_env_hosts(config, loop.resources)))
    if config.eval.metric == "loss":  # nothing is drawn, so no engine is started
        env_hosts, policies = _open_env_hosts(config, loop.resources), Policies(config, checkpoint=checkpoint)
        logprobs = partial(
            token_logprobs,
            policies.main,
            config.rollout.decoding,
            wanted_tokens(config, policies.main.device),
        )
        return Rollouts(config, loop, _on_policies(config, policies, env_hosts), logprobs)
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
    return Rollouts(config, loop, _on_engines(config, engines, env_hosts, loop))


def serve_for_head(config: Config, checkpoint: Path | None) -> bool:
    """On a further node of a vLLM server, runs its part until the head ends. Elsewhere, returns False."""
    if not node_rank(config.sampler):
        return False
    with servable(config.model, find_weights(config, checkpoint, SHARED)) as (path, _):
        arguments = serve_arguments(path, config.model, config.sampler, config.rollout.context)
        with closing(Server(arguments, config.sampler)) as server:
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
    """For training. What it starts ends with the stack."""
    if config.cluster.trains_on_ray:
        import_ray(config.cluster.address)
        from espalier.workers.ray_driver import RemoteLearners, RemoteRolloutWorker, open_worker_group

        scratch = _scratch(config, stack)
        group = stack.enter_context(open_worker_group(config, trains=True))
        remote = stack.enter_context(closing(RemoteRolloutWorker(config, group, loop, None, scratch)))
        started = loop.start(remote.refresh())  # the samplers load while the learners do
        learners = RemoteLearners(config, group, loop, checkpoint, scratch)
        loop.run(started)
        return Workers(
            learners,
            Rollouts(config, loop, remote, learners.logprobs),
            None,
            WeightStore(scratch),
            remote.refresh,
        )
    env_hosts = _open_env_hosts(config, stack)
    plan = plan or plan_memory(config, checkpoint)
    policies = Policies(planned := plan.applied_to(config), trainable=True, checkpoint=checkpoint)
    local = Learners(planned, policies, plan.micro_batch_tokens, checkpoint)
    if config.sampler.engine.shares_weights:
        worker = _on_policies(config, policies, env_hosts, cache_gb=plan.cache_gb)
        return Workers(local, Rollouts(config, loop, worker, local.logprobs), plan)
    weight_store = WeightStore(_scratch(config, stack))
    engines = stack.enter_context(closing(Engines(config, None, weight_store)))
    worker = _on_engines(config, engines, env_hosts, loop)
    return Workers(local, Rollouts(config, loop, worker, local.logprobs), plan, weight_store, engines.refresh)


def _open_env_hosts(config: Config, stack: ExitStack) -> EnvHosts:
    """Before the models load, which its workers would otherwise keep a copy of."""
    env_hosts = stack.enter_context(closing(EnvHosts(config)))
    for name, part in config.parts.items():
        env_hosts[name].prepare(part.make_env)
    return env_hosts


def _on_engines(config: Config, engines: Engines, env_hosts: EnvHosts, loop: EventLoop) -> RolloutWorker:
    worker = RolloutWorker(config, read_text_configs(config), engines.samplers, env_hosts)
    loop.run(engines.refresh())
    return worker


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
