"""Plays one cell of a measurement with a frozen team."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from espalier.base.errors import EspalierError
from espalier.config.model import Config
from espalier.credit.gae import Gae
from espalier.credit.rules import spread
from espalier.credit.teams import C3, Magrpo
from espalier.envs.protocol import Problem
from espalier.evaluate.buckets import Alternative, Bucket, alternatives_of, credit_by
from espalier.evaluate.figures import START_BAND
from espalier.evaluate.problems import shuffled
from espalier.evaluate.statistics import wilson_interval
from espalier.learn.critic import Critic, describe_states
from espalier.rollout.failures import failures
from espalier.rollout.roles import TeamSettings
from espalier.trace.record import Decision, Tree
from espalier.workers.rollout_worker import RolloutPlan
from espalier.workers.rollouts import Rollouts

_AT_ONCE = 32
_CRITIC_TOKENS = 1024
_START_SAMPLES, _START_TEMPERATURE = 4, 0.7


def measures_own_rule(config: Config) -> bool:
    """Whether the study of credit has a row for the config's rule, beside the published ones."""
    return not isinstance(config.credit, C3 | Magrpo | Gae)


@dataclass(frozen=True)
class Collector:
    config: Config
    rollouts: Rollouts
    critic: Critic | None = None

    @property
    def role(self) -> str:
        return self.config.measure.role or self.config.team.order[0]

    def screened(self, pool: Sequence[Problem]) -> list[Problem]:
        """The first problems of the pool, or a random few of those whose rollouts earn mixed rewards."""
        settings = self.config.measure
        if not settings.screen:
            return list(pool[: settings.problems])
        pool = shuffled(pool, self.config.eval.seed)  # files are often sorted by subject
        played = zip(
            pool, self._play(pool, {self.config.team.order[0]: settings.screen}, "screen"), strict=True
        )
        return list(islice((problem for problem, tree in played if spread(tree.returns)), settings.problems))

    def buckets(self, study: str, problems: Sequence[Problem], n: int, c: int) -> list[Bucket]:
        settings, team, role = self.config.measure, self.config.team, self.role
        sizes = {"noise": [c, c], "credit": [c, settings.reference, settings.reference]}.get(study, [c])
        following, key, buckets = team.order[team.order.index(role) + 1], (n, c), []
        for problem, tree in zip(
            problems, self._play(problems, {role: n, following: sum(sizes)}, key), strict=True
        ):
            found = alternatives_of(tree, role, sizes)
            if study == "credit" and found:
                self._add_credit(tree, found)
            buckets.append(Bucket(problem.id, list(found.values()), next((d.messages for d in found), ())))
        for text in settings.null_messages if study == "ablation" else ():
            trees = self._play(problems, {following: c}, key, team.with_role(role, message=text))
            for bucket, tree in zip(buckets, trees, strict=True):
                bucket.nulls += alternatives_of(tree, role, [c]).values()
        return buckets

    def start_accuracy(self, suite: str, problems: Sequence[Problem]) -> Iterator[dict[str, Any]]:
        for samples, temperature in ((1, 0.0), (_START_SAMPLES, _START_TEMPERATURE)):
            score = self.rollouts.evaluate(problems, samples=samples, temperature=temperature)
            if score.score is None:
                raise EspalierError(f"The score of {suite} is {score}.")
            right = [value >= 1 for rewards in score.rewards.values() for value in rewards]
            accuracy, (low, high) = sum(right) / len(right), wilson_interval(sum(right), len(right))
            yield {
                "suite": suite,
                "samples": samples,
                "problems": score.n,
                "accuracy": {"mean": accuracy, "low": low, "high": high},
                **{name: score.details[name] for name in ("reply_tokens", "truncated")},
                "in_band": START_BAND[0] <= accuracy <= START_BAND[1],
            }

    def _play(
        self,
        problems: Sequence[Problem],
        forks: dict[str, int],
        key: object,
        team: TeamSettings | None = None,
    ) -> Iterator[Tree]:
        config = self.config
        plan = RolloutPlan(config.rollout, [forks.get(name, 1) for name in config.team.order], team)
        for start in range(0, len(problems), _AT_ONCE):
            label = f"Problems from {start + 1} of {len(problems)}"
            trees = self.rollouts.play(
                plan, problems[start : start + _AT_ONCE], ("measure", config.eval.seed, key), label
            )
            if (errors := failures(trees)) and not any(tree.returns for tree in trees):
                raise EspalierError(f"No episode was scored: {errors.most_common(1)[0][0]}")
            yield from trees

    def _add_credit(self, tree: Tree, found: dict[Decision, Alternative]) -> None:
        """MAGRPO sees one continuation of each message, as it does in training."""
        returns, rule = [alternative.returns for alternative in found.values()], self.config.credit
        credits = {
            "c3": credit_by(C3(), returns),
            "magrpo": credit_by(Magrpo(), [own[:1] for own in returns]),
        }
        if measures_own_rule(self.config):
            credits[rule.name] = credit_by(rule, returns)
        if self.critic is not None:
            states, after = describe_states(tree), [tree.children(decision)[0] for decision in found]
            values = self.critic.values({d: states[d] for d in (*found, *after)}, _CRITIC_TOKENS)
            credits["critic"] = [values[later] - values[d] for d, later in zip(found, after, strict=True)]
        for index, alternative in enumerate(found.values()):
            alternative.credit = {name: own[index] for name, own in credits.items()}
