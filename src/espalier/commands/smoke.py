"""`smoke`: a quick, offline check of an install."""

import importlib
from typing import Any

from espalier.base.errors import EspalierError, InputError, suggest
from espalier.commands.envs.explore import play, sample_problems
from espalier.config.files import RECIPES, recipes
from espalier.config.model import Config, load_config
from espalier.data import read_rows
from espalier.envs.protocol import Observation
from espalier.rollout.team import role_view

_TIERS = {"cpu": ("espalier.training.stages",), "gpu": ("espalier.training.stages", "peft", "vllm", "ray")}
_TASKS = ("math", "code")


def smoke(task: str | None = None, *, tier: str = "auto") -> dict[str, Any]:
    """Load, prompt for and grade the bundled `math` or `code` problems, or both. A failure raises."""
    if task not in (None, *_TASKS):
        raise InputError(f"There is no smoke check {task}. {suggest(task or '', _TASKS)}")
    if tier not in ("auto", *_TIERS):
        raise InputError(f"--tier {tier} is not known. {suggest(tier, ['auto', *_TIERS])}")
    reason = "it was asked for"
    if tier != "cpu" and (lack := _lacking_for_gpu()) and tier == "gpu":
        raise EspalierError(f"The gpu tier cannot run: {lack}.")
    if tier == "auto":
        tier, reason = ("cpu", lack) if lack else ("gpu", "CUDA, vLLM and Ray are usable")
    for module in _TIERS[tier]:
        importlib.import_module(module)
    return {
        "tier": tier,
        "reason": reason,
        "checked": {name: _check(name) for name in ([task] if task else _TASKS)},
    }


def _lacking_for_gpu() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "CUDA is not available"
    for module in ("vllm", "ray"):
        try:
            importlib.import_module(module)
        except Exception as error:  # a wrong build fails in many ways
            return f"{module} cannot be imported ({error})"
    return None


def _check(task: str) -> int:
    file = RECIPES / "smoke" / f"{task}.jsonl"
    settings, rows = [f"env.data={file}"], read_rows(file)
    problem = Observation(sample_problems(task, settings)[0]["observation"])
    for name in recipes("teams"):
        _check_prompts(load_config({"env": task, "team": name}, settings), problem)
    for index, row in enumerate(rows):
        (outcome,) = play(task, settings, seed=index, reply=lambda _, row=row: row.values["response"])  # type: ignore[misc]
        if outcome.reward != row.values["reward"]:
            raise EspalierError(
                f"{row.place} was graded {outcome.reward}, and must be {row.values['reward']}."
            )
    return len(rows)


def _check_prompts(config: Config, problem: Observation) -> None:
    """That the answering role is shown the problem and every other role's message."""
    graph = config.team
    said = {name: f"<{name}>" for name in graph.order}
    shown = role_view(graph, graph.order[-1], problem, said).chat[-1]["content"]
    if not all(text in shown for text in [problem.chat[-1]["content"], *list(said.values())[:-1]]):
        raise EspalierError(f"The last role of the team {graph.name} is not shown all that it should be.")
