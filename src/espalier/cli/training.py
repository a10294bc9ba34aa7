"""The commands that train a model and use the result."""

from pathlib import Path
from typing import Any

import espalier
from espalier.base.progress import duration
from espalier.cli.preflight import NO_PREFLIGHT, Preflight


def train(
    source: str,
    /,
    *settings: str,
    out: str | None = None,
    resume: bool = False,
    dry_run: bool = False,
    preflight: Preflight = NO_PREFLIGHT,
) -> None:
    """Train a model by reinforcement learning, as a recipe or a config says.

    Args:
        source: Name a built-in recipe such as sokoban-cpu, a config file, or a .env run file.
        settings: Override its settings, each as key=value, such as run.steps=10.
        out: Write the run to this directory.
        resume: Continue the run in that directory from its last checkpoint.
        dry_run: Time one step at the longest replies and write nothing. For a .env file, print the plan.
    """
    is_planned = dry_run and (preflight != NO_PREFLIGHT or source.endswith(".env"))
    if preflight.stops(source, settings, "train", is_planned):
        return
    if dry_run:
        trial = espalier.dry_run(source, settings)
        print(
            f"At the longest replies a step takes {trial['seconds_per_step']:.1f} s, the run "
            f"{duration(trial['seconds'])}, and memory peaks at {trial['peak_memory_gb']:.1f} GB."
        )
        return
    from espalier.config.launch import run_directory

    summary = espalier.train(source, settings, out=out, resume=resume)
    _show(summary, Path(out or run_directory(source, settings) or ""))


def sft(file: str, /, *settings: str, out: str, resume: bool = False) -> None:
    """Fine-tune a model on the assistant's turns of conversations (supervised fine-tuning).

    Args:
        file: Name a data file whose rows have messages, a prompt and a completion, or ShareGPT's form.
        settings: Give settings, each as key=value, such as model.name=NAME or run.epochs=2.
        out: Write the run to this directory.
        resume: Continue the run in that directory from its last checkpoint.
    """
    _show(espalier.sft(file, settings, out=out, resume=resume), Path(out))


def _show(summary: dict[str, Any], folder: Path) -> None:
    print(f"{summary['status'].capitalize()} at step {summary['step']}. {summary['reason'] or ''}".strip())
    scores = summary["eval"]
    shown = {**scores["baselines"], "before": scores["before"], "after": scores["after"]}
    if scores["best"] and scores["best"]["step"] != summary["step"]:
        shown[f"best, step {scores['best']['step']}"] = scores["best"]
    for name, score in shown.items():
        if score:
            print(f"{name}: {espalier.Score.from_dict(score)}")
    print(f"Model: {folder / summary['model']}" if summary["model"] else summary["note"])


def check(
    source: str,
    /,
    *settings: str,
    structure_only: bool = False,
    gpus: int | None = None,
    gpu_memory: float | None = None,
) -> None:
    """Find what would stop a run, without starting it.

    Args:
        source: Name a recipe, a config file or a .env run file.
        settings: Override its settings, each as key=value.
        structure_only: Check the settings without reading the files that they name.
        gpus: Only print the memory plan for this many GPUs. 0 plans for this machine's CPU.
        gpu_memory: Plan for GPUs that each have this many GB.
    """
    if gpus is not None or gpu_memory is not None:
        if structure_only:
            raise espalier.InputError(
                "--gpus reads the model's config.json, which --structure-only rules out. Remove one."
            )
        report = espalier.check_memory(
            source, settings, gpus=1 if gpus is None else gpus, gpu_memory=gpu_memory
        )
        print(report)
        report.require()
        return
    preflight = Preflight(preflight_only=source.endswith(".env"), structure_only=structure_only)
    if not preflight.stops(source, settings, None):
        espalier.check(source, settings)
        print("Ready to train.")


def export(
    run: str,
    /,
    *,
    out: str,
    step: int | None = None,
    merge: bool = False,
    push: str | None = None,
    public: bool = False,
) -> None:
    """Write the model of a run to a folder of its own.

    Args:
        run: Name the run directory.
        out: Write the model to this folder.
        step: Write the checkpoint of this step, where 0 is the starting model. The default is the best one.
        merge: For a LoRA run, merge the adapter into its base model and write whole weights.
        push: Also upload the model to this repository on the Hugging Face hub.
        public: Make that repository public. By default it is private.
    """
    print(espalier.export(run, out=out, step=step, merge=merge, push=push, public=public))


def episodes(run: str, /, *, out: str, top: int = 1, min_reward: float | None = None) -> None:
    """Write the best episodes of a run as conversations, which sft can train on.

    Args:
        run: Name the run directory.
        out: Write the conversations to this .jsonl file.
        top: Write at most this many episodes of each problem.
        min_reward: Require this return. By default an episode must be solved, or else beat the run's mean.
    """
    rows = espalier.write_episodes(run, out=out, top=top, min_reward=min_reward)
    problems = {(row.get("part"), row["problem"]) for row in rows}
    print(f"Wrote {len(rows)} conversations from {len(problems)} problems to {out}.")


def serve(
    model: str, /, *settings: str, host: str = "127.0.0.1", port: int = 8000, max_requests: int = 64
) -> None:
    """Serve a model by OpenAI's and Anthropic's chat APIs, with tools and streaming.

    Args:
        model: Name a run directory, a model's folder, or a model on the hub.
        settings: Override keys of the sections model, chat, sampler or rollout, each as key=value.
        host: Listen on this address. Any but loopback needs a token in ESPALIER_TOKEN.
        port: Listen on this port. 0 takes any free port.
        max_requests: Answer with status 429 while this many requests are open.
    """
    espalier.serve_model(model, settings, host=host, port=port, max_requests=max_requests)


COMMANDS = (train, sft, check, export, episodes, serve)
