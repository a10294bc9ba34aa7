"""From a policy to a folder that transformers or peft loads."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from espalier.model.adapters import PREFIX
from espalier.model.policy import Policy
from espalier.model.source import GENERATION_CONFIG, save_model
from espalier.model.source_errors import quiet


def save_policy(policy: Policy, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Unless a `dtype` is given, trained weights are saved in fp32, where small updates survive."""
    needed = {
        name: own for name, own in policy.lm.named_parameters() if policy.adapter is None or "lora_" in name
    }
    if (masters := gathered(policy, needed | policy.masters, dtype)) is None:
        return
    with quiet(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        if policy.adapter is not None:
            state = {f"{PREFIX}{name}": master for name, master in masters.items()}
            policy.adapter.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
            (folder / "README.md").unlink(missing_ok=True)  # an empty form
            policy.lm.generation_config.to_json_file(folder / GENERATION_CONFIG)
        else:
            names = {parameter: name for name, parameter in policy.lm.named_parameters()}
            state = {
                name: masters.get(names.get(one, ""), one).detach()
                for name, one in policy.lm.state_dict(keep_vars=True).items()
            }
            save_model(policy.lm, folder, state_dict=state)
            policy.lm.config.dtype = torch.float32
            policy.lm.config.save_pretrained(folder)
    policy.tokenizer.save_pretrained(folder)


def whole_tensors(weights: Mapping[str, Tensor], dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """One at a time, on the device. Sharded learners must all ask for every one, and all get it."""
    for name, weight in weights.items():
        own: Any = weight.detach().to(dtype or weight.dtype)
        yield name, own.full_tensor() if hasattr(own, "full_tensor") else own


def gathered(
    policy: Policy, weights: Mapping[str, Tensor], dtype: torch.dtype | None
) -> dict[str, Tensor] | None:
    """Whole tensors, for the first of the learners alone. All of them must call it."""
    is_first = policy.parallel.rank == 0
    whole = {name: tensor.cpu() for name, tensor in whole_tensors(weights, dtype) if is_first}
    return whole if is_first else None
