"""`.env` files: their syntax, their layers, and each rule of the preflight."""

import json
import os
import shutil

import pytest

import espalier
from espalier.config.envfile.keys import KEYS, KNOWN

from support.coding import ASK, make_task
from support.models import tiny_model, trl_template
from support.runs import metrics
from support.teams import needs_sandbox

SHARED = "PROJECT_NAME=p\nEXP_NAME=e\nMODEL_PATH=model\nSCAFFOLD=ohsdk\n"
SHARED += "BACKEND=bubblewrap\nNGPUS_PER_NODE=1\nGEN_TP=1\n"
FILES = {
    "train": "TOOL_CALL_PARSER=hermes\nTRAINING_MODE=sync\nMODEL_ENGINE=fsdp\nTRAIN_FILES=tasks\n"
    "VAL_FILES=held\nTOTAL_EPOCHS=1\nNNODES=1\nN_NODES_TRAIN=1\nN_NODES_ROLLOUT=0\nSP_SIZE=1\n",
    "eval": "DATASET_PATH=tasks\n",
    "select": "TOOL_CALL_PARSER=hermes\nINDEX_FILE=tasks\nRESULTS_DIR=out\nOUTPUT_INDEX=chosen.parquet\n",
}
K8S = "BACKEND=k8s K8S_KUBECONFIG=train.env HARBOR_NYDUS_MIRROR=m HARBOR_K8S_INLINE_BUILD=true"
ASYNC = "TRAINING_MODE=async NNODES=2 N_NODES_ROLLOUT=1"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for program in ("python", "claude", "opencode", "vllm"):
        (file := tmp_path / "home/bin" / program).parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o755)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{file.parent}")
    monkeypatch.setattr(
        "espalier.sandbox.bubblewrap_backend.require_sandbox", lambda: None
    )  # CI may have none
    for name in (*KNOWN, "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HARNESS_HOME", str(tmp_path / "home"))
    for command, text in FILES.items():
        (tmp_path / f"{command}.env").write_text(SHARED + text)
    make_task(tmp_path / "tasks/a", "true")
    make_task(tmp_path / "tasks/b", "false")
    make_task(tmp_path / "held/c")
    for name, architecture, template in [
        ("model", "llama", "qwen3"),
        ("moe", "experts", "qwen3"),
        ("tags", "llama", "qwen3_5_think"),
    ]:
        shutil.copytree(tiny_model(architecture, context=2**18), tmp_path / name)
        (tmp_path / name / "chat_template.jinja").write_text(trl_template(template))
    shutil.copytree(tmp_path / "model", tmp_path / "Big-35B")
    shutil.copytree(tiny_model(context=2**18), tmp_path / "plain")
    shutil.copytree(tmp_path / "model", tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))


def troubles(command, words="", **options):
    findings = espalier.preflight(f"{command}.env", words.split(), command=command, **options).findings
    return [f"{f.status} {f.rule}" for f in findings if f.status in ("FATAL", "WARN")]


@pytest.mark.parametrize(
    ("command", "words", "expected"),
    [
        *[(command, "", []) for command in FILES],
        ("train", K8S, []),
        ("train", "EXP_NAME=", ["FATAL required keys"]),
        ("select", "OUTPUT_INDEX=", ["FATAL required keys"]),
        ("train", "MODEL_PATH=tasks/none", ["FATAL paths", "WARN parser", "WARN config.json"]),
        ("train", "VAL_FILES=absent", ["FATAL paths"]),
        ("eval", "DATASET_PATH=absent", ["FATAL paths"]),
        ("select", "INSTANCES_FILE=absent", ["FATAL paths"]),
        ("train", f"{K8S} K8S_KUBECONFIG=absent", ["FATAL paths"]),
        ("train", "TOOL_CALL_PARSER=qwen3_coder", ["FATAL parser"]),
        ("eval", "MODEL_PATH=tags", ["FATAL parser"]),
        ("eval", "MODEL_PATH=tags TOOL_CALL_PARSER=qwen3_coder", []),
        ("eval", "MODEL_PATH=tags SCAFFOLD=oc", ["WARN parser"]),
        ("train", "NNODES=2", ["FATAL nodes"]),
        ("train", "NGPUS_PER_NODE=4 SP_SIZE=3", ["FATAL SP_SIZE"]),
        ("train", "MODEL_ENGINE=veomni", ["FATAL engine"]),
        ("train", "MODEL_ENGINE=veomni USE_FUSED_KERNELS=True", ["FATAL veomni options", "FATAL engine"]),
        (
            "train",
            "MODEL_ENGINE=veomni ENABLE_ACTIVATION_OFFLOAD=1",
            ["FATAL veomni options", "FATAL engine"],
        ),
        ("train", "USE_FUSED_KERNELS=True", ["FATAL engine options"]),
        ("train", "ENABLE_R3=true", ["FATAL R3"]),
        ("train", "MODEL_PATH=moe", []),
        ("train", "MODEL_PATH=moe MODEL_ENGINE=veomni", ["FATAL engine", "FATAL R3"]),
        ("train", "MODEL_PATH=moe NGPUS_PER_NODE=2 SP_SIZE=2", ["FATAL R3"]),
        ("train", "HARBOR_AGENT_NAME=openhands", ["FATAL agent name"]),
        ("train", f"{K8S} HARBOR_K8S_INLINE_BUILD=false", ["FATAL images"]),
        ("train", f"{K8S} HARBOR_OPENSWE_IMAGE_REGISTRY=r", ["FATAL images"]),
        ("train", "NGPUS_PER_NODE=4 GEN_TP=4", ["FATAL GEN_TP and heads"]),
        ("eval", "GEN_TP=2", ["FATAL GEN_TP and GPUs"]),
        ("train", "TRAINING_MODE=async", ["FATAL rollout pool"]),
        ("train", ASYNC, []),
        ("train", "TRAIN_MINI_BSZ=48", ["FATAL batch"]),
        ("train", "N_RESP=1", ["FATAL group"]),
        ("train", "rollout.group_size=1", ["FATAL group"]),
        ("eval", "DATASET_NAME=starter", ["FATAL dataset"]),
        ("eval", "DATASET_PATH=", ["FATAL dataset"]),
        ("eval", "EVAL_ENABLE_EXPERT_PARALLEL=true", ["FATAL expert parallel"]),
        ("train", "TEMPERATURE=0", ["FATAL config"]),
        ("select", "TOOL_CALL_PARSER=", ["WARN parser"]),
        ("train", "MODEL_PATH=plain", ["WARN parser"]),
        ("train", "SCAFFOLD=./mine", ["WARN scaffold"]),
        ("train", "SCAFFOLD=cc HARBOR_AGENT_NAME=opencode", ["WARN agent name"]),
        ("train", "SCAFFOLD=oc BACKEND=docker", ["WARN docker"]),
        ("train", "MODEL_PATH=Big-35B", ["WARN memory"]),
        ("train", "MODEL_PATH=Big-35B MAX_RESP=80000", []),
        ("train", "MODEL_PATH=moe ENABLE_R3=false", ["WARN MoE"]),
        ("train", "MODEL_PATH=bare", ["WARN config.json", "FATAL weights"]),
        ("train", "MAX_RESP=240000", ["FATAL window"]),
        ("eval", "MAX_MODEL_LEN=300000", ["FATAL window"]),
        ("select", "VLLM_MAX_MODEL_LEN=128000", ["FATAL window"]),
        ("select", "VLLM_MAX_MODEL_LEN=128000 MAX_RESPONSE_LEN=32768", []),
        ("train", "SCAFFOLD=mini-swe-agent", ["FATAL scaffold installed"]),
        ("train", "HARNESS_HOME=absent", ["FATAL scaffold installed"]),
        ("eval", "DATASET_PATH= DATASET_NAME=swebench-verified", ["FATAL tasks"]),
        ("eval", "DATASET_PATH= DATASET_NAME=starter", []),
        ("train", "TRAIN_FILES=home", ["FATAL tasks"]),
        ("train", "VAL_FILES=tasks", ["FATAL tasks"]),
        ("eval", "VLLM_COMMAND=absent", ["FATAL programs"]),
        ("train", "NGPUS_PER_NODE=4096 model.device=cpu", ["FATAL devices"]),
        ("train", "HARBOR_HOSTPATH_MOUNTS=/absent", ["FATAL sandbox"]),
        ("train", "VENV_PATH=/opt/venv", ["WARN VENV_PATH"]),
        ("train", "KL_LOSS_TYPE=low_var_kl VAL_TOP_P=1.0", []),
        ("train", "KL_LOSS_TYPE=mse VAL_TOP_P=0.9", ["FATAL KL_LOSS_TYPE", "FATAL VAL_TOP_P"]),
        ("train", "NCCL_IB_HCA=mlx5", ["FATAL NCCL_IB_HCA"]),
        ("train", f"{K8S} HARBOR_NYDUS_MIRROR=", ["WARN mirror"]),
        ("train", "LR_SCHEDULER=cosine", ["WARN scheduler"]),
        ("train", "HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC=", ["WARN validation timeout"]),
        ("train", "ROLLOUT_IS=sequence", ["WARN ROLLOUT_IS"]),
    ],
)
def test_each_rule(command, words, expected):
    assert troubles(command, words) == expected


def test_the_flags_stop_after_the_checks_and_write_nothing(tmp_path, command):
    before = set(tmp_path.iterdir())
    status, out, _ = command("train", "train.env", "MODEL_PATH=/none", "--structure-only")
    assert (status, "SKIP  paths" in out, "N_RESP=8" in out, "loss.name" in out) == (0, True, True, False)
    assert command("check", "select.env", "MODEL_PATH=/none")[0] == 2
    assert command("eval", "eval.env", "--preflight-only")[0] == 0
    assert 'loss.average="episode"' in command("train", "train.env", "--dry-run")[1]
    assert "rollout.context=200000" in command("select", "select.env", "--dry-run")[1]
    assert command("train", "train.env", "NNODES=3")[0] == 2
    assert command("check", "coding", "--structure-only")[0] == 0
    assert set(tmp_path.iterdir()) == before


def test_later_layers_win(tmp_path, monkeypatch):
    (tmp_path / "site.env").write_text("N_RESP=2\nTOP_K=2\nTOP_P=0.2\nACTOR_LR=0.2\nMODEL_ROOT=\nBASE=tas")
    text = "export TOP_K=3 # few\r\nTOP_P='0.3'\r\nACTOR_LR=0.3\r\nSCAFFOLD='run $X'\r\n"
    text += 'VAL_FILES="${BASE}ks, ${NONE:-held}"\r\nEXP_NAME="k $TOP_K p $TOP_P"\r\n'
    (tmp_path / "train.env").write_text(f"\ufeff{SHARED}{FILES['train']}{text}")
    monkeypatch.setenv("TOP_P", "0.4")
    monkeypatch.setenv("ACTOR_LR", "0.4")
    report = espalier.preflight("train.env", ["ACTOR_LR=0.5", "optim.warmup=3"])
    keys = ["rollout.group_size", "rollout.top_k", "rollout.top_p", "optim.lr", "optim.warmup", "env.harness"]
    assert [report.plan[key] for key in keys] == [2, 3, 0.4, 0.5, 3, "run $X"]
    assert (report.keys["EXP_NAME"], report.plan["eval.data"]) == (
        "k 3 p 0.4",
        f"{tmp_path}/tasks,{tmp_path}/held",
    )


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("EXP_NAME=$(touch ran)", "never run"),
        ('EXP_NAME="`touch ran`"', "never run"),
        ("touch ran", "not KEY=VALUE"),
        ("N_RSP=4", "Did you mean N_RESP"),
        ("NUM_NODES=4", "Remove it. A setting"),
        ("TRAIN_MODE=async", "TRAIN_MODE and TRAINING_MODE are one setting"),
        ("TEMPLATE_MODULES=(verl/common.env verl/sao.env)", "Only the standard modules"),
        ("N_RESP=many", "not valid"),
        ("CLIP_LOW=7", "loss.clip_low"),
        ("EXP_NAME=$NOWHERE", "not available"),
        ("WANDB_API_KEY=abc", "only from the environment"),
    ],
)
def test_a_bad_line_is_named_and_never_run(tmp_path, command, line, said):
    (tmp_path / "train.env").write_text(f"{SHARED}{FILES['train']}\n{line}\n")
    status, _, err = command("train", "train.env")
    assert (status, "train.env, line 19" in err, said in err, (tmp_path / "ran").exists()) == (
        2,
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("command", "words", "expected"),
    [
        ("train", "", {"loss.clip_low": 3e-4, "loss.clip_high": 4e-4, "env.drop": ["env_setup_failed"]}),
        ("train", "POLICY_LOSS_MODE=vanilla", {"loss.clip_low": 0.2, "loss.clip_high": 0.28}),
        ("train", "POLICY_LOSS_MODE=vanilla CLIP_LOW=0.1", {"loss.clip_low": 0.1, "loss.clip_high": 0.28}),
        (
            "eval",
            "MAX_INPUT_TOKENS=9 MAX_MODEL_LEN=99",
            {"rollout.max_prompt_tokens": 9, "rollout.context": 99},
        ),
        ("train", "USE_KL_LOSS=False SAVE_FREQ=3", {"loss.kl": 0, "run.save_every": 3}),
        ("train", "LOSS_AGG_MODE=token-mean", {"loss.average": "token"}),
        (
            "train",
            "ENABLE_ACTIVATION_OFFLOAD=1",
            {"optim.offload": ["activations", "optimizer", "reference"]},
        ),
        ("train", "KL_LOSS_COEF= ACTOR_LR=", {"loss.kl": 0, "optim.lr": 1e-6}),
        ("train", "TRAINER_SAVE_FREQ= TRAINER_TEST_FREQ=", {"run.save_every": 0, "eval.every": 0}),
        (
            "train",
            "HARBOR_MAX_RETRIES= HARBOR_MAX_CONSECUTIVE_NO_TOOL=",
            {"env.retries": 0, "env.max_no_tool": 0},
        ),
        ("train", "MODEL_PATH=moe ENABLE_R3=", {"model.replay_routing": False}),
        ("train", f"{ASYNC} STALENESS=", {"rollout.staleness": 0}),
        ("train", f"{ASYNC} ROLLOUT_IS=null", {"rollout.staleness": 1, "loss.correction": None}),
        ("train", f"{ASYNC} ROLLOUT_IS=off", {"loss.correction": "off"}),
    ],
)
def test_a_key_has_the_effect_that_it_says(command, words, expected):
    plan = espalier.preflight(f"{command}.env", words.split(), command=command).plan
    assert {key: plan[key] for key in expected} == expected


def test_a_key_of_another_command_is_refused_unless_the_file_is_for_that_too(tmp_path):
    for command, line, fix in (
        ("train", "MAX_INPUT_TOKENS=9", "Set MAX_PROMPT instead"),
        ("eval", "TEMPERATURE=0", "Set EVAL_TEMPERATURE instead"),
        ("train", "N_TASKS=3", "Remove it"),
    ):
        with pytest.raises(espalier.InputError, match=f"has no effect on {command}. {fix}"):
            troubles(command, line)
    (tmp_path / "site.env").write_text("N_TRIALS=2")
    (tmp_path / "train.env").write_text(f"{SHARED}{FILES['train']}{FILES['eval']}N_TASKS=3")
    assert troubles("train") == []
    assert espalier.preflight("train.env", command="eval").plan["eval.episodes"] == 3


AS_IN_LEGO_RL = """
VENV_PATH=${REPO_ROOT}/.venv
WANDB_API_KEY="${WANDB_API_KEY:-}"
HARBOR_TRIALS_DIR=/shared/${PROJECT_NAME}
HARBOR_AGENT_MAX_TIMEOUT_SEC=36
HARBOR_AGENT_OVERRIDE_TIMEOUT_SEC=36
TEMPLATE_MODULES=(  # (in this order)
  runtime/process.env
  "backend/${BACKEND}.env"
  "verl/${TRAINING_MODE}.env"
)
N_RESP=$FOUR
"""


def test_a_file_as_lego_rl_writes_one_is_read_and_tracked_by_its_project(tmp_path, monkeypatch):
    (tmp_path / "train.env").write_text(SHARED + FILES["train"] + AS_IN_LEGO_RL)
    with pytest.raises(espalier.InputError, match=r"line 29: \$FOUR"):
        troubles("train")
    monkeypatch.setenv("FOUR", "4")
    assert troubles("train") == ["WARN VENV_PATH", "WARN HARBOR_TRIALS_DIR"]

    def tracking(*words):
        report = espalier.preflight("train.env", words)
        assert "s3cret" not in repr(report)
        return [report.plan[f"run.{key}"] for key in ("trackers", "wandb_project", "wandb_mode")]

    assert tracking() == [[], "p", None]
    assert tracking("WANDB_MODE=offline") == [["wandb"], "p", "offline"]
    monkeypatch.setenv("WANDB_API_KEY", "s3cret")
    assert tracking() == [["wandb"], "p", None]
    assert tracking("WANDB_MODE=disabled") == [[], "p", None]


CHANGED = {
    "HARBOR_HOSTPATH_MOUNTS": '[{"host_path": "/a", "mount_path": "/b", "read_only": false}]',
    "TRAJ_FILTER_DROP_REASONS": "overlong",
    "TRAIN_MINI_BSZ": "32",
    "TOTAL_EPOCHS": "99",
    "ADV_ESTIMATOR": "ppo",
    "POLICY_LOSS_MODE": "vanilla",
    "LR_SCHEDULER": "linear",
    "TOOL_CALL_PARSER": "qwen3_coder",
    "BACKEND": "docker",
    "ROLLOUT_ENGINE": "vllm",
    "LOSS_AGG_MODE": "token-mean",
    "WANDB_MODE": "offline",
    "OUTPUT_INDEX": "other.parquet",
}


@pytest.mark.parametrize("command", FILES)
def test_every_key_changes_the_plan_or_the_findings(command):
    def outcome(*words):
        report = espalier.preflight(f"{command}.env", words, command=command)
        return report.plan, [finding.status for finding in report.findings]

    usual, keys = outcome(), espalier.preflight(f"{command}.env", command=command).keys
    idle = set()
    for name, key in KEYS[command].items():
        others = {bool: [not keys[name]], str: ["tasks/a"]}.get(
            key.kind, ["0.5", "2", "3", "sequence", "async", "veomni"]
        )
        for other in [CHANGED[name]] if name in CHANGED else others:
            try:
                if outcome(f"{name}={other}") != usual:
                    break
            except espalier.InputError:
                continue
        else:
            idle.add(name)
    assert idle <= {
        "PROJECT_NAME",
        "EXP_NAME",
        "K8S_KUBECONFIG",
        "STALENESS",
        "NGPUS_PER_NODE",
    }  # other tests have these


@pytest.mark.parametrize(
    ("command", "words", "expected"),
    [
        (
            "train",
            "",
            {"cluster.learners": 1, "cluster.samplers": 0, "sampler.name": "builtin", "rollout.staleness": 0},
        ),
        (
            "train",
            "NGPUS_PER_NODE=8 GEN_TP=2 SP_SIZE=4",
            {
                "cluster.learners": 8,
                "cluster.samplers": 4,
                "sampler.gpu_memory": 0.6,
                "cluster.pools": "shared",
            },
        ),
        (
            "train",
            f"{ASYNC} NNODES=3 N_NODES_TRAIN=2 NGPUS_PER_NODE=8 STALENESS=0.5 MODEL_PATH=moe",
            {
                "cluster.learners": 16,
                "cluster.samplers": 8,
                "cluster.pools": "separate",
                "cluster.address": "auto",
            }
            | {"rollout.staleness": 0.5, "model.replay_routing": True, "sampler.gpu_memory": 0.85},
        ),
        (
            "eval",
            "NGPUS_PER_NODE=8 GEN_TP=2 MODEL_PATH=moe",
            {"sampler.tensor_parallel": 2, "sampler.data_parallel": 4, "sampler.expert_parallel": True},
        ),
        (
            "select",
            "GEN_DP=2 VLLM_NNODES=2 VLLM_HEAD_HOST=head",
            {
                "sampler.data_parallel": 2,
                "sampler.nodes": 2,
                "sampler.head_host": "head",
                "sampler.name": "vllm",
            },
        ),
    ],
)
def test_the_topology_reaches_the_config(command, words, expected):
    plan = espalier.preflight(f"{command}.env", words.split(), command=command).plan
    assert {key: plan[key] for key in expected} == expected


@needs_sandbox
def test_the_three_commands_run_from_their_files(tmp_path, command):
    (tmp_path / "agent.sh").write_text(ASK)
    agent = ["SCAFFOLD=sh /harness/agent.sh", "env.harness_files=agent.sh", "model.device=cpu"]
    small = [*agent, "MAX_PROMPT=200", "MAX_RESP=4"]
    status, out, err = command("train", "train.env", *small, "TRAIN_BSZ=1", "TRAIN_MINI_BSZ=1", "N_RESP=2")
    assert (status, f"Model: {tmp_path}/checkpoints/p/e/checkpoints/step-2" in out) == (0, True), err
    assert len(metrics("checkpoints/p/e")) == 2
    assert "Step 2/2" in (tmp_path / "logs/e.log").read_text()
    short = ["MAX_INPUT_TOKENS=200", "MAX_OUTPUT_TOKENS=4"]
    out = command("eval", "eval.env", *agent, *short, "--json")[1]
    assert (json.loads(out)["solved"], (tmp_path / "results/p/e/a/trial_0.json").exists()) == (1, True)
    assert json.loads(command("eval", "eval.env", *agent, *short, "N_TASKS=1", "--json")[1])["n"] == 1
    narrow = ["MAX_INPUT_TOKENS=2", "MAX_OUTPUT_TOKENS=300", "N_TASKS=1", "RESULTS_DIR=narrow"]
    assert "tokens is past rollout.max_prompt_tokens" in command("eval", "eval.env", *agent, *narrow)[2]
    assert command("select", "select.env", *small, "N_TRIALS=2")[0] == 0
    assert (tmp_path / "out/b/trial_1.json").exists()
    assert (tmp_path / "chosen.parquet").exists()
    (tmp_path / "agent.sh").write_text("edited")
    assert "agent.sh with content" in command("select", "select.env", *small, "N_TRIALS=2")[2]
