"""Judges a run by its rows of metrics. It keeps nothing else, so replaying the log restores it."""

import logging
import math
import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

from espalier.config.model import Config
from espalier.rollout.failures import failures
from espalier.rundir.directory import RunDirectory
from espalier.trace.record import Tree
from espalier.training.guards import Guards, Violation

_log = logging.getLogger(__name__)

_NO_SIGNAL = (
    "So far the episodes of each group have all earned the same, which teaches nothing. Check the reward, "
    "use problems that the model sometimes solves, or start with loss.name=supervised."
)
_NO_TEACHING = (
    "The teacher has given no credit so far. Check that the environment's outcomes have the feedback that "
    "teacher.context asks for, and that a prompt, that text and a reply fit the teacher's context."
)
_NO_RESTARTS = (
    "The budget has paid for no restart so far. Either the starts take all of it, so raise it or lower "
    "rollout.group_size, or every problem was solved at once or got no reward."
)
_FIRST_STEPS, _RECENT_STEPS = 5, 10
_FAILING_STEPS = 3
_FAILING_STEPS_OF_PART = 5
"""More than for a whole run, as a part may have only one group in a step."""
_FLAT = "In {:.0%} of the last ten steps' groups all earned the same. Check whether the reward is saturated."
_APART = (
    "The sampler's log-probs differ from the learner's by {:.2g}, and correlate at {:.3f}. Check that both "
    "have the same precision, or set loss.correction=token. With experts, set model.replay_routing=true."
)
_CUT = (
    "{:.0%} of the last ten steps' episodes did not reach their end. The metrics ended/CAUSE say why. "
    "Raise rollout.context or rollout.max_turns, or set rollout.history=state."
)


class Monitor:
    def __init__(self, config: Config, directory: RunDirectory, before: float = math.inf) -> None:
        """It has seen the logged steps that come `before`."""
        # A teacher that follows its student would follow a collapse too, so any reward is the better judge.
        trusts_teacher = not (config.teacher.moves and config.gives_rewards)
        self._config, self._guards = config, Guards(config.guards, trusts_teacher)
        self._compares_episodes = config.loss.uses_advantages and config.rollout.group_size > 1
        self._compares_episodes &= config.gives_rewards and config.teacher.reward_weight > 0
        self._empty_steps = self._failing_steps = self._even_steps = self._steps_without_signal = 0
        self._failing_parts, self._working_parts = Counter[str](), set[str]()
        self._errors_told: deque[str] = deque(maxlen=100)
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_RECENT_STEPS)
        self._warned: set[str] = set()
        self.best_score = -math.inf
        """On validation, after any step."""
        self.latest: dict[str, Any] = {}
        """The last value of each metric."""
        if start := directory.score(0):
            self._guards.see({"step": 0, "eval/score": start["score"]})
        for row in directory.metrics():
            if row["step"] < before:
                self.see(row)

    def see(self, row: Mapping[str, Any]) -> list[Violation]:
        self.latest |= row
        is_taught = bool(row.get("teacher_coverage"))
        self._empty_steps = self._empty_steps + 1 if row["groups/kept"] == 0 and not is_taught else 0
        if row.get("eval/score") is not None:
            self.best_score = max(self.best_score, row["eval/score"])
        violations = self._guards.see(row)
        self._failing_steps = self._failing_steps + 1 if is_all_failed(row) else 0
        for part, has_failed in self._parts_failed(row).items():
            self._failing_parts[part] = (self._failing_parts[part] + 1) * has_failed
            self._working_parts |= set() if has_failed else {part}
        is_even = row["group_std"] == 0 and self._compares_episodes
        config, loss = self._config, self._config.loss
        has_credit = row.get("credited") and not (loss.kl and loss.kl_in == "reward")
        self._even_steps += is_even
        self._steps_without_signal += is_even and not has_credit
        if row["step"] == min(_FIRST_STEPS, config.run.steps):
            if self._steps_without_signal == row["step"]:
                violations.append(Violation("signal", "warn", 0, _NO_SIGNAL))
            if config.teacher.name and "kl_to_teacher" not in self.latest:
                violations.append(Violation("teacher", "warn", 0, _NO_TEACHING))
            if config.rollout.restarts and "restarts" not in self.latest:
                violations.append(Violation("budget", "warn", 0, _NO_RESTARTS))
        return violations + self._lasting(row)

    def _lasting(self, row: Mapping[str, Any]) -> list[Violation]:
        """Each is told once. A run that never had a signal has been told so already."""
        self._recent.append(row)
        groups = self._config.rollout.problems * _RECENT_STEPS
        flat = sum(r["groups/zero_variance"] for r in self._recent) / groups
        cut = sum(1 - r.get("completed", 1) for r in self._recent) / _RECENT_STEPS
        has_mastered = row.get("success", 0) > 0.8
        had_signal = self._even_steps < row["step"] and self._compares_episodes
        gap, correlation = row.get("logprob_gap", 0), row.get("logprob_correlation", 1)
        found = {
            "mismatch": gap > 0.05 and correlation < 0.99 and _APART.format(gap, correlation),
            "zero_variance": flat > 0.9 and had_signal and not has_mastered and _FLAT.format(flat),
            "completion": cut > 0.5 and _CUT.format(cut),
        }
        violations = [
            Violation(name, "warn", 0, text)
            for name, text in found.items()
            if text and name not in self._warned
        ]
        self._warned.update(violation.guard for violation in violations)
        return violations

    def _parts_failed(self, row: Mapping[str, Any]) -> dict[str, bool]:
        """For each part of a mix that this step played, whether all its episodes failed or are unscored."""
        return {
            name: row[f"parts/{name}/failed"] + row[f"parts/{name}/unscored"] == episodes
            for name, part in self._config.parts.items()
            if (episodes := row.get(f"parts/{name}/episodes")) and part.env.gives_rewards
        }

    def filter_fault(self) -> str | None:
        if self._empty_steps < self._config.filter.patience:
            return None
        return (
            f"filter.name={self._config.filter.name} kept no group for {self._empty_steps} steps in a "
            "row, as the returns within groups are equal. Use problems that the model sometimes solves, "
            "or raise rollout.group_size."
        )

    def episode_fault(self, step: int, trees: Sequence[Tree], row: Mapping[str, Any]) -> str | None:
        """Why the run cannot learn from a batch like this. Episodes that fail are learned from."""
        episodes, limit = row["episodes"], self._config.guards.max_failed
        lost, failed = _errors(trees, scored=False), _errors(trees, scored=True)
        if lost.total() > limit * episodes:
            return (
                f"{lost.total()} of {episodes} episodes of step {step} could not be scored. "
                f"The commonest cause: {lost.most_common(1)[0][0]}"
            )
        is_last = step == self._config.run.steps  # a run too short for our patience must not pass for sound
        patience = min(_FAILING_STEPS, step) if is_last else _FAILING_STEPS
        if is_all_failed(row) and self._failing_steps + 1 >= patience and limit < 1:
            steps = f"steps {step - self._failing_steps} to {step}" if step > 1 else "step 1"
            return (
                f"Every scored episode of {steps} failed, which teaches "
                f"nothing. The commonest cause: {failed.most_common(1)[0][0]}"
            )
        if (
            row["unscored"] == episodes
            and (self.latest.get("reward", 0) is None or (is_last and step == 1))
            and not row.get("teacher_coverage")
        ):
            steps = f"steps {step - 1} and {step}" if step > 1 else "step 1"
            return (
                f"No episode of {steps} got a reward. "
                "Check what the environment or the reward functions return."
            )
        for part, has_failed in self._parts_failed(row).items():
            is_lasting = self._failing_parts[part] + 1 >= _FAILING_STEPS_OF_PART
            if has_failed and (is_lasting or (is_last and part not in self._working_parts)) and limit < 1:
                span = f"{_FAILING_STEPS_OF_PART} steps in a row" if is_lasting else "the whole run"
                errors = failures([tree for tree in trees if tree.decisions[0].part == part])
                cause = errors.most_common(1)[0][0] if errors else "they got no reward"
                return (
                    f"Every episode of env.parts.{part} has failed or gone unscored in "
                    f"{span}. The commonest cause: {cause}"
                )
        for fate, errors in (("are left unscored", lost), ("failed, and count against the model", failed)):
            for error, count in errors.most_common(3):
                kind = re.sub(r"'.*'|\".*\"|\d+", "", error)  # a message often quotes the reply
                if kind not in self._errors_told:
                    self._errors_told.append(kind)
                    _log.warning("Step %d: %d of %d episodes %s: %s", step, count, episodes, fate, error)
        return None


def is_all_failed(row: Mapping[str, Any]) -> bool:
    return bool(row.get("failed") and row["failed"] + row["unscored"] == row["episodes"])


def _errors(trees: Sequence[Tree], *, scored: bool) -> Counter[str]:
    episodes = (episode for tree in trees for episode in tree.episodes)
    return Counter(e.last.error for e in episodes if e.last.error and (e.parts is not None) == scored)
