"""`episodes`: the best episodes of a run, as conversations that `sft` reads."""

import json
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import write_text, writing
from espalier.base.keys import identity
from espalier.chat.renderer import Renderer
from espalier.commands.episode_conversations import conversations_of
from espalier.config.model import load_config
from espalier.rundir.directory import RunDirectory
from espalier.trace.record import Episode
from espalier.trace.store import read_trees

_log = logging.getLogger(__name__)

Rows = list[dict[str, Any]]


def write_episodes(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str], top: int = 1, min_reward: float | None = None
) -> Rows:
    """Write the `top` episodes of each problem in a run's traces to a JSONL file, and return the rows.

    An episode needs a return of `min_reward`. Without that it must be solved, or beat the run's mean return
    where no success is reported. Among equals the latest comes first.
    """
    directory, target = RunDirectory(run), Path(out).expanduser()
    directory.summary()
    if target.suffix != ".jsonl" or target.exists():
        raise InputError(f"--out {out} must be a new file whose name ends in .jsonl. Choose another.")
    if top < 1:
        raise InputError(f"--top {top} would write nothing. Set it to 1 or more.")
    if not (files := sorted(directory.trace_file(0).parent.glob("step-*.parquet"), reverse=True)):
        raise InputError(f"{run} has stored no episode. Train with run.trace_every above 0.")
    from espalier.workers.model_files import make_renderers, read_text_configs

    config = load_config(directory.config_file)
    selection = _Selection(make_renderers(config, read_text_configs(config)), top, min_reward)
    for episode in (one for file in files for tree in read_trees(file) for one in tree.episodes):
        if episode.reward is not None:
            selection.add(episode, episode.reward)
    if lost := selection.lost:
        _log.warning("%d episodes are left out, most often as %s", lost.total(), lost.most_common(1)[0][0])
    if not (rows := selection.rows()):
        raise InputError(selection.why_empty(run))
    with writing(out):
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return rows


class _Selection:
    """The best episodes so far of each problem."""

    def __init__(self, renderers: Mapping[str, Renderer], top: int, min_reward: float | None) -> None:
        self._renderers, self._top, self._min_reward = renderers, top, min_reward
        self._best = defaultdict[tuple[str, str], list[tuple[float, str, Rows]]](list)
        self._returns = defaultdict[str, list[tuple[float, float]]](list)
        """With their weights, by part, as each part of a mix has its own scale."""
        self._with_success, self._flaws, self._highest = set[str](), Counter[str](), -math.inf
        self.lost = Counter[str]()
        """Why good episodes made no conversation."""

    def add(self, episode: Episode, reward: float) -> None:
        last = episode.last
        self._returns[last.part].append((reward, episode.weight))
        self._with_success |= set() if last.success is None else {last.part}
        kept = self._best[last.part, last.problem]
        if flaw := _flaw(episode):
            self._flaws[flaw] += 1
            return
        self._highest = max(self._highest, reward)
        is_good = last.success is not False if self._min_reward is None else reward >= self._min_reward
        if not is_good or (len(kept) == self._top and reward <= kept[-1][0]):
            return
        try:
            rows = conversations_of(episode, self._renderers)
        except InputError as error:
            self.lost[str(error)] += 1
            return
        if (key := identity(rows)) not in [other for _, other, _ in kept]:
            about = {"reward": reward, "success": last.success, "problem": last.problem}
            about |= {"part": last.part} if last.part else {}
            kept.append((reward, key, [row | about for row in rows]))
            kept[:] = sorted(kept, key=lambda one: -one[0])[: self._top]

    def rows(self) -> Rows:
        rows = [row for kept in self._best.values() for _, _, own in kept for row in own]
        if self._min_reward is not None:
            return rows
        means = {
            part: fmean(*zip(*own, strict=True)) + 1e-9
            for part, own in self._returns.items()
            if part not in self._with_success and any(weight for _, weight in own)
        }
        return [r for r in rows if r["success"] or r["reward"] > means.get(r.get("part", ""), math.inf)]

    def why_empty(self, run: object) -> str:
        if self.lost and not any(self._best.values()):
            cause = self.lost.most_common(1)[0][0]
            return f"No good episode of {run} makes a conversation, most often as {cause}"
        flaws = "".join(f" Of its episodes, {count} {flaw}" for flaw, count in self._flaws.most_common(1))
        if self._highest > -math.inf:
            return (
                f"No whole episode of {run} is good enough, and their best return is {self._highest:g}. "
                f"Set --min-reward to the least return to take.{flaws}"
            )
        return f"{run} has no whole episode with a reward.{flaws}"


def _flaw(episode: Episode) -> str | None:
    """A reply that was cut off would teach the model to stop there."""
    if episode.last.error is not None:
        return f"failed: {episode.last.error}"
    if any(decision.truncated for decision in episode.decisions):
        return "had a reply cut off. Train with a higher rollout.max_tokens or rollout.context."
    return None
