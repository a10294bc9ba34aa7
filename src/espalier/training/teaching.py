"""A teacher's part in a run: its checks, its hints, its credit, and the KL to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from espalier.base.errors import InputError
from espalier.config.model import Config
from espalier.config.policies import owner, trained_policies
from espalier.envs.prompts.template import fill
from espalier.envs.protocol import Problem
from espalier.evaluate.problems import Problems
from espalier.evaluate.score import KL_TO_TEACHER, Score
from espalier.evaluate.statistics import mean_interval
from espalier.learn.distillation import Comparison
from espalier.model.text_config import TextConfig
from espalier.rollout.episode_cache import NO_CACHE, EpisodeCache
from espalier.trace.advantage import Advantage, AnyAdvantage, attached_to, value_of
from espalier.trace.record import FEEDBACK, Decision, Tree
from espalier.training.crediting import Advantages
from espalier.workers.memory_plan import wanted_tokens
from espalier.workers.model_files import read_text_configs
from espalier.workers.policies import Policies
from espalier.workers.rollouts import Rollouts, score_parts
from espalier.workers.teachers import Teachers, naming_teacher, teacher_settings

Compare = Callable[[Sequence[Decision], Sequence[str]], Sequence[Comparison | None]]
"""Of replies with their hints, wherever the teacher lives."""


def check_teacher(config: Config, problems: Problems) -> None:
    """It reads tokenizers and no weights."""
    if not (name := config.teacher.name):
        return
    texts = read_text_configs(config)
    for student in map(texts.__getitem__, trained_policies(config)):
        with naming_teacher():
            teacher = student if config.teacher.is_self else TextConfig.read(teacher_settings(config))
        _check_vocabulary(student, teacher)
        limit = teacher.context_limit or 2**31
        if (config.rollout.context or student.context_limit or 0) > limit:
            raise InputError(
                f"teacher.name={name} sees only {limit} tokens, which is fewer than its student does. "
                f"Set rollout.context={limit} or lower."
            )
        if config.teacher.context:
            _check_hints(config, problems.pool or problems.for_step(1, 1)[0], teacher.tokenizer, limit)


def load_teachers(config: Config, checkpoint: Path | None) -> Compare:
    """For scoring without learners. The student is loaded in this process, beside its teacher."""
    policies = Policies(config, checkpoint=checkpoint, taught=True)
    for name, teacher in policies.teachers.items():
        _check_vocabulary(TextConfig.of(policies[name]), TextConfig.of(teacher))
    teachers = Teachers(config, policies.teachers, policies)
    return partial(teachers.compare, max_tokens=wanted_tokens(config, policies.main.device))


def _check_vocabulary(student: TextConfig, teacher: TextConfig) -> None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if different := {token for token, _ in ours.items() ^ theirs.items()}:
        token = min(different, key=lambda token: (ours.get(token, theirs.get(token)), token))
        raise InputError(
            f"teacher.name={teacher.name} has another vocabulary than {student.name}: {len(different)} "
            f"tokens differ, and {token!r} has the id {theirs.get(token, 'none')} in the teacher and "
            f"{ours.get(token, 'none')} in the student. Name a teacher of the student's family, or have it "
            "write conversations for `espalier sft`."
        )


def _check_hints(config: Config, problems: Iterable[Problem], tokenizer: Any, limit: int) -> None:
    for problem in problems:
        try:
            if not (hint := _hint(config, problem, "?")):
                raise InputError("the values for teacher.context are blank. Fill them in or remove the row.")
            might_not_fit = 2 * len(hint.encode()) >= limit  # no token is shorter than a byte
            if might_not_fit and (length := len(tokenizer.encode(hint, verbose=False))) >= limit:
                raise InputError(
                    f"teacher.context gives {length} tokens, and the teacher sees {limit} in all. Shorten it."
                )
        except InputError as error:
            raise InputError(f"{problem.place}: {error}") from None


def _hint(config: Config, problem: Problem, feedback: str) -> str:
    """Empty if all that it would put in is blank."""
    row = getattr(problem.content, "row", problem.content)
    columns = {k: "" if v is None else v for k, v in row.items()} if isinstance(row, Mapping) else {}
    values = columns | {FEEDBACK: feedback or columns.get(FEEDBACK, "")}
    text, inserted = fill(config.teacher.context or "", values, "teacher.context")
    return text if "".join(inserted or [text]).strip() else ""


def _hints(config: Config, tree: Tree, problem: Problem) -> dict[Decision, str]:
    """A turn without feedback has the next that its own episode got. A fork's is about other replies."""
    hints, later = dict[Decision, str](), dict[Decision, str]()
    for decision in reversed(tree.decisions):
        children = tree.children(decision)
        own = (later[child] for child in children if len(children) == 1 or child.line == decision.line)
        later[decision] = decision.notes.get(FEEDBACK) or next(own, "")
        try:
            hints[decision] = _hint(config, problem, later[decision])
        except InputError as error:
            if problem.training:  # held-out rows need no demonstration
                raise InputError(f"{problem.place}: {error}".removeprefix(": ")) from None
    return hints


def _compared(
    config: Config, compare: Compare, trees: Sequence[Tree], problem_of: Callable[[Tree], Problem]
) -> dict[Decision, Comparison | None]:
    """Every trained reply. It has None if the teacher had nothing to say of it."""
    trained, teacher, hints = trained_policies(config), config.teacher, dict[Decision, str]()
    for tree in trees:
        hints |= (
            _hints(config, tree, problem_of(tree)) if teacher.context else dict.fromkeys(tree.decisions, "")
        )
    replies = [d for tree in trees for d in tree.decisions if d.sizes.drawn and owner(d, config, trained)]
    asked = [d for d in replies if d in hints and (hints[d] or not teacher.is_self)]
    found = compare(asked, [hints[decision] for decision in asked])
    return dict.fromkeys(replies) | dict(zip(asked, found, strict=True))


def add_teacher_credit(
    config: Config, compare: Compare, credit: Advantages, problem_of: Callable[[Tree], Problem]
) -> None:
    """It needs no reward, so a reply gets it whatever the filter and the credit rule made of its group."""
    teacher, shares = config.teacher, credit.shares
    compared = _compared(config, compare, credit.trees, problem_of)
    found = {decision: one for decision, one in compared.items() if one and shares[decision]}
    for decision in [*credit, *(decision for decision in found if decision not in credit)]:
        own = found[decision].credit if decision in found else [0.0] * decision.sizes.tokens
        taught = [teacher.weight * number for number in own]
        credit[decision] = _added(credit.get(decision, 0.0), teacher.reward_weight, taught)
    credit.metrics["teacher_coverage"] = sum(map(bool, compared.values())) / max(1, len(compared))
    if found:
        credit.metrics[KL_TO_TEACHER] = _per_token(found, shares)


def _added(given: AnyAdvantage, weight: float, taught: Sequence[float]) -> AnyAdvantage:
    value = value_of(given)
    earned = value if isinstance(value, Sequence) else [value] * len(taught)
    total = [weight * own + more for own, more in zip(earned, taught, strict=True)]
    return Advantage(total, attached) if (attached := attached_to(given)) else total


def _per_token(found: Mapping[Decision, Comparison], shares: Mapping[Decision, float]) -> float:
    weights = {decision: shares.get(decision, 1.0) for decision in found}
    total = sum(weights[decision] * sum(one.kl) for decision, one in found.items())
    return total / sum(weight * decision.sizes.drawn for decision, weight in weights.items())


def _with_kl(
    config: Config, compare: Compare, score: Score, trees: Sequence[Tree], problems: Sequence[Problem]
) -> Score:
    """Without a reward, minus the KL is the score, unless the teacher moves and two steps do not compare."""
    compared = _compared(config, compare, trees, dict(zip(trees, problems, strict=True)).__getitem__)
    by_problem = {
        tree.decisions[0].problem: _per_token(own, {})
        for tree in trees
        if (own := {d: one for d in tree.decisions if (one := compared.get(d))})
    }
    if not (values := list(by_problem.values())):
        return score
    mean, (low, high) = fmean(values), mean_interval(values)
    details = {KL_TO_TEACHER: {"mean": mean, "n": len(values), "low": low, "high": high}}
    if score.score is not None or config.env.gives_rewards or config.teacher.moves:
        return replace(score, details=score.details | details)
    negated = {id: -value for id, value in by_problem.items()}
    return Score(
        -mean,
        len(values),
        high and -high,
        low and -low,
        {"measure": KL_TO_TEACHER, "stderr": pstdev(values) / len(values) ** 0.5, **details},
        negated,
    )


def score_with_teacher(
    config: Config,
    rollouts: Rollouts,
    compare: Compare,
    problems: Sequence[Problem],
    step: int,
    cache: EpisodeCache = NO_CACHE,
) -> Score:
    def of_part(own: list[Problem]) -> Score:
        trees = rollouts.attempts(own, None, step, cache)
        return _with_kl(config.parts[own[0].part], compare, rollouts.score(trees, own), trees, own)

    return score_parts(config, problems, None, of_part)
