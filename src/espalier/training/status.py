"""The line that each step prints, with a sample reply now and then."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from espalier.base.progress import duration
from espalier.config.model import Config
from espalier.trace.record import Tree

_log = logging.getLogger(__name__)

_STEPS_BETWEEN_SAMPLES = 25
_SAMPLE_CHARACTERS = 200


class StatusLine:
    def __init__(self, config: Config, started: float) -> None:
        """`run.time_limit` counts from `started`."""
        self._config, self._seconds = config, deque[float](maxlen=20)
        self._deadline = started + (config.run.time_limit or math.inf)
        self._began, self._shown, self._in_steps = time.monotonic(), 0, 0.0

    def show(self, row: Mapping[str, Any], trees: Sequence[Tree]) -> None:
        config, steps = self._config, self._config.run.steps
        samples = config.loss.uses_advantages
        uses_rewards = samples and config.gives_rewards
        names = ["reward"] * uses_rewards + (["kl_to_teacher", "entropy"] if samples else ["loss"])
        shown = [f"{name} {row[name]:.3f}" for name in names if row.get(name) is not None]
        if uses_rewards and config.teacher.reward_weight:
            with_signal = sum(bool(tree.returns) for tree in trees) - row["groups/zero_variance"]
            shown.append(f"{with_signal}/{len(trees)} groups with signal")
        shown.append(f"gradient norm {row['grad_norm']:.3g}" if row.get("updates") else "no update")
        shown += [f"{row['truncated']:.0%} cut off"] if samples and row["truncated"] is not None else []
        shown += [f"{row[name]} {name}" for name in ("failed", "unscored") if row[name]]
        seconds = row["seconds"]
        speed = (row["tokens/sampler"] + row.get("tokens/learner", 0)) / seconds
        left = duration(self._time_left(seconds, steps - row["step"]))
        shown += [f"{speed:.0f} tokens/s", f"{seconds:.1f} s", f"{left} left"]
        _log.info("Step %d/%d: %s", row["step"], steps, ", ".join(shown))
        if samples and row["step"] % _STEPS_BETWEEN_SAMPLES == 1:
            _show_sample(trees[0])

    def _time_left(self, seconds: float, steps: int) -> float:
        """At the pace of the latest steps, plus what validating and saving have added to a step so far."""
        self._seconds.append(seconds)
        now, self._shown, self._in_steps = time.monotonic(), self._shown + 1, self._in_steps + seconds
        between = max(0.0, now - self._began - self._in_steps) / self._shown
        return max(0.0, min((fmean(self._seconds) + between) * steps, self._deadline - now))


def _show_sample(tree: Tree) -> None:
    """As a literal, so that a reply cannot send the terminal commands."""
    if episode := next((one for one in tree.episodes if one.last.text), None):
        earned = "unscored" if episode.reward is None else f"return {episode.reward:.3g}"
        _log.info("A sample reply (%s): %r", earned, episode.last.text[:_SAMPLE_CHARACTERS])
