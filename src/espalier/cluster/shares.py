"""Cuts a batch into the learners' shares. It reads sizes, and no tokens."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from espalier.trace.record import Decision

KindOf = Callable[[Sequence[Decision]], Hashable]


def even_shares(decisions: Sequence[Decision], count: int, kind_of: KindOf = lambda _: 0) -> list[list[int]]:
    """The places of each share's decisions, in order. A share may be empty, and no episode is parted.

    Each kind of episode is cut into runs of about equal tokens, so neighbours keep sharing their prefixes.
    """
    episodes = defaultdict[str, list[int]](list)
    for place, decision in enumerate(decisions):
        episodes[decision.line].append(place)
    kinds = defaultdict[Hashable, list[tuple[list[int], int]]](list)
    for places in episodes.values():
        own = [decisions[place] for place in places]
        kinds[kind_of(own)].append((places, max(1, _distinct_tokens(own))))
    shares: list[list[int]] = [[] for _ in range(count)]
    for alike in kinds.values():
        total, before = sum(tokens for _, tokens in alike), 0
        for places, tokens in alike:
            shares[(2 * before + tokens) * count // (2 * total)] += places  # where its middle falls
            before += tokens
    return [sorted(share) for share in shares]


def lineage(decisions: Iterable[Decision]) -> list[Decision]:
    """Them and all that they extend, earliest first. In that order, pickle does not recurse through turns."""
    found: dict[Decision, None] = {}
    for last in decisions:
        chain = [last]
        while (earlier := chain[-1].extends) is not None and earlier not in found:
            chain.append(earlier)
        found.update(dict.fromkeys(reversed(chain)))
    return list(found)


def _distinct_tokens(episode: Sequence[Decision]) -> int:
    lengths: dict[Decision | None, int] = {d: (sizes := d.sizes).context + sizes.tokens for d in episode}
    return sum(lengths[decision] - lengths.get(decision.extends, 0) for decision in episode)
