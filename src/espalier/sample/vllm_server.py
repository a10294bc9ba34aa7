"""A `vllm serve` process of our own. It listens on a socket file, and ends when this process does."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
import torch

from espalier.base.errors import EspalierError, InputError
from espalier.model.hardware import pick_device, pick_dtype
from espalier.model.settings import ModelSettings
from espalier.sample import vllm_worker
from espalier.sample.settings import SamplerSettings

BASE = "base"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Its input is a pipe from us, whose closing ends every process of the group.
_END_WITH_PARENT = 'exec 3<&0; (read line <&3; kill -9 0) & "$@" < /dev/null; kill -9 0'
_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause it and reload its weights
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
_EXTENSION = "espalier_vllm_worker"
_ON_ONE_NODE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class EngineLost(EspalierError):
    """It has ended, or does not answer."""


def serve_arguments(
    path: str,
    model: ModelSettings,
    settings: SamplerSettings,
    context: int | None,
    sleeps: bool = False,
    transport: str | None = None,
) -> list[str]:
    device = pick_device(model.device)
    options: dict[str, object] = {
        "served-model-name": BASE,
        "revision": model.revision if path == model.name else None,
        # Left to itself it may choose bf16, which would round away the updates of a learner in fp32.
        "dtype": str(pick_dtype(model.precision, device)).removeprefix("torch."),
        "logprobs-mode": "processed_logprobs",  # after constraints, temperature, top-k and top-p
        "generation-config": "vllm",  # or the model's own sampling defaults would apply
        "enable-prefix-caching": True,
        "structured-outputs-config": json.dumps({"backend": "guidance"}),  # llguidance, as the learner uses
        "language-model-only": True,  # or it would keep memory for images
        "enable-sleep-mode": sleeps and device.type == "cuda",  # a CPU's pauses, and keeps its memory
        "weight-transfer-config": transport and json.dumps({"backend": transport}),
        "max-model-len": context,
        "max-num-seqs": settings.max_rows,
        "gpu-memory-utilization": settings.gpu_memory,
        "tensor-parallel-size": settings.tensor_parallel,
        "enable-expert-parallel": settings.expert_parallel,
        "enable-return-routed-experts": model.replay_routing,
        "enable-lora": model.lora is not None,
        "worker-extension-cls": model.lora and f"{_EXTENSION}.{vllm_worker.Extension.__name__}",
        "max-lora-rank": model.lora
        and next((r for r in _LORA_RANKS if r >= model.lora.rank), model.lora.rank),
        "data-parallel-size": settings.data_parallel > 1 and settings.data_parallel,
    }
    rank = node_rank(settings)
    options["api-server-count"] = int(rank == 0)  # several would not all hear of a new adapter
    if settings.nodes > 1:
        local = settings.data_parallel // settings.nodes
        options |= {"data-parallel-size-local": local, "data-parallel-address": settings.head_host}
        options |= {"headless": rank > 0, "data-parallel-start-rank": rank * local}
    flags = ([f"--{name}", *[str(value)] * (value is not True)] for name, value in options.items() if value)
    return [path, *(word for flag in flags for word in flag), *shlex.split(settings.extra_args)]


def serve_variables(model: ModelSettings, transport: str | None) -> dict[str, str]:
    variables = {}
    if transport == "ipc":  # the handles are pickled. Only this user can reach the socket.
        variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    if first := pick_device(model.device).index:  # vLLM starts from the first GPU that it sees
        numbers = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(
            map(str, range(torch.cuda.device_count()))
        )
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(numbers.split(",")[first:])
    return variables


def node_rank(settings: SamplerSettings) -> int:
    """0 on the machine that has the address `head_host`."""
    if settings.nodes == 1:
        return 0
    with contextlib.suppress(OSError), socket.socket() as trial:
        trial.bind((settings.head_host or "", 0))
        return 0
    if settings.node_rank is None and settings.nodes > 2:
        raise InputError(
            f"This is not {settings.head_host}. Set sampler.node_rank from 1 to {settings.nodes - 1}."
        )
    return settings.node_rank or 1


def find_command(settings: SamplerSettings) -> list[str]:
    if (found := settings.program()) is None:
        raise InputError(
            f"sampler.command={settings.command}: there is no such program. Install vLLM 0.32, in a "
            "virtual environment of its own if need be, and name its `vllm serve` there."
        )
    return [found, *shlex.split(settings.command)[1:]]


def _search_paths(program: str, modules: str) -> dict[str, str]:
    """vLLM compiles kernels with programs of its own environment, such as ninja."""
    real = Path(program).resolve().parent
    programs = real if (real.parent / "pyvenv.cfg").is_file() else Path(program).absolute().parent
    return {
        name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
        for name, folder in {"PATH": programs, "PYTHONPATH": modules}.items()
    }


class Server:
    def __init__(
        self, arguments: Sequence[str], settings: SamplerSettings, variables: Mapping[str, str]
    ) -> None:
        self._settings, command, self.id = settings, find_command(settings), uuid.uuid4().hex
        self._folder = tempfile.TemporaryDirectory(prefix="espalier-vllm-")
        address, self._log = f"{self._folder.name}/socket", Path(self._folder.name, "log")
        shutil.copyfile(vllm_worker.__file__, Path(self._folder.name, f"{_EXTENSION}.py"))
        variables = {**_VARIABLES, **variables, **_search_paths(command[0], self._folder.name)}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _END_WITH_PARENT, "sh", *command, *arguments, "--uds", address],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**(_ON_ONE_NODE if settings.nodes == 1 else {}), **os.environ, **variables},
                start_new_session=True,
            )
        transport = httpx.AsyncHTTPTransport(uds=address, limits=httpx.Limits(max_keepalive_connections=0))
        self._client = httpx.AsyncClient(
            transport=transport, base_url="http://vllm", timeout=settings.timeout
        )

    async def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._settings.timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if (await self._client.get("/health", timeout=10)).is_success:
                    return
            await asyncio.sleep(0.2)
        how = (
            f"within sampler.timeout={self._settings.timeout:g}" if self._process.poll() is None else "at all"
        )
        raise EspalierError(
            f"vLLM (sampler.command={self._settings.command}) did not start {how}: {self._complaint()}\n"
            "To do without it, set sampler.name=builtin."
        )

    async def post(
        self, route: str, body: Mapping[str, Any] | None = None, rank: int | None = None
    ) -> httpx.Response:
        """`rank` is the data-parallel replica that is to answer."""
        is_pinned = rank is not None and self._settings.data_parallel > 1
        headers = {"X-data-parallel-rank": str(rank)} if is_pinned else {}
        return await self._request("POST", route, json=body or {}, headers=headers)

    async def get(self, route: str) -> httpx.Response:
        return await self._request("GET", route)

    async def _request(self, method: str, route: str, **options: Any) -> httpx.Response:
        try:
            response = await self._client.request(method, route, **options)
        except httpx.TransportError as error:
            raise EngineLost(f"vLLM is lost ({type(error).__name__}): {self._complaint()}") from None
        if not response.is_success:
            kind = EngineLost if response.is_server_error else EspalierError
            raise kind(f"vLLM refused {route} with status {response.status_code}: {response.text[:300]}")
        return response

    def wait(self) -> str:
        """Until it ends. Returns its last complaint."""
        self._process.wait()
        return self._complaint()

    def close(self) -> None:
        with self._process:  # closes its input
            pass
        self._folder.cleanup()

    def _complaint(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
        errors = [
            line for line in lines if re.search(r"[Ee]rror[:,] ", line) and "See root cause" not in line
        ]
        return (errors or lines or ["it said nothing"])[-1].strip()[:400]
