"""The keys of a run file: their types and defaults, and the config key that each one sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from espalier.base.settings import Count, Positive

Command = Literal["train", "eval", "select"]
REQUIRED = object()
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Key:
    kind: Any
    default: Any = None
    """One for every command, or a mapping by command."""
    target: str | None = None
    """The config key that takes its value as it is. Without one, `mapping.py` works out what it sets."""
    off: Any = None
    """What an empty value means, for a feature that is not text or a switch. Others keep their default."""

    def default_for(self, command: Command) -> Any:
        return self.default.get(command) if isinstance(self.default, Mapping) else self.default


_SHARED = {
    "PROJECT_NAME": Key(str, REQUIRED),
    "EXP_NAME": Key(str, REQUIRED),
    "MODEL_PATH": Key(str, REQUIRED, "model.name"),
    "TOOL_CALL_PARSER": Key(
        Literal["hermes", "qwen3_coder"], {"train": REQUIRED, "eval": "hermes"}, "chat.tool_format"
    ),
    "SCAFFOLD": Key(str, REQUIRED),
    "BACKEND": Key(Literal["k8s", "docker", "bubblewrap"], REQUIRED),
    "NGPUS_PER_NODE": Key(Positive, 8),
    "GEN_TP": Key(Positive, 4, "sampler.tensor_parallel"),
    "GPU_MEM_UTIL": Key(Annotated[float, Field(gt=0, le=1)], None, "sampler.gpu_memory"),
    "ROLLOUT_ENGINE": Key(Literal["vllm", "builtin"]),
    "VLLM_COMMAND": Key(str, None, "sampler.command"),
    "TOP_P": Key(Amount, 1.0, "rollout.top_p"),
    "TOP_K": Key(int, -1),
    "N_CONCURRENT": Key(Positive, {"train": 32, "eval": 16, "select": 80}, "rollout.concurrency"),
    "HARBOR_AGENT_NAME": Key(str),
    "HARBOR_AGENT_MAX_ITERATIONS": Key(Positive, 200, "rollout.max_turns"),
    "HARBOR_MAX_RETRIES": Key(Count, 2, "env.retries", off=0),
    "HARBOR_MAX_CONSECUTIVE_NO_TOOL": Key(Count, 3, "env.max_no_tool", off=0),
    "HARBOR_AGENT_MAX_TIMEOUT_SEC": Key(Amount, 2400, "env.agent_timeout"),
    "K8S_POD_STARTUP_TIMEOUT": Key(Amount, 1200, "env.sandbox.start_timeout"),
    "K8S_POD_ACTIVE_DEADLINE_SECONDS": Key(Amount, 6000, "env.sandbox.deadline"),
    "MODEL_ROOT": Key(str),
    "K8S_KUBECONFIG": Key(str, "~/.kube/config"),
    "K8S_NAMESPACE": Key(str, "default", "env.sandbox.namespace"),
    "DOCKER_HOST": Key(str, None, "env.sandbox.docker_host"),
    "HARBOR_OPENSWE_IMAGE_REGISTRY": Key(str, None, "env.sandbox.registry"),
    "HARBOR_K8S_INLINE_BUILD": Key(bool, False, "env.sandbox.inline_build"),
    "HARBOR_NYDUS_MIRROR": Key(str, None, "env.sandbox.mirror"),
    "HARBOR_HOSTPATH_MOUNTS": Key(str, None, "env.sandbox.mounts"),
    "HARBOR_NETADMIN_IMAGE": Key(str, None, "env.sandbox.firewall_image"),
    "HARNESS_HOME": Key(str, None, "env.harness_home"),
}
_WINDOW = {
    "MAX_PROMPT": Key(Positive, 30_000),
    "MAX_RESP": Key(Positive, 170_000, "rollout.max_tokens"),
    "TEMPERATURE": Key(Amount, 1.0, "rollout.temperature"),
}
_TRAIN = {
    "TRAINING_MODE": Key(Literal["sync", "async"], REQUIRED),
    "MODEL_ENGINE": Key(Literal["fsdp", "veomni"], REQUIRED),
    "TRAIN_FILES": Key(str, REQUIRED, "env.data"),
    "VAL_FILES": Key(str, REQUIRED, "eval.data"),
    "TOTAL_EPOCHS": Key(Positive, REQUIRED),
    "NNODES": Key(Positive, REQUIRED),
    "N_NODES_TRAIN": Key(Positive, REQUIRED),
    "N_NODES_ROLLOUT": Key(Count, REQUIRED),
    "RAY_ADDRESS": Key(str, None, "cluster.address"),
    "SP_SIZE": Key(Positive, 8, "cluster.sequence_parallel"),
    "TRAIN_BSZ": Key(Positive, 64, "rollout.problems"),
    "TRAIN_MINI_BSZ": Key(Positive, 64),
    "N_RESP": Key(Positive, 8, "rollout.group_size"),
    "ROLLOUT_MAX_MODEL_LEN": Key(Positive, None, "rollout.context"),
    "USE_DYNAMIC_BSZ": Key(bool, True),
    "ACTOR_PPO_MAX_TOKEN_LEN_PER_GPU": Key(Positive, None, "optim.micro_batch_tokens"),
    "ENABLE_GRADIENT_CHECKPOINTING": Key(bool, True, "optim.checkpointing"),
    "USE_FUSED_KERNELS": Key(bool, False),
    "ENABLE_ACTIVATION_OFFLOAD": Key(bool, False),
    "ADV_ESTIMATOR": Key(Literal["grpo", "rloo", "ppo", "gae"], "grpo"),
    "POLICY_LOSS_MODE": Key(Literal["gspo", "vanilla", "ppo"], "gspo"),
    "CLIP_LOW": Key(Amount, None, "loss.clip_low"),
    "CLIP_HIGH": Key(Amount, None, "loss.clip_high"),
    "KL_LOSS_COEF": Key(Amount, 0.001, "loss.kl", off=0.0),
    "USE_KL_LOSS": Key(bool, True),
    "ENTROPY_COEFF": Key(Amount, None, "loss.entropy"),
    "LOSS_AGG_MODE": Key(Literal["token-mean", "seq-mean-token-mean"]),
    "ACTOR_LR": Key(Amount, 1e-6, "optim.lr"),
    "LR_SCHEDULER": Key(Literal["constant", "linear", "cosine"], "constant", "optim.schedule"),
    "VAL_TEMPERATURE": Key(Amount, 0.7, "eval.temperature"),
    "VAL_N": Key(Positive, None, "eval.samples"),
    "WANDB_MODE": Key(Literal["online", "offline", "disabled"]),
    "TRAINER_SAVE_FREQ": Key(int, 10, off=0),
    "TRAINER_TEST_FREQ": Key(int, 10, off=0),
    "TRAINER_VAL_BEFORE_TRAIN": Key(bool, True, "eval.before"),
    "STALENESS": Key(Amount, 1.0, off=0.0),
    "PARTIAL_ROLLOUT": Key(bool, True, "rollout.partial"),
    "ROLLOUT_IS": Key(Literal["token", "sequence", "off"], None, "loss.correction"),
    "ROLLOUT_IS_THRESHOLD": Key(Amount, 2.0, "loss.correction_cap"),
    "ENABLE_R3": Key(bool),
    "TRAJ_FILTER_DROP_REASONS": Key(str, "env_setup_failed"),
    "HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC": Key(Amount, 4800, "env.eval_agent_timeout"),
}
_EVAL = {
    "DATASET_PATH": Key(str, None, "env.data"),
    "DATASET_NAME": Key(str),
    "N_TASKS": Key(Positive, None, "eval.episodes"),
    "RESULTS_DIR": Key(str, None, "eval.results"),
    "EVAL_TEMPERATURE": Key(Amount, 0.7, "eval.temperature"),
    "MAX_INPUT_TOKENS": Key(Positive, 40_000, "rollout.max_prompt_tokens"),
    "MAX_OUTPUT_TOKENS": Key(Positive, 91_072, "rollout.max_tokens"),
    "MAX_MODEL_LEN": Key(Positive, None, "rollout.context"),
    "EVAL_ENABLE_EXPERT_PARALLEL": Key(bool),
    "EVAL_VLLM_EXTRA_ARGS": Key(str, None, "sampler.extra_args"),
}
_SELECT = {
    "INDEX_FILE": Key(str, REQUIRED, "env.data"),
    "RESULTS_DIR": Key(str, REQUIRED, "eval.results"),
    "OUTPUT_INDEX": Key(str, REQUIRED, "select.out"),
    "INSTANCES_FILE": Key(str, None, "select.instances"),
    "N_TRIALS": Key(Positive, 4, "select.trials"),
    "TRIAL_HARD_TIMEOUT_SEC": Key(Amount, 4500),
    "VLLM_MAX_MODEL_LEN": Key(Positive, None, "rollout.context"),
    "GEN_DP": Key(Positive, 1, "sampler.data_parallel"),
    "VLLM_NNODES": Key(Positive, 1, "sampler.nodes"),
    "VLLM_HEAD_HOST": Key(str, None, "sampler.head_host"),
    "VLLM_NODE_RANK": Key(Positive, None, "sampler.node_rank"),
}
KEYS: dict[Command, dict[str, Key]] = {
    "train": _SHARED | _WINDOW | _TRAIN,
    "eval": _SHARED | _EVAL,
    "select": _SHARED | _WINDOW | _SELECT,
}
KNOWN = {name for keys in KEYS.values() for name in keys}
_SPELLINGS = {
    "EXP_NAME": "EXP_TAG TRAINER_EXPERIMENT_NAME",
    "PROJECT_NAME": "TRAINER_PROJECT_NAME",
    "TOOL_CALL_PARSER": "TOOL_PARSER",
    "TRAINING_MODE": "TRAIN_MODE",
    "MODEL_ENGINE": "ENGINE",
    "TRAIN_FILES": "TRAIN_INDEX",
    "VAL_FILES": "VAL_INDEX",
    "TOTAL_EPOCHS": "TRAINER_TOTAL_EPOCHS",
    "N_NODES_TRAIN": "TRAINER_NNODES",
    "N_NODES_ROLLOUT": "ROLLOUT_NNODES",
    "NGPUS_PER_NODE": "GPUS_PER_NODE TRAINER_N_GPUS_PER_NODE ROLLOUT_N_GPUS_PER_NODE",
    "TRAINER_SAVE_FREQ": "SAVE_FREQ",
    "TRAINER_TEST_FREQ": "TEST_FREQ",
    "TRAINER_VAL_BEFORE_TRAIN": "VAL_BEFORE_TRAIN",
    "MAX_PROMPT": "MAX_PROMPT_LEN",
    "MAX_RESP": "MAX_RESPONSE_LEN",
    "USE_FUSED_KERNELS": "FUSED_KERNELS",
    "ENABLE_R3": "ENABLE_ROLLOUT_ROUTING_REPLAY",
    "HARBOR_MAX_RETRIES": "MAX_RETRIES",
    "HARBOR_AGENT_MAX_TIMEOUT_SEC": "HARBOR_AGENT_OVERRIDE_TIMEOUT_SEC",
}
SAME_AS = {other: name for name, others in _SPELLINGS.items() for other in others.split()}
"""Lego-RL has several names for some keys. These are read from files and the command line only."""
MARKS: dict[Command, set[str]] = {
    "train": {"TRAIN_FILES"},
    "select": {"INDEX_FILE"},
    "eval": {"DATASET_PATH", "DATASET_NAME"},
}
"""The keys that show which commands a file is for."""
COUNTERPARTS = (
    ("VAL_TEMPERATURE", "EVAL_TEMPERATURE", "TEMPERATURE"),
    ("MAX_PROMPT", "MAX_INPUT_TOKENS"),
    ("MAX_RESP", "MAX_OUTPUT_TOKENS"),
    ("MAX_MODEL_LEN", "ROLLOUT_MAX_MODEL_LEN", "VLLM_MAX_MODEL_LEN"),
    ("N_RESP", "N_TRIALS"),
)
"""What different commands call much the same thing."""
PATHS = (
    "MODEL_PATH",
    "TRAIN_FILES",
    "VAL_FILES",
    "DATASET_PATH",
    "INDEX_FILE",
    "INSTANCES_FILE",
    "K8S_KUBECONFIG",
)
SCAFFOLDS = {"ohsdk": "openhands", "oh": "openhands", "cc": "claude-code", "oc": "opencode"}
