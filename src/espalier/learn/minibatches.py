"""Which replies of a step count, and in which update. It reads their sizes, and none of their tokens."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping

from espalier.learn.gradient import units
from espalier.learn.losses import Loss
from espalier.learn.settings import OptimSettings
from espalier.model.parallel import ALONE, ParallelContext
from espalier.trace.record import Decision


def counted_replies(loss: Loss, decisions: Iterable[Decision]) -> list[Decision]:
    return [d for d in decisions if d.sizes.drawn and not (loss.mask_truncated and d.truncated)]


def minibatches(
    loss: Loss,
    settings: OptimSettings,
    decisions: Iterable[Decision],
    places: Mapping[Decision, int] | None = None,
    parallel: ParallelContext = ALONE,
) -> list[list[Decision]]:
    """Runs of the whole batch, so that neighbours keep sharing their prefixes.

    A sharded learner gets its own part of each. `places` are those of its decisions in the whole batch.
    """
    own = units(loss, counted := counted_replies(loss, decisions))
    needed = math.ceil(parallel.total(len(counted)) / (settings.minibatch_size or math.inf))
    count = max(needed, settings.minibatches)
    starts = [number if places is None else places[unit[0]] for number, unit in enumerate(own)]
    whole = sorted(start for share in parallel.gather_shares(starts) for start in share)
    cuts = [len(whole) * number // count for number in range(count)]
    parts: list[list[Decision]] = [[] for _ in cuts]
    for start, unit in zip(starts, own, strict=True):
        parts[bisect_right(cuts, bisect_left(whole, start)) - 1] += unit
    return parts
