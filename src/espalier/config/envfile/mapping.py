"""From a run file's keys to a layer of the config."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from espalier.config.envfile.keys import KEYS, SCAFFOLDS
from espalier.config.envfile.model_facts import ModelFacts
from espalier.config.envfile.resolving import RunFile
from espalier.config.envfile.rules import rollout_gpus, uses_replay, wants_wandb
from espalier.config.files import Entry
from espalier.config.layers import Layer
from espalier.envs.coding.index import STARTER, task_folders
from espalier.sandbox.settings import cache_folder

Derived = dict[str, tuple[str, Any]]
"""For each config key, the run file's key that decides it, and its value."""


def config_layer(run: RunFile, facts: ModelFacts | None) -> Layer:
    """Without facts no file is read, and the number of steps is not worked out."""
    keys = KEYS[run.command].items()
    values: Derived = {
        key.target: (name, run[name]) for name, key in keys if key.target and run[name] is not None
    }
    by_command = {"train": _of_training, "eval": _of_eval, "select": _of_select}
    values = _shared(run) | by_command[run.command](run) | _of_engines(run, facts or ModelFacts()) | values
    if run.command == "select":
        values["env.sandbox.deadline"] = min(
            values["env.sandbox.deadline"],
            ("TRIAL_HARD_TIMEOUT_SEC", run["TRIAL_HARD_TIMEOUT_SEC"]),
            key=lambda pair: pair[1],
        )
    if run["USE_KL_LOSS"] is False:
        values["loss.kl"] = "USE_KL_LOSS", 0.0
    if run.command == "train" and facts is not None:
        steps = math.ceil(run["TOTAL_EPOCHS"] * len(task_folders(run["TRAIN_FILES"])) / run["TRAIN_BSZ"])
        values["run.steps"] = "TOTAL_EPOCHS", max(1, steps)
    layer = {}
    for target, (name, value) in values.items():
        given = run.entries.get(name, Entry(None, "the default"))
        layer[tuple(target.split("."))] = Entry(value, f"{given.place} ({name})", given.folder)
    return layer


def default_folder(run: RunFile, kind: str) -> Path:
    return Path(kind, run["PROJECT_NAME"], run["EXP_NAME"]).absolute()


def _shared(run: RunFile) -> Derived:
    is_cluster = run["BACKEND"] == "k8s"
    return {
        "env.name": ("SCAFFOLD", "coding"),
        "env.harness": ("SCAFFOLD", SCAFFOLDS.get(run["SCAFFOLD"], run["SCAFFOLD"])),
        "env.sandbox.backend": ("BACKEND", "kubernetes" if is_cluster else run["BACKEND"]),
        "env.sandbox.kubeconfig": ("K8S_KUBECONFIG", run["K8S_KUBECONFIG"] if is_cluster else None),
        "env.eval_agent_timeout": ("HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC", None),
        "rollout.top_k": ("TOP_K", run["TOP_K"] if run["TOP_K"] > 0 else None),
    }


def _of_engines(run: RunFile, facts: ModelFacts) -> Derived:
    """With one device and none of its keys set, vLLM is not needed."""
    asked = any(run[name] for name in ("GPU_MEM_UTIL", "VLLM_COMMAND", "EVAL_VLLM_EXTRA_ARGS"))
    engine = run["ROLLOUT_ENGINE"] or ("vllm" if asked or rollout_gpus(run) > 1 else "builtin")
    values: Derived = {"sampler.name": ("ROLLOUT_ENGINE", engine)}
    replicas = rollout_gpus(run) // run["GEN_TP"]
    if engine == "vllm":
        values["sampler.gpu_memory"] = "GPU_MEM_UTIL", 0.6 if run["TRAINING_MODE"] == "sync" else 0.85
    if engine == "vllm" and run.command == "eval":
        wanted = run["EVAL_ENABLE_EXPERT_PARALLEL"]
        values["sampler.expert_parallel"] = (
            "EVAL_ENABLE_EXPERT_PARALLEL",
            bool(facts.is_moe if wanted is None else wanted),
        )
        values["sampler.data_parallel"] = "NGPUS_PER_NODE", replicas
    if run.command == "train":
        learners, is_apart = run["N_NODES_TRAIN"] * run["NGPUS_PER_NODE"], run["N_NODES_ROLLOUT"] > 0
        values |= {
            "cluster.learners": ("N_NODES_TRAIN", learners),
            "cluster.samplers": ("GEN_TP", replicas if learners > 1 or is_apart else 0),
            "cluster.pools": ("N_NODES_ROLLOUT", "separate" if is_apart else "shared"),
            "cluster.address": ("NNODES", "auto" if run["NNODES"] > 1 else None),
            "rollout.staleness": ("STALENESS", run["STALENESS"] * (run["TRAINING_MODE"] == "async")),
            "model.replay_routing": ("ENABLE_R3", uses_replay(run, facts)),
        }
    return values


def _of_training(run: RunFile) -> Derived:
    window, is_gspo = run["MAX_PROMPT"] + run["MAX_RESP"], run["POLICY_LOSS_MODE"] == "gspo"
    credit = {"rloo": "leave_one_out", "ppo": "gae"}.get(run["ADV_ESTIMATOR"], run["ADV_ESTIMATOR"])
    by_episode = run["LOSS_AGG_MODE"] == "seq-mean-token-mean" if run["LOSS_AGG_MODE"] else is_gspo
    asked: Derived = {"run.wandb_project": ("PROJECT_NAME", run["PROJECT_NAME"])}
    if wants_wandb(run) and find_spec("wandb"):
        asked |= {
            "run.trackers": ("WANDB_MODE", ["wandb"]),
            "run.wandb_mode": ("WANDB_MODE", run["WANDB_MODE"]),
        }
    if run["ENABLE_ACTIVATION_OFFLOAD"]:  # Lego-RL offloads the other two by default
        asked["optim.offload"] = "ENABLE_ACTIVATION_OFFLOAD", ["activations", "optimizer", "reference"]
    return asked | {
        "rollout.context": ("MAX_RESP", window),
        "credit.name": ("ADV_ESTIMATOR", credit),
        "loss.name": ("POLICY_LOSS_MODE", "gspo" if is_gspo else "clipped"),
        "loss.average": ("LOSS_AGG_MODE", "episode" if by_episode else "token"),
        "optim.minibatches": ("TRAIN_MINI_BSZ", max(1, run["TRAIN_BSZ"] // run["TRAIN_MINI_BSZ"])),
        "optim.micro_batch_tokens": (
            "USE_DYNAMIC_BSZ",
            window // run["SP_SIZE"] if run["USE_DYNAMIC_BSZ"] else None,
        ),
        "run.save_every": ("TRAINER_SAVE_FREQ", max(0, run["TRAINER_SAVE_FREQ"])),
        "eval.every": ("TRAINER_TEST_FREQ", max(0, run["TRAINER_TEST_FREQ"])),
        "env.drop": ("TRAJ_FILTER_DROP_REASONS", run["TRAJ_FILTER_DROP_REASONS"]),
    }


def _of_eval(run: RunFile) -> Derived:
    name = run["DATASET_NAME"]
    return {
        "rollout.context": ("MAX_OUTPUT_TOKENS", run["MAX_INPUT_TOKENS"] + run["MAX_OUTPUT_TOKENS"]),
        "env.data": (
            "DATASET_NAME",
            STARTER if name == "starter" else str(cache_folder() / "tasks" / str(name)),
        ),
        "eval.results": ("EXP_NAME", str(default_folder(run, "results"))),
    }


def _of_select(run: RunFile) -> Derived:
    return {"rollout.context": ("MAX_RESP", run["MAX_PROMPT"] + run["MAX_RESP"])}
