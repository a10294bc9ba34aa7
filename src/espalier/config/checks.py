"""Combinations of settings that cannot learn."""

from espalier.base.errors import InputError
from espalier.config.model import Config
from espalier.config.parts import naming
from espalier.config.policies import policy_settings
from espalier.envs.agent_function import AgentFunction
from espalier.envs.harnessed import Harnessed
from espalier.envs.protocol import Env


def check_can_learn(config: Config) -> None:
    if config.run.epochs is None:  # or the number of steps is not known yet
        check_rate_lasts(config, config.run.steps)
    for name, part in config.parts.items():
        if part.weight:
            with naming(name):
                _check_part(part)


def check_rate_lasts(config: Config, steps: int) -> None:
    """That none of so many steps would have a learning rate of 0."""
    optim = config.optim
    if optim.schedule == "constant" or optim.final_fraction:
        return
    if optim.schedule_steps and steps > optim.schedule_steps + config.critic_only_steps:
        raise InputError(
            f"optim.schedule={optim.schedule} takes the learning rate to 0 after optim.schedule_steps="
            f"{optim.schedule_steps}, and the run has {steps} steps. Set optim.final_fraction above 0, or "
            "make the two lengths equal."
        )
    if not optim.schedule_steps and steps > config.run.steps:
        raise InputError(
            f"optim.schedule={optim.schedule} has taken the learning rate to 0 after "
            f"run.steps={config.run.steps} updates. Raise run.steps, or set optim.schedule=constant."
        )


def _check_part(config: Config) -> None:
    _ = config.fanout  # raises if it fits neither the team nor the budget
    faults = _of_rewards(config) if config.loss.uses_advantages else _of_imitation(config)
    faults |= _of_team(config) if config.team.roles else {}
    kind, rollout, loss, sampler = config.env_class, config.rollout, config.loss, config.sampler
    branches = rollout.forks or rollout.restarts
    faults |= _of_restarts(config) if rollout.restarts else {}
    faults |= {
        f"{kind.__name__} has snapshot() but no restore(), so it cannot fork. Define both or neither": (
            branches and kind.snapshot is not Env.snapshot and kind.restore is Env.restore
        ),
        f"An episode of {kind.__name__} cannot be forked. Remove rollout.fork_turns and rollout.fork_rate": (
            rollout.forks and not kind.forkable
        ),
        f"A team forks, and an episode of {kind.__name__} cannot be forked. Remove team": (
            bool(config.team.roles) and not kind.forkable
        ),
        "A harness's scripted players write no replies. Remove rollout.player": (
            issubclass(kind, Harnessed) and rollout.player is not None
        ),
        "An agent function takes its own turns. Remove team, rollout.player and rollout.playout": (
            issubclass(kind, AgentFunction) and bool(config.team.roles or rollout.player or rollout.playout)
        ),
        "loss.average=episode needs episodes that share no reply. Use sequence with forks or a team": (
            loss.average == "episode" and bool(branches or config.team.roles)
        ),
        f"{sampler.name} samples one model. Share one among the roles, or set sampler.name=builtin": (
            not sampler.engine.has_many_models and len(policy_settings(config)) > 1
        ),
        "sampler.nodes is for eval and select. In training, Ray places cluster.samplers": sampler.nodes > 1,
        "run.steps and run.epochs are both set. Remove one": (
            config.run.epochs is not None and "steps" in config.run.model_fields_set
        ),
        "eval.metric=loss needs replies to score. Set rollout.player, or eval.metric=reward": (
            config.eval.metric == "loss" and rollout.player is None
        ),
        "rollout.temperature=0 leaves no probability to raise. Set it above 0": rollout.temperature == 0,
        "loss.kl_target adapts the weight that loss.kl starts at. Set loss.kl above 0": (
            loss.kl_target is not None and not loss.kl
        ),
    }
    for message, found in faults.items():
        if found:
            raise InputError(f"These settings cannot learn. {message}.")


def _of_imitation(config: Config) -> dict[str, bool]:
    rollout, loss = config.rollout, f"loss.name={config.loss.name}"
    return {
        f"{loss} needs replies to imitate. Set rollout.player": rollout.player is None,
        f"{loss} takes no credit from a teacher. Remove teacher.name, or set it in another stage": (
            config.teacher.name is not None
        ),
        f"{loss} does not compare returns. Set filter.name=none": config.filter.name != "none",
        f"{loss} reads no reward. Set loss.kl_in=loss": config.loss.kl_in == "reward",
        f"{loss} imitates what top-k or top-p could rule out. Remove rollout.top_k and rollout.top_p": (
            rollout.top_k is not None or rollout.top_p < 1
        ),
    }


def _of_rewards(config: Config) -> dict[str, bool]:
    rollout, credit, teacher = config.rollout, config.credit, config.teacher
    pays_kl = bool(config.loss.kl and config.loss.kl_in == "reward")
    compares_returns = not teacher.name or pays_kl or bool(teacher.reward_weight and config.env.gives_rewards)
    return {
        "env.rewards is empty, so no reply can be scored. Set it to file.py:name or a built-in such as "
        "exact_match, or set teacher.name. For a warm start, set env.completion and loss.name=supervised": (
            not (config.env.gives_rewards or teacher.name or rollout.player)
        ),
        "teacher.reward_weight=0 would drop the KL penalty with the reward. Set loss.kl_in=loss": (
            pays_kl and not teacher.reward_weight
        ),
        f"rollout.player={rollout.player} is not the model. Remove it or set loss.name=supervised": (
            rollout.player is not None
        ),
        "rollout.group_size=1 leaves an episode nothing to be compared with. Set it to 2 or more"
        + ", or set teacher.reward_weight=0" * bool(teacher.name): (
            rollout.group_size == 1 and compares_returns and credit.needs_several_starts(rollout.forks)
        ),
        "rollout.playout finishes the side branches of forks. Set credit=fork, and rollout.fork_rate": (
            rollout.playout is not None and not (rollout.forks and credit.reads_playouts)
        ),
        "rollout.top_k=1 makes every episode of a group the same. Raise it or remove it": rollout.top_k == 1,
        "With rollout.ignore_eos every reply is cut off, and loss.mask_truncated leaves all of them out. "
        "Remove one": rollout.ignore_eos and config.loss.mask_truncated,
    }


def _of_restarts(config: Config) -> dict[str, bool]:
    rollout, kind = config.rollout, config.env_class
    key = "rollout.budget_episodes" if rollout.budget_episodes else "rollout.budget_tokens"
    return {
        f"A team forks by credit.fanout. Remove {key}": bool(config.team.roles),
        f"An episode of {kind.__name__} cannot be forked. Remove {key}": not kind.forkable,
        f"loss.name={config.loss.name} reads no return. Remove {key}": not config.loss.uses_advantages,
        f"credit.name={config.credit.name} would be biased by where {key} restarts. Set credit.name=state": (
            not config.credit.reads_restarts
        ),
        f"rollout.group_size={rollout.group_size} takes all of rollout.budget_episodes. Raise the budget": (
            rollout.budget_episodes is not None and rollout.budget_episodes <= rollout.group_size
        ),
    }


def _of_team(config: Config) -> dict[str, bool]:
    trained = any(role.is_trained for role in config.team.roles.values())
    return {
        "Every role is frozen, fixed or an endpoint. Leave one to be trained": not trained,
        "A scripted player cannot play a team. Remove rollout.player, or set team=null": (
            config.rollout.player is not None
        ),
        "rollout.constrain_tools would leave a role no way to send its message. Remove it": (
            config.rollout.constrain_tools != "off"
        ),
        "A team forks by credit.fanout. Remove rollout.fork_turns and rollout.fork_rate": (
            config.rollout.forks
        ),
    }
