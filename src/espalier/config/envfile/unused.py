"""The keys of Lego-RL that set nothing here, and what takes the place of each."""

import difflib
import os
import re
from dataclasses import dataclass

from espalier.config.envfile.keys import KNOWN

_TRUE, _FALSE, _ONE, _ZERO, _EMPTY = "true|1", "false|0", r"1(\.0*)?", r"0(\.0*)?", "|null"
_STANDARD_MODULES = (
    r"((runtime/process|(harbor|verl|eval|infer)/common|(eval|infer)/vllm|verl/(a?sync|fsdp|veomni|\$\S+)"
    r"|(backend|scaffold)/(k8s|docker|ohsdk|oh|cc|oc|\$\S+))\.env ?)*"
)


@dataclass(frozen=True)
class Answer:
    names: str
    """A regular expression, in which a space parts alternatives."""
    advice: str
    usual: str | None = None
    """The values that ask for what happens here anyway. Any other would change the results, and is fatal.

    None marks a key that changes no result, and is only warned of.
    """


_ANSWERS = (
    Answer("VENV_PATH", "Activate the environment that has Espalier. VLLM_COMMAND names vLLM in another."),
    Answer(
        r"USE_NEW_VERL NEW_VERL_DIR VERL_\w+ HYBRID_ENGINE ROLLOUT_(MODE|NAME) REPO_ROOT JOB_CFG "
        r"EVAL_EXTRA_PYTHONPATH AGENT_LOOP_CONFIG_PATH HARBOR_ENVIRONMENT_(IMPORT_PATH|TYPE) "
        r"PROMPT_KEY RETURN_RAW_CHAT CALCULATE_LOG_PROBS SEQ_DIST_METRICS DISABLE_LOG_STATS",
        "Espalier runs without verl and Harbor. TRAINING_MODE, ROLLOUT_ENGINE and BACKEND choose its parts.",
    ),
    Answer(
        r"(HARBOR|EVAL|INFER)_(LOG|TRIALS|JOBS)_DIR (TRAIN|EVAL|INFER|VLLM)_LOG INFER_LOG_PREFIX "
        r"HARBOR_LOGGING_LEVEL TRAINER_LOGGER",
        "A run keeps its records in --out, or in RESULTS_DIR. run.trackers says where else metrics go.",
    ),
    Answer(
        r"(SERVED|AGENT)_MODEL_NAME VLLM_(PORT|BIND_HOST|API_SERVER_COUNT|USE_V1) NODE0_IP API_BASE "
        r"LLM_(BASE_URL|API_KEY) HARBOR_AGENT_MODEL_INFO HARBOR_HARNESS_\w+",
        "Espalier starts the model's server itself, and tells the agent how to reach it.",
    ),
    Answer("EVAL_VLLM_READY_ITERS VLLM_READY_TIMEOUT", "sampler.timeout is the time that vLLM has to start."),
    Answer(
        "ENFORCE_EAGER ENABLE_(CHUNKED_PREFILL|SLEEP_MODE) PREFIX_CACHING_HASH_ALGO",
        "sampler.extra_args passes flags to vLLM, and sampler.sleep lets it sleep.",
    ),
    Answer(
        r"RAY_(PORT|DASHBOARD_PORT|OBJECT_STORE_MEMORY) TRAIN_NETWORK_INTERFACE NCCL_TIMEOUT",
        "For several nodes, start Ray yourself and set RAY_ADDRESS. Export NCCL's variables in the shell.",
    ),
    Answer(
        r"\w*FSDP_\w+ (ACTOR|REF)_STRATEGY \w+_MICRO_BATCH_SIZE_PER_GPU (REF|ROLLOUT)_LOG_PROB_\w+ "
        r"USE_REMOVE_PADDING EP_SIZE",
        "The memory plan decides that. optim.offload and optim.micro_batch_tokens overrule it.",
    ),
    Answer(
        r"AGENT_NUM_WORKERS VAL_BSZ GEN_PROMPT_BSZ VALIDATION_ROLLOUT_MIN_IDLE_WORKERS "
        r"HARBOR_K8S_POD_CREATE_\w+ HARBOR_ENV_START_MAX_ATTEMPTS HARBOR_VAL_MAX_RETRIES",
        "N_CONCURRENT limits the trials that run at once, and HARBOR_MAX_RETRIES their retries.",
    ),
    Answer(
        "(HARBOR_)?POD_NAME_PREFIX POD_PREFIX STEP_TAG HARBOR_ENVIRONMENT_DELETE",
        "Sandboxes are named and removed by Espalier, and `espalier tasks clean` removes any that are left.",
    ),
    Answer(
        r"K8S_VAL_POD_\w+",
        "Validation gets twice K8S_POD_STARTUP_TIMEOUT, and 1.5 times K8S_POD_ACTIVE_DEADLINE_SECONDS.",
    ),
    Answer(
        r"HARBOR_AGENT_(RUNTIME_\w+|IMPORT_PATH|VERSION|PARSER_NAME) EVAL_AGENT_NAME",
        "SCAFFOLD names the agent, and HARNESS_HOME the folder in which you have installed it.",
    ),
    Answer(
        "HARBOR_OPENSWE_(BASE_REGISTRY|SKIP_DOCKERFILE) HARBOR_ENVIRONMENT_FORCE_BUILD",
        "Images come from HARBOR_OPENSWE_IMAGE_REGISTRY, or are built by HARBOR_K8S_INLINE_BUILD.",
    ),
    Answer(
        "HARBOR_ENVIRONMENT_(OVERRIDE_(CPUS|MEMORY_MB)|MEMORY_LIMIT_FACTOR)",
        "A task states its own resources. For one that does not, set env.sandbox.memory_mb.",
    ),
    Answer("HARBOR_HOSTPATH_NODE_REWRITE", "HARBOR_HOSTPATH_MOUNTS takes the paths that the nodes have."),
    Answer("HARBOR_EXCLUDE_NODES", "Pods may go to any node, so taint those that they must avoid.", _EMPTY),
    Answer(
        "TEMPLATE_MODULES",
        "Only the standard modules have counterparts here, and the other keys choose among them.",
        _STANDARD_MODULES,
    ),
    Answer(r"HARBOR_\w+_TIMEOUT_MULTIPLIER", "Change the timeout itself, here or in the task.", _ONE),
    Answer("HARBOR_AGENT_TEMPERATURE", "The run's own temperature holds for the agent.", _EMPTY),
    Answer("HARBOR_VERIFIER_ENABLED", "Every trial is graded by its task's tests.", _TRUE),
    Answer("HARBOR_AGENT_DISABLE_TOOL_CALLS", "env.harness_args passes options to the agent.", _FALSE),
    Answer("HARBOR_TRAJECTORY_SELECTION", "Each reply of the main conversation is trained on once.", "all"),
    Answer("EVAL_TASK_NAMES", "Point DATASET_PATH at an index of only those tasks.", _EMPTY),
    Answer("EVAL_REWARD_(KEY|VALUES)", "A trial's score is the `reward` that its tests write.", _EMPTY),
    Answer("DATA_TRUNCATION", "A prompt that is too long is refused, and never cut.", "left|error"),
    Answer("KL_LOSS_TYPE", "The KL term is always the k3 estimate.", "low_var_kl|k3"),
    Answer("USE_KL_IN_REWARD", "Give loss.kl_in=reward, with its weight in KL_LOSS_COEF.", _FALSE),
    Answer("KL_COEF", "Give loss.kl_in=reward, with its weight in KL_LOSS_COEF.", _ZERO),
    Answer("ROLLOUT_CORRECTION_BYPASS", "ROLLOUT_IS=off turns the correction off.", _FALSE),
    Answer("ROLLOUT_DTYPE", "model.precision sets the precision.", "bfloat16"),
    Answer("TRAJ_FILTER_ENABLE", "TRAJ_FILTER_DROP_REASONS lists the endings to drop.", _TRUE),
    Answer("TRAJ_FILTER_FILTER_OVERLONG", "Add overlong to TRAJ_FILTER_DROP_REASONS.", _FALSE),
    Answer("VAL_DO_SAMPLE", "VAL_TEMPERATURE=0 makes validation greedy.", _TRUE),
    Answer("VAL_TOP_P", "Validation uses TOP_P.", _ONE),
    Answer("VAL_TOP_K", "Validation uses TOP_K.", "-1"),
    Answer("REQUIRE_BATCHES TRIGGER_PARAMETER_SYNC_STEP", "Weights go out after each TRAIN_BSZ.", _ONE),
    Answer("TRAIN_PROMPT_BSZ ACTOR_PPO_MINI_BATCH_SIZE", "Set TRAIN_BSZ and TRAIN_MINI_BSZ.", f"0|{_EMPTY}"),
    Answer("TOTAL_ROLLOUT_STEPS", "TOTAL_EPOCHS, or run.steps, gives the length of a run.", _EMPTY),
    Answer(
        r"CRITIC_\w+", "The settings critic.name, critic.lr and critic.warmup describe the critic.", _EMPTY
    ),
)
_OF_THE_PROCESS = (
    r"(NCCL|GLOO|TP|CUDA|TORCH|PYTORCH|HF|WANDB|VLLM|RAY|RAYON|TOKENIZERS|DOCKER)_\w+|KUBECONFIG"
)


def answer_for(name: str) -> Answer | None:
    """None for a key that is not Lego-RL's, as far as we know them."""
    if answer := next((one for one in _ANSWERS if re.fullmatch(one.names.replace(" ", "|"), name)), None):
        return answer
    if re.fullmatch(_OF_THE_PROCESS, name) and not nearest_key(name):
        advice = "A run file sets no variable for other programs, so export it in the shell."
        return Answer(name, advice, re.escape(os.environ.get(name, "").strip()))
    return None


def nearest_key(name: str) -> str | None:
    """Only one that is so near that the name is likely a slip. Many keys are alike, and differ in meaning."""
    return next(iter(difflib.get_close_matches(name.upper(), KNOWN, n=1, cutoff=0.88)), None)
