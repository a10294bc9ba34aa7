"""What runs inside each kind of process on a cluster.

Only samplers and learners import the code that runs models, which takes seconds.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import torch.distributed as dist

from espalier.base import objects
from espalier.base.errors import InputError, NonFiniteError
from espalier.cluster.handles import Content, DecisionHandle, Pickles, split
from espalier.cluster.sampling import Contexts, PackedRequest, RemoteSampler, serve_requests
from espalier.cluster.workers import Worker
from espalier.config.model import Config, load_config
from espalier.model.hardware import pick_device
from espalier.sample.protocol import Sample
from espalier.trace.store import write_columns
from espalier.workers.model_files import make_renderers, read_text_configs
from espalier.workers.rollout_worker import GroupRequest, RolloutWorker

_OBJECTS = "objects"

Values = Mapping[str, Any]
"""A config as plain values, since a user's classes must be loaded from their files again."""


def portable(config: Config) -> Values:
    """With the Python objects that it names, which Ray pickles by value."""
    return (values := config.to_dict(secrets=True)) | {_OBJECTS: objects.named_in(values)}


class SamplerActor:
    def __init__(self, values: Values, checkpoint: Path | None, scratch: Path | None) -> None:
        from espalier.workers.engines import Engines, WeightStore

        config = _config(values, scratch)
        self._engines = Engines(config, checkpoint, WeightStore(scratch) if scratch else None)
        self._renderers = make_renderers(config, read_text_configs(config))
        self._started = asyncio.ensure_future(self._engines.refresh())
        self._reported = dict.fromkeys(self._renderers, 0)
        self._batches, self._contexts = 0, Contexts()

    async def refresh(self) -> None:
        await self._started
        await self._engines.refresh()
        for name, sampler in self._engines.samplers.items() if not self._batches else ():
            sampler.release()
            self._reported[name] = 0

    async def tell(self, method: str, *arguments: Any) -> list[Any]:
        await self._started
        return await self._engines.tell(method, *arguments)

    async def sample(
        self, policy: str, requests: dict[int, PackedRequest]
    ) -> AsyncIterator[tuple[dict[int, Sample | None], int]]:
        await self._started
        sampler = self._engines.samplers[policy]
        self._batches += 1
        try:
            async for samples in serve_requests(sampler, self._renderers[policy], self._contexts, requests):
                before, self._reported[policy] = self._reported[policy], sampler.tokens_computed
                yield samples, max(0, sampler.tokens_computed - before)
        finally:
            self._batches -= 1

    def keep(self, payload: Pickles) -> tuple[None, Pickles]:
        """Returning it puts it into the object store of this node."""
        return None, payload


class LearnerActor:
    def __init__(self, values: Values, checkpoint: Path | None, rendezvous: Path, rank: int) -> None:
        """The learners find each other through the file `rendezvous`."""
        from espalier.workers.learners import Learners, plan_together
        from espalier.workers.policies import Policies

        config = _config(values, rendezvous.parent)
        size, device = config.cluster.learners, pick_device(config.model.device)
        if size > 1:
            if ray.util.get_node_ip_address().startswith("127."):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            backend, timeout = "nccl" if device.type == "cuda" else "gloo", config.cluster.timeout
            dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=timeout), size, rank)
        config = (plan := plan_together(config, checkpoint)).applied_to(config)
        policies = Policies(config, trainable=True, checkpoint=checkpoint, sharded=size > 1)
        self._learners = Learners(config, policies, plan.micro_batch_tokens, checkpoint)

    def do(self, method: str, packed: tuple[object, Sequence[Any]]) -> tuple[Any, dict[str, Any]]:
        """The result and the state after it. A gradient that is not finite is so on every learner alike."""
        _lineage, arguments = packed
        try:
            result = getattr(self._learners, method)(*arguments)
        except NonFiniteError as error:
            result = error
        return result, self._learners.state()


class RolloutActor:
    def __init__(
        self,
        values: Values,
        replicas: Sequence[Worker],
        num_workers: int,
        variables: Mapping[str, str] | None,
        scratch: Path | None,
    ) -> None:
        """`variables` are the driver's, if this process plays in its stead, on its node."""
        if variables is not None:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            os.environ.update({k: v for k, v in variables.items() if not k.startswith("RAY_")})
        texts = read_text_configs(config := _config(values, scratch))
        samplers = {name: RemoteSampler(replicas, name) for name in texts}
        self._worker = RolloutWorker(config, texts, samplers, None, num_workers)

    async def play(self, request: GroupRequest) -> tuple[tuple[list[DecisionHandle], int], Pickles]:
        tree, computed = await self._worker.play(request)
        handles, payload = split(tree)
        return (handles, computed), payload

    async def write_trace(self, path: Path, outline: pa.Table, contents: Sequence[Content]) -> None:
        await asyncio.to_thread(write_columns, path, outline, map(Content.columns, contents))


def _config(values: Values, scratch: Path | None) -> Config:
    if scratch is not None and not scratch.is_dir():
        raise InputError(
            f"A node does not see {scratch}. Set cluster.scratch to a folder that all of them share."
        )
    for name in [name for name in os.environ if name.startswith("ESPALIER_") and "__" in name]:
        del os.environ[name]  # they are in the values already, where the command line may have replaced them
    objects.known.update(values[_OBJECTS])
    return load_config({name: section for name, section in values.items() if name != _OBJECTS})
