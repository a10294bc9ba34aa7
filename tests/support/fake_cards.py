"""Stands in for CUDA IPC and NCCL with files, so that the rest of a direct transfer runs on a CPU.

`in_learner` changes our side. vLLM's workers import `Extension`, which changes theirs.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

CARD = "card-0"


def in_learner(patch, transport, folder):
    class Broadcaster:
        def __init__(self, device, size, timeout):
            self._folder, self._numbers = Path(tempfile.mkdtemp(dir=folder)), itertools.count()
            self.id = bytes(self._folder).ljust(128)

        def broadcast(self, packed):
            torch.save(packed, part := self._folder / "part")
            part.rename(self._folder / str(next(self._numbers)))

        connect = close = lambda self: None

    def share(packed):
        torch.save(packed, path := f"{tempfile.mkdtemp(dir=folder)}/packed")
        return path, *[None] * 6

    patch("espalier.workers.engines.choose_transport", lambda config, device: transport)
    patch("espalier.sample.vllm_transfer.Broadcaster", Broadcaster)
    patch("espalier.sample.vllm_transfer.share", share)
    for module in ("vllm", "vllm_transfer"):
        patch(f"espalier.sample.{module}.card_ids", lambda device, count=1: (CARD,) * count)


class Receiver:
    def __init__(self, unique_id, rank, world_size, device=None):
        assert 0 < rank < world_size
        self._folder, self._numbers = Path(os.fsdecode(unique_id.strip())), itertools.count()

    def broadcast(self, tensor, src):
        path = self._folder / str(next(self._numbers))
        while not path.exists():
            time.sleep(0.005)
        tensor.copy_(torch.load(path).view_as(tensor))

    def destroy(self):
        pass


class Extension:
    pass


if "vllm" in sys.modules:
    import torch.multiprocessing.reductions
    from vllm.distributed.weight_transfer import nccl_common, packed_tensor
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    def pack_again(self, layer, process=UnquantizedFusedMoEMethod.process_weights_after_loading):
        """The CPU build packs the experts for its kernel only at its start, and then misreads new ones."""
        self.moe_kernel = None
        process(self, layer)

    UnquantizedFusedMoEMethod.process_weights_after_loading = pack_again
    _STREAM = SimpleNamespace(synchronize=lambda: None)
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=CARD)
    torch.cuda.stream = lambda stream: torch.no_grad()
    torch.accelerator.synchronize, torch.accelerator.current_device_index = _STREAM.synchronize, lambda: 0
    torch.multiprocessing.reductions.rebuild_cuda_tensor = lambda path, *_: torch.load(path)
    nccl_common.uid_init_process_group = Receiver
    packed_tensor._get_streams = lambda device, count: [_STREAM] * count
