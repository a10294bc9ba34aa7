"""All that can be found wrong before a run starts."""

import logging
from collections.abc import Sequence

from espalier.base.errors import InputError
from espalier.config.checks import check_can_learn, check_rate_lasts
from espalier.config.model import Config
from espalier.config.parts import naming, section_of
from espalier.evaluate.mixture import Mixture
from espalier.evaluate.problems import Split
from espalier.rollout.event_loop import EventLoop
from espalier.rundir.directory import RunDirectory
from espalier.rundir.held_out import open_problems
from espalier.sample.vllm_server import find_command
from espalier.training.models import Models
from espalier.training.teaching import check_teacher
from espalier.training.trackers import check_installed
from espalier.workers.topology import check_fits_here

_log = logging.getLogger(__name__)


def check_inputs(
    config: Config,
    events: EventLoop,
    run: RunDirectory | None = None,
    later: Sequence[Config] = (),
) -> Mixture:
    """The checks that need no model. `run` is the one to resume, and `later` the stages that follow."""
    check_can_learn(config)
    check_installed(config.run.trackers)
    check_fits_here(config, trains=True)
    if "command" in config.sampler.engine.keys and config.cluster.address is None:
        find_command(config.sampler)
    for name, part in config.parts.items():
        with naming(name):
            for warning in part.make_env().check(training=bool(part.weight)):
                _log.warning("%s", warning)
    _warn_of_team(config)
    if config.optim.final_fraction and config.optim.schedule == "constant":
        _log.warning(
            "optim.final_fraction has no effect with a constant learning rate. Set optim.schedule to linear "
            "or cosine, or set optim.final_fraction=0."
        )
    problems = open_problems(config, events, run, later)
    for name, part in config.parts.items():
        with naming(name):
            _check_split(part, problems.parts[name].split, has_later=bool(later))
            if part.weight:
                check_teacher(part, problems.parts[name])
            if part.weight and config.run.epochs and problems.parts[name].split.pool is None:
                raise InputError(
                    "run.epochs counts passes over the rows of env.data. Set that, or set run.steps."
                )
    return problems


def in_steps(config: Config, problems: Mixture) -> Config:
    counted = config.in_steps(problems.epoch)
    if config.run.epochs:
        _log.info("run.epochs=%g takes %d steps.", config.run.epochs, counted.run.steps)
        check_rate_lasts(counted, counted.run.steps)
    if counted.critic_only_steps >= counted.run.steps:
        _log.warning("The run ends within critic.warmup, so only the critic will learn.")
    return counted


def _check_split(config: Config, split: Split, *, has_later: bool) -> None:
    label = f"{config.part}: " * bool(config.part)
    if split.pool is not None and not split.pool and config.weight:
        raise InputError(
            f"Every problem in {config.env.data} is also a validation problem or in a suite, so none is left "
            "to train on. Add problems, lower eval.fraction, name another eval.data or suite, or set "
            "eval.exclude=false."
        )
    if split.pool is not None:
        _log.info(
            "%s%d problems to train on, %d to validate on.", label, len(split.pool), len(split.validation)
        )
    if config.part and config.eval.episodes != 0 and not split.validation:
        _log.warning(
            "%sit holds out no problem, so the score leaves it out. Set its eval.data or eval.fraction.",
            label,
        )
    elif config.eval.every and config.eval.episodes != 0 and not split.validation:
        _log.warning(
            "eval.every has no effect without problems to validate on. Set eval.data or eval.fraction."
        )
    fate = "They are left out of training" if config.eval.exclude else "Their scores are inflated"
    places = ["in eval.data or a suite"] * bool(config.eval.data or config.eval.suites)
    places += ["held out by a later stage"] * (has_later or not places)
    for count, where in (
        (split.overlap, ", or ".join(places)),
        (split.shared, "held out by another part or a later stage"),
    ):
        if count:
            _log.warning(
                "Overlap: %d rows of %s.data are also %s. %s.", count, section_of(config.part), where, fate
            )
    if split.held and not split.is_legacy and (split.duplicates.common or not split.duplicates.by_opening):
        _log.info(
            "Many problems open alike, so those are held out by their content. `eval` counts the ones that "
            "open as a training problem did."
        )


def _warn_of_team(config: Config) -> None:
    team, credit = config.team, config.credit
    if team.roles and credit.needs_siblings():
        forks = zip(team.order, config.fanout, strict=True)
        if alone := [name for name, count in forks if count == 1 and team.roles[name].is_trained]:
            _log.warning(
                "credit.name=%s gives no credit to %s, whose messages have no siblings. "
                "Raise rollout.group_size.",
                credit.name,
                ", ".join(alone),
            )


def check_model(config: Config, problems: Mixture, models: Models, *, rows_are_checked: bool) -> None:
    """A resumed run whose settings are as they were has checked its rows before."""
    for name, own in problems.parts.items():
        generated, outlines = own.split.pool is None and config.parts[name].eval.data is None, {}
        if not config.weights[name]:
            trained = []
        elif rows_are_checked or not (trained := own.pool or []):
            trained = own.for_step(1, config.rollout.problems)[0]
        else:
            outlines = own.take_outlines()
        models.rollouts.check_prompts([*trained, *own.validation[: 8 if generated else None]], outlines)
    _log.info("%s", models.learners.describe())
    if order := config.team.order:
        _log.info("The roles %s fan out by %s.", ", ".join(order), list(config.fanout))
