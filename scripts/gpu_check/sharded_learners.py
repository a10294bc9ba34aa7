"""Sharded learners: over NCCL on up to four GPUs, or two on a CPU. One GPU runs FSDP2, but no exchange."""

import json
import os

import torch
import torch.distributed as dist
from checks import _SLACK, Bench, Figures, _norm, _tree

from espalier.learn.gradient import Update
from espalier.learn.learner import Learner
from espalier.learn.losses import Clipped
from espalier.learn.settings import OptimSettings
from espalier.learn.shard_loading import Sharded
from espalier.model.decoding import Decoding
from espalier.model.load import load_policy
from espalier.model.save import whole_tensors
from espalier.model.settings import ModelSettings

from support.trees import gradient, random_advantages


def sharded_learners(bench: Bench) -> Figures:
    """The last one runs out of memory in its first backward pass, so all must try again."""
    count = bench.size(min(4, torch.cuda.device_count()), 2)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(
        _learner, (count, bench), count, start_method=bench.size("spawn", "fork")
    )
    return json.loads((bench.folder / "sharded.json").read_text())


def _learner(rank: int, count: int, bench: Bench) -> None:
    if bench.device == "cuda":
        torch.cuda.set_device(rank)
    meeting, tokens = f"file://{bench.folder}/meeting", bench.size(2048, 64)
    dist.init_process_group(bench.size("nccl", "gloo"), meeting, world_size=count, rank=rank)
    settings = ModelSettings(**bench.model_settings("trie", "bf16"))
    policy = load_policy(settings, trainable=True, placement=Sharded())
    learner = Learner(policy, Clipped(), OptimSettings(), Decoding(), max_tokens=2 * tokens)
    sizes = iter([2**60 * (rank == count - 1)])

    def allocate(*_: object) -> None:
        torch.empty(next(sizes, 0), dtype=torch.uint8, device=policy.device)

    policy.lm.model.layers[0].mlp.register_full_backward_pre_hook(allocate)
    advantages = random_advantages(_tree(bench))
    own = dict(list(advantages.items())[rank::count])
    learner.gradient(Update(own, list(own)))
    whole = whole_tensors({name: weight.grad for name, weight in policy.masters.items()}, None)
    found = torch.cat([one.flatten().cpu() for _, one in whole])
    dist.destroy_process_group()
    if rank:
        return
    exact, alone = (
        torch.cat([one.flatten().cpu() for one in gradient(model, advantages, max_tokens=tokens)[1].values()])
        for model in (bench.policy("trie", precision, trainable=True) for precision in ("fp32", "bf16"))
    )
    error, rounding = (_norm(one - exact) / _norm(exact) for one in (found, alone))
    held = sum(weight.to_local().numel() for weight in policy.masters.values()) / len(exact)
    figures = {"learners": count, "gradient_error": error, "error_alone": rounding, "share_held": held}
    passed = error <= _SLACK * rounding and held < 1.05 / count and learner.max_tokens == tokens
    (bench.folder / "sharded.json").write_text(json.dumps(figures | {"passed": passed}))
