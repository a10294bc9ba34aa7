"""AdamW on fp32 master weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from espalier.base.errors import NonFiniteError
from espalier.learn.settings import OptimSettings
from espalier.model.parallel import ParallelContext, own_rows
from espalier.model.policy import Policy


class Optimizer:
    def __init__(self, policy: Policy, settings: OptimSettings) -> None:
        self._policy, self._max_norm = policy, settings.max_grad_norm
        self._is_offloaded = settings.offloads("optimizer")
        # Of a sharded weight, Adam sees only this process's rows.
        self._own = {name: _local(master) for name, master in policy.masters.items()}
        self._masters = list(self._own.values())
        self._adam = torch.optim.AdamW(
            self._masters, betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        parameters = dict(policy.lm.named_parameters())
        self._copies = [(parameters[n], m) for n, m in policy.masters.items() if parameters[n] is not m]
        for parameter, master in self._copies:
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))

    def step(self, rate: float) -> float:
        """Apply the gradient and return its norm. One that is not finite changes no weight."""
        norm = self._norm()
        if not norm.isfinite():
            self.drop_gradient()
            raise NonFiniteError("The gradient is not finite.")
        if self._max_norm is not None and norm > self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(self._masters, self._max_norm, norm)
        self._adam.param_groups[0]["lr"] = rate
        # First, so that weights which an interrupt leaves half changed are not saved as the last step's.
        self._policy.version += 1
        self._step_in_turns() if self._is_offloaded else self._adam.step()
        self.drop_gradient()
        with torch.no_grad():
            for parameter, master in self._copies:
                parameter.copy_(master)
        return float(norm)

    def drop_gradient(self) -> None:
        self._adam.zero_grad()
        self._policy.lm.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """Adam's moments for this process's rows."""
        own = self._own.items()
        return {f"{name}/{key}": t for name, one in own for key, t in self._adam.state.get(one, {}).items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._adam.state.clear()
        for label, tensor in state.items():
            name, _, key = label.rpartition("/")
            self._take(name, key, tensor)

    def save(self, path: Path) -> None:
        """Each of several processes writes its own rows, to a file with its number."""
        parallel, tensors = self._policy.parallel, self.state()
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path.with_stem(f"{path.stem}-{parallel.rank:05d}") if parallel.size > 1 else path)

    def load(self, path: Path) -> None:
        """Whatever the number of processes that saved it. Of the mapped files, it reads only its own rows."""
        files = [load_file(one) for one in sorted(path.parent.glob(f"{path.stem}*{path.suffix}"))]
        masters, weights = self._policy.masters, dict(self._policy.lm.named_parameters())
        self._adam.state.clear()
        # The first release loaded only the text half of some multimodal models, and froze none of the others.
        renamed = {name.replace(".language_model.", "."): name for name in weights}
        for label in {label for file in files for label in file}:
            name, _, key = label.rpartition("/")
            name, parts = renamed.get(name, name), [file[label] for file in files if label in file]
            if name in masters or name not in weights:
                self._take(name, key, _own_part(parts, self._policy.parallel))

    def _take(self, name: str, key: str, tensor: Tensor) -> None:
        own = self._own[name]
        self._adam.state[own][key] = tensor.to("cpu" if self._is_offloaded else own.device, copy=True)

    def _step_in_turns(self) -> None:
        """Adam's moments wait on the host, and visit the device one tensor at a time."""
        group, states = self._adam.param_groups[0], self._adam.state
        for master in (one for one in self._masters if one.grad is not None):
            at_rest = states[master]
            group["params"], states[master] = [master], {k: t.to(master.device) for k, t in at_rest.items()}
            try:
                self._adam.step()
                for key, tensor in states[master].items():
                    at_rest[key] = at_rest[key].copy_(tensor) if key in at_rest else tensor.cpu()
            finally:
                group["params"], states[master] = self._masters, at_rest

    def _norm(self) -> Tensor:
        parallel, counted = self._policy.parallel, []
        for name, own in self._own.items():
            master = self._policy.masters[name]
            if own is not master and master.grad is not None:
                own.grad = _local(master.grad)
            if own.grad is not None:
                counted.append(own.grad)
        norm = torch.nn.utils.get_total_norm(counted)
        return norm if parallel.size == 1 else norm.new_tensor(parallel.gather(float(norm))).norm()


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def _own_part(parts: Sequence[Tensor], parallel: ParallelContext) -> Tensor:
    """This process's rows of the tensor that the parts make, one after the other. A count is in each."""
    if not parts[0].dim():
        return parts[0]
    *starts, count = accumulate(map(len, parts), initial=0)
    rows, pairs = own_rows(count, parallel.rank, parallel.size), zip(parts, starts, strict=True)
    return torch.cat([part[max(0, rows.start - at) : max(0, rows.stop - at)] for part, at in pairs])


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in fp32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
