"""A plan in words."""

from espalier.base.memory import GB
from espalier.config.model import Config
from espalier.workers.memory_plan.counting import ORDER
from espalier.workers.memory_plan.plan import MemoryPlan


def describe(config: Config, plan: MemoryPlan) -> str:
    def row(name: str, *sizes: int) -> str:
        return f"{name:<24}" + "".join(f"{size / GB:>10.2f}" if size else f"{'-':>10}" for size in sizes)

    columns = {"Learning": plan.learning, "Sampling": plan.sampling}
    columns |= {"Host": plan.on_host} if plan.on_host else {}
    names = [name for name in ORDER if any(parts[name] for parts in columns.values())]
    lines = [
        f"{'GB on one device':<24}" + "".join(f"{title:>10}" for title in columns),
        *(row(name, *(parts[name] for parts in columns.values())) for name in names),
        row("total", *(parts.total() for parts in columns.values())),
        f"A pass takes {plan.micro_batch_tokens:,} tokens, and a history up to {plan.longest:,}.",
    ]
    if not all(part.rollout.context or part.rollout.max_prompt_tokens for part in config.parts.values()):
        lines.append("That length is assumed. Set rollout.context to plan for another.")
    if chosen := measures(config, plan):
        lines.append(f"The run would turn on {' and '.join(chosen)} by itself.")
    share = f", which gets {plan.vllm_share:.0%} of each of its cards" if plan.vllm_share else ""
    lines.append(f"This is with sampler.name={config.sampler.name}{share}.")
    verdict = "It fits" if plan.fits else "It does not fit"
    return "\n".join([*lines, f"{verdict}: the peak is {plan.peak / GB:.1f} of {plan.memory / GB:.1f} GB."])


def measures(config: Config, plan: MemoryPlan) -> list[str]:
    """The settings that the plan has turned on by itself."""
    optim = config.optim
    return [
        *["optim.checkpointing=true"] * (plan.checkpointing and not optim.checkpointing),
        *[f"optim.offload=[{','.join(plan.offload)}]"] * bool(plan.offload and optim.offload is None),
    ]


def shortfall(config: Config, plan: MemoryPlan) -> str:
    optim, sampler, is_full = config.optim, config.sampler, not config.model.lora
    if plan.peak <= plan.memory:
        return (
            f"The sampler's cache gets {plan.cache_gb:.1f} GB, too little for one history. Lower "
            "rollout.context, or raise sampler.gpu_memory or sampler.tensor_parallel."
        )
    settings = {
        "run.memory_gb": config.run.memory_gb,
        "sampler.cache_gb": sampler.cache_gb,
        "sampler.gpu_memory": sampler.gpu_memory,
        "optim.checkpointing": optim.checkpointing is False,
        "optim.offload": optim.offload is not None,
    }
    fixes = [
        *["set model.lora=true or model.freeze"] * is_full,
        "lower rollout.context",
        "shard the model over more devices with cluster.learners",
        *(f"remove {key}" for key, is_set in settings.items() if is_set),
    ]
    beside = f" beside teacher.name={config.teacher.name}" * bool(config.teacher.name)
    return (
        f"Training {config.model.name}{beside} on histories of {plan.longest:,} tokens needs at least "
        f"{plan.peak / GB:.1f} GB, and {plan.memory / GB:.1f} GB are available. To fit, "
        f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
    )
