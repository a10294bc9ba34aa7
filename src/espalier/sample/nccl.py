"""The sender of an NCCL broadcast to vLLM's workers.

They are outside torch.distributed, and vLLM's own client may be in another environment.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from espalier.base.threads import start_thread

_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


_SIGNATURES: dict[str, list[Any]] = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclCommAbort": [c_void_p],
}


class Broadcaster:
    """Rank 0 of `size`. The others join with its `id`."""

    def __init__(self, device: torch.device, size: int, timeout: float) -> None:
        self._device, self._size, self._timeout = device, size, timeout
        self._library = ctypes.CDLL("libnccl.so.2")  # the one that torch has loaded
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._id, self._communicator = _UniqueId(), c_void_p()
        self._call("ncclGetUniqueId", byref(self._id))
        self.id = bytes(self._id)

    def connect(self) -> None:
        def join(stream: int) -> None:
            self._call("ncclCommInitRank", byref(self._communicator), self._size, self._id, 0)
            place = greeting.data_ptr()  # vLLM's workers begin with this sum
            self._call("ncclAllReduce", place, place, 1, _FLOAT32, _SUM, self._communicator, stream)

        greeting = torch.zeros(1, device=self._device)
        self._finish(join, self._timeout)

    def broadcast(self, packed: Tensor) -> None:
        place = packed.data_ptr()
        arguments = place, place, packed.nbytes, _UINT8, 0, self._communicator
        torch.cuda.synchronize(self._device)  # it is sent from another stream than the one that wrote it
        self._finish(lambda stream: self._call("ncclBroadcast", *arguments, stream), self._timeout)

    def close(self) -> None:
        communicator, self._communicator = self._communicator, c_void_p()
        if communicator:
            with suppress(RuntimeError, TimeoutError):
                self._finish(lambda _: self._call("ncclCommAbort", communicator), 10)

    def _finish(self, work: Callable[[int], None], timeout: float) -> None:
        """In a thread and a stream of its own, as NCCL would wait for a lost peer for ever."""

        def run() -> None:
            with torch.cuda.device(self._device):
                work((stream := torch.cuda.Stream()).cuda_stream)
                stream.synchronize()

        try:
            start_thread(run).result(timeout)
        except TimeoutError:
            self.close()
            raise TimeoutError(f"NCCL did not finish in {timeout:g} s") from None

    def _call(self, name: str, *arguments: object) -> None:
        (function := self._library[name]).argtypes = _SIGNATURES[name]
        if code := function(*arguments):
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(code).decode()}")
