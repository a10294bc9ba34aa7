"""The weights of a vLLM server: what it starts from, how they are replaced, and the proof of that."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from espalier.model.adapters import Adapter, is_adapter
from espalier.model.load import load_policy
from espalier.model.lora import other_options
from espalier.model.save import save_policy
from espalier.model.settings import ModelSettings
from espalier.model.source import as_whole, read_configs
from espalier.sample.settings import SamplerSettings
from espalier.sample.vllm_proof import Probe, Prover, PushFailed, Rows
from espalier.sample.vllm_server import BASE, EngineLost, Server

PENDING = "pending"
"""A file in the folder of a push whose weights went straight to the replicas, until they are written too."""
WANTED = "wanted"
"""A file with which a replaced replica asks for that."""
_RESETS = 5


class ServedWeights:
    def __init__(self, settings: SamplerSettings) -> None:
        self.name = BASE
        """Of the model or adapter to ask for."""
        self._provers = [Prover(settings.max_gap) for _ in range(settings.data_parallel)]
        self._probe: Probe | None = None
        self._version, self._knows_base, self._was_sent = 0, False, False

    def expect(self, folder: Path, version: int) -> None:
        self._probe, self._version = Probe.read(folder), version

    async def start(self, server: Server, adapter: Path | None) -> None:
        self.name, self._knows_base, self._was_sent = BASE, False, False
        if adapter is not None:
            await self._add_adapter(server, adapter)
        await self.prove(server)

    async def replace(self, server: Server, folder: Path | None) -> None:
        """None if they have been sent already."""
        self._was_sent = folder is None
        if folder and is_adapter(folder):
            await self._add_adapter(server, folder)
        elif folder:
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            await server.post("/collective_rpc", call)
        for _ in range(_RESETS):  # it declines while an aborted request still holds blocks
            if (await server.post("/reset_prefix_cache")).json().get("success"):
                return
            await asyncio.sleep(0.2)
        raise EngineLost("vLLM did not clear its prefix cache, which holds the work of its old weights.")

    async def prove(self, server: Server) -> None:
        """For each of its data-parallel replicas. Without a learner there is nothing to compare with."""

        async def prove_one(probe: Probe, rank: int, prover: Prover) -> None:
            if probe.base and not self._knows_base:
                prover.see_base(probe.base, await _logprobs(server, BASE, probe, rank))
            if fault := prover.fault(probe, await _logprobs(server, self.name, probe, rank)):
                raise self._failure(fault)

        if probe := self._probe:
            await asyncio.gather(*(prove_one(probe, *pair) for pair in enumerate(self._provers)))
            self._knows_base = True

    async def _add_adapter(self, server: Server, folder: Path) -> None:
        if self.name != BASE:
            await server.post("/v1/unload_lora_adapter", {"lora_name": self.name})
        self.name = f"v{self._version}"
        await server.post("/v1/load_lora_adapter", {"lora_name": self.name, "lora_path": str(folder)})
        answer = await server.post("/collective_rpc", {"method": "skipped_lora_layers"})
        # A worker of a pipeline has only some of the layers.
        if skipped := set.intersection(*map(set, answer.json()["results"])):
            raise self._failure(
                f"it has no layer for {len(skipped)} of the adapter's names, such as {min(skipped)}, and "
                "would sample without them"
            )

    def _failure(self, cause: str) -> PushFailed:
        fix = "Set sampler.transport=files" if self._was_sent else "Check that it supports this model"
        fix = fix if self.name == BASE else "Choose layers that it adapts with model.lora.targets"
        return PushFailed(
            f"vLLM did not take the weights of version {self._version}: {cause}. {fix}, or set "
            "sampler.name=builtin."
        )


async def _logprobs(server: Server, model: str, probe: Probe, rank: int) -> Rows:
    """One sequence at a time, since only equal batches give equal bits."""
    rows = []
    for ids in probe.sequences:
        body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        (choice,) = (await server.post("/v1/completions", body, rank)).json()["choices"]
        pairs = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
        rows.append([own[str(token)]["logprob"] for token, own in pairs])
    return rows


def holds_weights(folder: Path) -> bool:
    return is_adapter(folder) or (folder / "config.json").is_file()


@contextmanager
def servable(model: ModelSettings, weights: Path | None) -> Iterator[tuple[str, Path | None]]:
    """A whole model's name, and any adapter to load on it. Those that had to be written last this long.

    vLLM cannot merge an adapter, and misreads some of peft's options.
    """
    with ExitStack() as stack:
        if weights and is_adapter(weights) and not _is_as_trained(Adapter(weights, str(weights)), model):
            here = model.model_copy(update={"device": "cpu", "layout": "flat", "replay_routing": False})
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="espalier-start-")))
            save_policy(load_policy(here, checkpoint=weights), folder)
            weights = folder
        if weights and not is_adapter(weights):
            yield str(weights), None
        else:
            yield stack.enter_context(as_whole(model.name, model.revision)), weights


def _is_as_trained(adapter: Adapter, model: ModelSettings) -> bool:
    config, own = read_configs(model.name, model.revision)[0], adapter.config
    is_scaled_by_layer = own.get("rank_pattern") or own.get("alpha_pattern")
    return bool(
        model.lora
        and (own.get("r"), own.get("lora_alpha")) == (model.lora.rank, model.lora.alpha)
        and not (is_scaled_by_layer or other_options(adapter))
        and (config is config.get_text_config() or any(".language_model." in key for key in adapter.weights))
    )
