"""The preflight rules that ask whether a run file's config could start here. They call no cluster."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from espalier.base.errors import InputError, import_extra
from espalier.config.envfile.keys import Command
from espalier.config.envfile.model_facts import ModelFacts
from espalier.config.envfile.rules import Finding
from espalier.config.model import Config
from espalier.envs.coding.env import check_sandbox
from espalier.envs.coding.harness import find_harness
from espalier.envs.coding.index import STARTER, task_folders
from espalier.envs.coding.settings import CodingSettings
from espalier.envs.coding.task import read_task


def judge_readiness(config: Config, command: Command, facts: ModelFacts) -> list[Finding]:
    checks: dict[str, Callable[[], object]] = {
        "weights": partial(_check_weights, Path(config.model.name)),
        "window": partial(_check_window, config, command, facts.context),
        "programs": partial(_check_programs, config, command),
    }
    if isinstance(env := config.env, CodingSettings):
        checks |= {
            "scaffold installed": partial(find_harness, env),
            "sandbox": partial(_check_sandbox, env),
            "tasks": partial(_check_tasks, config),
        }
    return [tried(rule, check) for rule, check in checks.items()]


def tried(rule: str, check: Callable[[], object]) -> Finding:
    try:
        check()
    except InputError as error:
        return Finding(rule, "FATAL", str(error))
    return Finding(rule, "OK")


def _check_weights(folder: Path) -> None:
    def has(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if folder.is_absolute() and not (
        has("config.json", "adapter_config.json") and has("*.safetensors", "*.bin")
    ):
        raise InputError(
            f"{folder} lacks a config.json or weights. Set MODEL_PATH to a model in the format of "
            "transformers. A checkpoint of verl must be merged into one first."
        )


def _check_window(config: Config, command: Command, longest: int | None) -> None:
    window, reply = config.rollout.context or 0, config.rollout.max_tokens
    prompt_key, reply_key = (
        ("MAX_INPUT_TOKENS", "MAX_OUTPUT_TOKENS") if command == "eval" else ("MAX_PROMPT", "MAX_RESP")
    )
    if longest and window > longest:
        raise InputError(
            f"The window of {window} tokens is longer than the {longest} that the model can see. Lower "
            f"{prompt_key} and {reply_key}, whose sum it is, or a key with MAX_MODEL_LEN in its name."
        )
    if reply >= (window or longest or reply + 1):
        raise InputError(f"{reply_key}={reply} leaves no room for a prompt in the window. Lower it.")


def _check_programs(config: Config, command: Command) -> None:
    cluster, sampler = config.cluster, config.sampler
    if (cluster.trains_on_ray if command == "train" else cluster.plays_on_ray) and not find_spec("ray"):
        import_extra("ray", "ray")
    for name in config.run.trackers if command == "train" else ():
        if not find_spec(name):
            import_extra(name, name)
    if "command" in sampler.engine.keys and cluster.address is None and sampler.program() is None:
        raise InputError(
            f"There is no program {sampler.command}. Install vLLM and name its `vllm serve` in "
            "VLLM_COMMAND, or set ROLLOUT_ENGINE=builtin."
        )


def _check_sandbox(env: CodingSettings) -> None:
    """An engine or a cluster is asked only at the start."""
    if (backend := env.sandbox.backend) == "bubblewrap":
        check_sandbox(env.sandbox)
    elif not find_spec(backend):
        import_extra(backend, backend)


def _check_tasks(config: Config) -> None:
    """Each source needs one task that can be read. The others are judged at the start."""
    sources = [source for source in (config.env.data, config.eval.data) if source and source != STARTER]
    found = [task_folders(source) for source in sources]
    for source, folders in zip(sources, found, strict=True):
        first = "A task is a folder with a task.toml."
        for number, folder in enumerate(folders):
            if (finding := tried("", partial(read_task, folder))).status == "OK":
                break
            first = first if number else f"The first fault is in {folder.name}: {finding.message}"
        else:
            raise InputError(f"{source} holds no task that can be used. {first}")
    if len(found) > 1 and config.eval.exclude and set(found[0]) <= set(found[1]):
        raise InputError("Every task in TRAIN_FILES is also in VAL_FILES, and so held out. Name other tasks.")
