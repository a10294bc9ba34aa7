"""The preflight rules of a run file. They call no cluster and change nothing."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from espalier.config.envfile.keys import PATHS, SCAFFOLDS
from espalier.config.envfile.lines import SECRET
from espalier.config.envfile.model_facts import ModelFacts
from espalier.config.envfile.resolving import RunFile
from espalier.config.envfile.unused import answer_for
from espalier.envs.coding.harness import PRESETS

Status = Literal["OK", "WARN", "FATAL", "SKIP"]
_AGENT_NAMES = {"cc": "claude-code", "oc": "opencode"}


@dataclass(frozen=True)
class Finding:
    rule: str
    status: Status
    message: str = ""

    def __str__(self) -> str:
        return f"{self.status:<5} {self.rule}{': ' * bool(self.message)}{self.message}"


def judge(run: RunFile, facts: ModelFacts | None) -> list[Finding]:
    """Without facts, the rules that need files are skipped."""
    missing = ", ".join(run.missing)
    found = [_fatal("required keys", bool(missing), f"Set {missing}."), _paths(run, facts)]
    known = facts or ModelFacts()
    found += [*_of_model(run, facts), *_of_sandbox(run), *_of_serving(run, known)]
    if run.command == "train" and not {"NNODES", "N_NODES_TRAIN", "N_NODES_ROLLOUT"} & set(run.missing):
        found += [*_of_topology(run, known), *_of_training(run, known)]
    if run.command == "eval":
        is_wrong = (run["DATASET_PATH"] is None) == (run["DATASET_NAME"] is None)
        found.append(_fatal("dataset", is_wrong, "Set one of DATASET_PATH and DATASET_NAME."))
    return [*found, *_of_unused(run)]


def wants_wandb(run: RunFile) -> bool:
    return run["WANDB_MODE"] != "disabled" and bool(run["WANDB_MODE"] or os.environ.get(SECRET))


def uses_replay(run: RunFile, facts: ModelFacts) -> bool:
    return bool(facts.is_moe if run["ENABLE_R3"] is None else run["ENABLE_R3"])


def rollout_gpus(run: RunFile) -> int:
    nodes = run["N_NODES_ROLLOUT"] or run["N_NODES_TRAIN"] or run["VLLM_NNODES"] or 1
    return int(nodes * run["NGPUS_PER_NODE"])


def _fatal(rule: str, is_broken: bool | None, message: str, status: Status = "FATAL") -> Finding:
    """None is not known."""
    return (
        Finding(rule, status, message) if is_broken else Finding(rule, "SKIP" if is_broken is None else "OK")
    )


def _warn(rule: str, is_broken: bool | None, message: str) -> Finding:
    return _fatal(rule, is_broken, message, "WARN")


def _paths(run: RunFile, facts: ModelFacts | None) -> Finding:
    names = [name for name in PATHS if run[name] and (name != "K8S_KUBECONFIG" or run["BACKEND"] == "k8s")]
    absent = [
        f"{name}={part}"
        for name in names
        for part in run[name].split(",")
        if facts and Path(part).is_absolute() and not Path(part).exists()
    ]
    return _fatal(
        "paths", bool(absent) if facts else None, f"There is no {', '.join(absent)}. Check the path."
    )


def _of_unused(run: RunFile) -> Iterator[Finding]:
    """Values are not shown, as one may be a secret."""
    for name, entry in run.unused.items():
        answer = answer_for(name)
        assert answer is not None
        if answer.usual is None:
            yield Finding(name, "WARN", f"It is not used. {answer.advice}")
        else:
            is_usual = re.fullmatch(answer.usual, entry.value.strip(), re.IGNORECASE)
            message = f"{entry.place}: this value of {name} would have no effect. {answer.advice}"
            yield _fatal(name, not is_usual, message)


def _of_model(run: RunFile, facts: ModelFacts | None) -> Iterator[Finding]:
    parser, taught = run["TOOL_CALL_PARSER"], facts and facts.tool_format
    if parser is None:
        yield _warn("parser", True, "TOOL_CALL_PARSER is not set, so the chat template decides.")
    elif taught is None:
        yield _warn(
            "parser",
            True if facts else None,
            f"The chat template does not show that the model writes {parser}.",
        )
    else:
        message = f"The model's chat template teaches {taught}. Set TOOL_CALL_PARSER={taught}."
        yield _fatal("parser", parser != taught, message, "WARN" if run["SCAFFOLD"] == "oc" else "FATAL")
    yield _warn(
        "config.json",
        facts.is_moe is None if facts else None,
        "It cannot be read, so some rules are skipped.",
    )


def _of_sandbox(run: RunFile) -> Iterator[Finding]:
    scaffold, name, backend = run["SCAFFOLD"], run["HARBOR_AGENT_NAME"], run["BACKEND"]
    yield _warn(
        "scaffold", scaffold not in (*SCAFFOLDS, *PRESETS, None), f"{scaffold} is run as a shell command."
    )
    if scaffold in _AGENT_NAMES:
        yield _warn(
            "agent name", name not in (None, _AGENT_NAMES[scaffold]), f"{scaffold} does not run {name}."
        )
    else:
        message = "It would install OpenHands in a sandbox with no network. Remove HARBOR_AGENT_NAME."
        yield _fatal("agent name", scaffold in ("oh", "ohsdk") and name is not None, message)
    message = f"{scaffold} is mounted from the engine's machine, and must be installed there too."
    yield _warn("docker", backend == "docker" and scaffold in _AGENT_NAMES, message)
    is_unclear = bool(run["HARBOR_OPENSWE_IMAGE_REGISTRY"]) == bool(run["HARBOR_K8S_INLINE_BUILD"])
    message = "Set one of HARBOR_OPENSWE_IMAGE_REGISTRY and HARBOR_K8S_INLINE_BUILD."
    yield _fatal("images", backend == "k8s" and is_unclear, message)
    message = "Without HARBOR_NYDUS_MIRROR, every node pulls the images that tasks name from their source."
    yield _warn("mirror", backend == "k8s" and not run["HARBOR_NYDUS_MIRROR"], message)


def _of_serving(run: RunFile, facts: ModelFacts) -> Iterator[Finding]:
    size, heads, gpus = run["GEN_TP"], facts.kv_heads, rollout_gpus(run)
    message = f"GEN_TP={size} does not divide the model's {heads} KV heads. Set GEN_TP to a divisor."
    yield _fatal("GEN_TP and heads", None if heads is None else heads % size > 0, message)
    yield _fatal(
        "GEN_TP and GPUs", gpus % size > 0, f"GEN_TP={size} does not divide {gpus} GPUs. Change one."
    )
    if run.command == "select":
        message = f"GEN_TP x GEN_DP = {size} x {run['GEN_DP']} is more than the {gpus} GPUs. Lower one."
        yield _fatal("GEN_DP", gpus % size == 0 and size * run["GEN_DP"] > gpus, message)
    if run["EVAL_ENABLE_EXPERT_PARALLEL"]:
        message = "The model is dense. Set EVAL_ENABLE_EXPERT_PARALLEL=false."
        yield _fatal("expert parallel", None if facts.is_moe is None else not facts.is_moe, message)


def _of_topology(run: RunFile, facts: ModelFacts) -> Iterator[Finding]:
    nodes, train, rollout, size = (
        run[name] for name in ("NNODES", "N_NODES_TRAIN", "N_NODES_ROLLOUT", "SP_SIZE")
    )
    message = f"NNODES={nodes} is not N_NODES_TRAIN + N_NODES_ROLLOUT = {train} + {rollout}. Change one."
    yield _fatal("nodes", nodes != train + rollout, message)
    gpus = train * run["NGPUS_PER_NODE"]
    message = f"SP_SIZE={size} does not divide the {gpus} GPUs of {train} training nodes. Change one."
    yield _fatal("SP_SIZE", gpus % size > 0, message)
    message = "Async needs a pool for rollouts. Set N_NODES_ROLLOUT to 1 or more."
    yield _fatal("rollout pool", run["TRAINING_MODE"] == "async" and not rollout, message)
    is_tight = train == 1 and run["MAX_PROMPT"] + run["MAX_RESP"] >= 120_000
    message = (
        "For 35B weights at this window, Lego-RL reports a peak of 149 GB on one node, and 122 GB on two."
    )
    yield _warn("memory", None if facts.billions is None else is_tight and facts.billions >= 34, message)


def _of_training(run: RunFile, facts: ModelFacts) -> Iterator[Finding]:
    is_veomni = run["MODEL_ENGINE"] == "veomni"
    extras = [name for name in ("USE_FUSED_KERNELS", "ENABLE_ACTIVATION_OFFLOAD") if run[name]]
    yield _fatal(
        "veomni options", is_veomni and bool(extras), f"veomni fails with {', '.join(extras)}. Remove it."
    )
    yield _fatal("engine", is_veomni, "The veomni engine is not supported. Set MODEL_ENGINE=fsdp.")
    message = "USE_FUSED_KERNELS is not supported. Remove it: logits are made in chunks to save memory."
    yield _fatal("engine options", not is_veomni and bool(run["USE_FUSED_KERNELS"]), message)
    faults = {
        "the model is dense. Set ENABLE_R3=false": facts.is_moe is False,
        "this engine cannot replay. Set MODEL_ENGINE=fsdp": is_veomni,
        "FSDP replays only with SP_SIZE=1. Set that, or ENABLE_R3=false": run["SP_SIZE"] > 1,
    }
    fault = next((text for text, found in faults.items() if found and uses_replay(run, facts)), None)
    is_unknown = facts.is_moe is None and run["ENABLE_R3"] is not False
    yield _fatal("R3", bool(fault) or (None if is_unknown else False), f"R3 is on, but {fault}.")
    message = "Without R3, sampler and learner may route a token to different experts."
    yield _warn("MoE", facts.is_moe and not uses_replay(run, facts), message)
    batch, part = run["TRAIN_BSZ"], run["TRAIN_MINI_BSZ"]
    yield _fatal(
        "batch", batch % part > 0, f"TRAIN_MINI_BSZ={part} does not divide TRAIN_BSZ={batch}. Change one."
    )
    message = "A trial needs others to be compared with. Set N_RESP to 2 or more."
    yield _fatal("group", run["ADV_ESTIMATOR"] in ("grpo", "rloo") and run["N_RESP"] < 2, message)
    yield _warn(
        "scheduler", run["LR_SCHEDULER"] != "constant", "The rate falls to 0 by the end of TOTAL_EPOCHS."
    )
    message = "Validation gets no more time than training. Set HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC."
    yield _warn("validation timeout", not run["HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC"], message)
    message = "Over long trials a few take nearly all of the weight. Prefer token."
    yield _warn("ROLLOUT_IS", run["ROLLOUT_IS"] == "sequence", message)
    message = "No metrics go to Weights & Biases, as it is not installed. Run `pip install wandb`."
    yield _warn("wandb", wants_wandb(run) and not find_spec("wandb"), message)
