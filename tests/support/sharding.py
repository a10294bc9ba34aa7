"""Work that is done by one learner and then by four, whose results `test_sharding.py` compares.

One process does it alone, which also imports all that it needs, and then forks the four.
"""

import gc
import os
import shutil
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_parameter_registration_hook

from espalier.config.model import load_config
from espalier.learn.learner import Learner
from espalier.learn.losses import Clipped, Gspo
from espalier.learn.settings import OptimSettings
from espalier.learn.shard_loading import Sharded
from espalier.model.decoding import Decoding
from espalier.model.load import load_policy
from espalier.model.save import save_policy, whole_tensors
from espalier.model.settings import ModelSettings
from espalier.rundir.checkpoints import save_whole
from espalier.workers.learners import Learners, plan_together
from espalier.workers.policies import Policies

from support.models import tiny_model, tiny_policy
from support.runs import tiny_config
from support.trees import random_advantages, random_decisions

LEARNERS = 4
_LOWEST = {"freeze": ["embeddings", "*.layers.0.*"]}
_RECOMPUTED = {"checkpointing": True}
GRADIENTS = {
    "tied, in minibatches": {"optim": {"minibatches": 3}},
    "untied, and most have no rows": {"architecture": "qwen2", "count": 1},
    "the output layer alone": {"architecture": "qwen2", "model": {"freeze": ["model.*"]}},
    "split passes with a window": {"architecture": "sliding", "width": 2},
    "split passes of one reply with sinks": {"architecture": "gpt-oss", "width": 4, "count": 1},
    "LoRA up to the output, and its reference": {
        "model": {"lora": {"rank": 2, "targets": ["v_proj", "lm_head"]}},
        "loss": Clipped(kl=0.5),
    },
    "experts": {
        "architecture": "experts",
        "model": {"replay_routing": True},
        "loss": Gspo(average="episode"),
        "optim": {"epochs": 2},
        "count": 4,
    },
    "flat rows": {"architecture": "recurrent", "count": 3},
    "states, beside a tower": {"architecture": "gated-delta-vision", "count": 2},
    "split passes with states": {"architecture": "hybrid", "width": 2, "optim": _RECOMPUTED, "count": 4},
    "frozen states": {"architecture": "hybrid", "model": _LOWEST, "count": 4},
    "bf16": {"model": {"precision": "bf16"}},
}


def gradients(folder, architecture="llama", count=8, width=1, model=(), optim=(), loss=None):
    learner, policy = _learner(architecture, width, model, optim, loss)
    return _step(learner, policy, count)


def despite_memory(folder, width=1, optim=()):
    """In each step some learners run out once, each time in another place."""
    learner, policy = _learner("qwen2", width, (), optim, None)
    lower, upper = (layer.mlp for layer in policy.lm.model.layers)
    faults = {  # on which learners, at which call, where, and whether in a pass with a gradient
        "forward": ([1], 2, upper.register_forward_hook, True),
        "loss": ([2], 1, policy.lm.lm_head.register_forward_hook, True),
        "backward, on two": ([0, 3], 2, lower.register_full_backward_pre_hook, False),
        "without gradient": ([0, 1, 2], 1, lower.register_forward_hook, False),
    }
    found = {}
    for name, (ranks, call, register, has_gradient) in faults.items():
        is_hit = dist.is_initialized() and dist.get_rank() in ranks
        learner.max_tokens = 17
        with register(partial(_allocate, iter([0] * (call - 1) + [2**60 * is_hit]), has_gradient)):
            found[name] = _step(learner, policy, 8, longest=18) | {"tokens": learner.max_tokens}
    return found


def _allocate(sizes, has_gradient, *_):
    if torch.is_grad_enabled() == has_gradient:
        torch.empty(next(sizes, 0), dtype=torch.uint8)


def memory(folder):
    """The bytes of all tensors that exist, with a gradient and Adam's moments, and at most while loading."""
    tiny_model("experts")
    arrived, loading = {}, []

    def note(module, name, weight):
        arrived[weight] = None
        loading.append(sum(one.untyped_storage().nbytes() for one in arrived if not one.is_meta))

    gc.collect()
    gc.freeze()  # hides all that is older
    with register_module_parameter_registration_hook(note):
        learner, policy = _learner("experts", 1, (), (), None)
    arrived.clear()
    held = []
    learner.optimizer._adam.register_step_post_hook(lambda *_: held.append(_bytes_of_tensors()))
    _step(learner, policy, 4, keeps_gradients=False)
    return {"trained": held[0], "weights": policy.lm.num_parameters(), "loading": loading}


def learners(folder):
    """All that a run asks of its learners, who go on from a checkpoint of the first release."""
    if not dist.is_initialized():
        _write_checkpoint_of_two(folder / "start")
    own = _learners(folder / "start")
    advantages, places = _share(own._policies.main.parallel, 6, 9)
    decisions, pairs = list(advantages), {"any_turn": [((5, 6), [7, 8]), ((9,), [6]), ((5, 6), [5])]}
    penalties, figures = own.kl_penalties(decisions)
    compared = own.compare_with_teacher(decisions, ["Say a."] * len(decisions))
    logprobs = own.logprobs(decisions)
    found = {
        "replies": {
            place: [logprobs[number], penalties[number], *compared[number]]
            for number, place in enumerate(places.values())
        },
        "metrics": figures | _comparable(own.step(advantages, {}, 1e-3, 1, None, list(places.values()))),
        "information": own.information(pairs, {}),
        "state": own.state(),
    }
    own.save(folder / ("four" if dist.is_initialized() else "one"))
    return found


def other_files(folder):
    """An adapter as the model, and files that hold both of a tied pair."""
    if not dist.is_initialized():
        _leave_zero(adapted := tiny_policy(lora=True))
        save_policy(adapted, folder / "adapter")
        weights = load_file(Path(tiny_model(), "model.safetensors"))
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        save_file(weights, shutil.copytree(tiny_model(), folder / "both") / "model.safetensors")
    policies = {name: _load(str(folder / name), 1, {}) for name in ("adapter", "both")}
    return {name: dict(whole_tensors(policy.masters, None)) for name, policy in policies.items()}


def plan(folder):
    """The third has the least memory."""
    count, rank = (LEARNERS, dist.get_rank()) if dist.is_initialized() else (1, 0)
    config = load_config(tiny_config(cluster__learners=count, run__memory_gb=1.5 if rank == 2 else 99))
    return plan_together(config, None).memory


WORK = {
    "plan": plan,
    "memory": memory,
    **{name: partial(gradients, **case) for name, case in GRADIENTS.items()},
    "out of memory": despite_memory,
    "out of memory in split passes": partial(despite_memory, width=2, optim=_RECOMPUTED),
    "learners": learners,
    "other files": other_files,
}


def _load(name, width, model):
    settings = ModelSettings(name=name, **{"precision": "fp32", "device": "cpu", **dict(model)})
    return load_policy(settings, trainable=True, placement=Sharded(width) if dist.is_initialized() else None)


def _leave_zero(policy):
    for weight in (weight for name, weight in policy.masters.items() if "lora_B" in name):
        weight.detach().add_(0.05)


def _learner(architecture, width, model, optim, loss):
    _leave_zero(policy := _load(tiny_model(architecture), width, model))
    loss = loss or Clipped(entropy=0.1)
    return Learner(policy, loss, OptimSettings(**dict(optim)), Decoding(), max_tokens=16 // width), policy


def _share(parallel, count, longest):
    """Of episodes with two replies. Their shares are uneven."""
    own, places = {}, {}
    for place, (decision, advantage) in enumerate(
        random_advantages(random_decisions(3, count, longest)).items()
    ):
        decision.id, decision.logprobs = f"{place // 2}/{place}", [-4.0] * len(decision.tokens)
        if place // 2 % (parallel.size // parallel.width) == parallel.rank // parallel.width:
            own[decision], places[decision] = advantage, place
    return own, places


def _step(learner, policy, count, longest=9, keeps_gradients=True):
    """It changes no weight."""
    (advantages, places), found, step = _share(policy.parallel, count, longest), [], learner.optimizer.step

    def note(rate):
        whole = whole_tensors({name: weight.grad for name, weight in policy.masters.items()}, None)
        found.append(torch.cat([gradient.flatten() for _, gradient in whole]) if keeps_gradients else None)
        return step(rate)

    learner.optimizer.step = note
    metrics = learner.step(advantages, 0.0, None, {d: 0.5 ** (n % 3) for d, n in places.items()}, places)
    del learner.optimizer.step
    return {"gradients": found, "metrics": _comparable(metrics)}


def _comparable(metrics):
    """Without what depends on how the work is shared."""
    return {k: float(v) for k, v in metrics.items() if k not in ("tokens/learner", "peak_memory_gb")}


def _bytes_of_tensors():
    tensors = (
        getattr(one, "_local_tensor", one) for one in gc.get_objects() if isinstance(one, torch.Tensor)
    )
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


def _learners(checkpoint):
    changes = {"teacher.name": "self", "teacher.context": "Say a.", "teacher.update_rate": 0.5}
    changes |= {"loss.kl": 0.1, "loss.kl_target": 0.01, "optim.minibatch_size": 3, "diagnostics.kl": True}
    changes |= {"optim.offload": ["reference", "optimizer", "activations"], "optim.checkpointing": True}
    config = load_config(tiny_config() | changes)
    policies = Policies(config, trainable=True, checkpoint=checkpoint, sharded=dist.is_initialized())
    return Learners(config, policies, 16, checkpoint)


def _write_checkpoint_of_two(folder):
    """Its learners sharded only the layers, and the first one wrote the moments of all else whole."""
    own = _learners(None)
    own.step(_share(own._policies.main.parallel, 4, 9)[0], {}, 1e-3, 1, None)
    save_whole(folder, own.save, own.state())
    files = [{}, {}]
    for label, moment in load_file(shutil.move(folder / "optimizer.state", folder.parent)).items():
        halves = moment.chunk(2) if moment.dim() else [moment] * 2
        for file, part in zip(files, halves if ".layers." in label else [moment], strict=False):
            file[label] = part.clone()
    for rank, file in enumerate(files):
        save_file(file, folder / f"optimizer-{rank:05d}.state")


def _do_all(folder, name):
    torch.save({key: work(folder) for key, work in WORK.items()}, folder / f"{name}.pt")


def main(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    _do_all(folder, "alone")
    for rank in range(LEARNERS):
        if not os.fork():
            try:
                dist.init_process_group(
                    "gloo", f"file://{folder}/meeting", timedelta(minutes=2), LEARNERS, rank
                )
                _do_all(folder, rank)
                dist.barrier()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    return sum(os.wait()[1] != 0 for _ in range(LEARNERS))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
