"""Proof that vLLM computes with the weights that it was sent, from its log-probs and the learner's.

One update often moves log-probs by less than two engines differ in bf16, so their nearness proves little.
But each engine repeats itself to the last bit, and any real change of weights changes how it rounds.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from statistics import median

from torch import Tensor

from espalier.base.errors import EspalierError
from espalier.base.files import write_text
from espalier.model.decoding import Decoding
from espalier.model.policy import Policy
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

Rows = list[list[float]]
"""For each sequence, the log-probs of its tokens after the first."""
Score = Callable[[Policy, Sequence[Decision], Decoding, int], Mapping[Decision, Tensor]]
"""The learner's `logprobs_of`."""

_FILE = "probe.json"
_BEFORE = "the weights before"
_TOKENS = 16
_TEXTS = (
    "The ferry leaves at nine, and the last bus reaches the harbour ten minutes later.",
    "def area(width, height):\n    return width * height  # in square metres",
    "If 3x + 7 = 22, then x is 5, so twice x plus one must be 11.",
    "Push the box to the left, then walk round it and push it up twice.",
    '{"name": "search", "arguments": {"query": "weather in Lisbon tomorrow"}}',
    "Water boils at a lower temperature on a mountain, because the air is thinner there.",
    "She read the letter again, folded it, and put it back where she had found it.",
    "Thank you for waiting. The tests pass now, and the change is ready to be merged.",
)
_LEAST_NOISE = 3e-4
_NOISES = 3
"""The gap may be this many times the first one."""
_SHARE_OF_MOVE = 0.25
"""Or this share of how far training has moved the log-probs, as rounding grows with them."""


class PushFailed(EspalierError):
    """vLLM would sample from other weights than the learner's."""


@dataclass(frozen=True)
class Probe:
    """What the learner computes for a few short texts. It lies beside the weights of each push."""

    sequences: list[list[int]]
    logprobs: Rows
    is_repeatable: bool
    """Whether a second pass gave the same bits."""
    base: Rows | None
    """With an adapter, the log-probs without it."""

    @classmethod
    def of(cls, policy: Policy, context: int | None, score: Score, last: "Probe | None" = None) -> "Probe":
        length = max(2, min(_TOKENS, context - 1)) if context else _TOKENS
        # A first token that they share would move them all at once, so they also go without it.
        tokenized = (policy.tokenizer(list(_TEXTS), add_special_tokens=adds) for adds in (True, False))
        distinct = dict.fromkeys(tuple(ids[:length]) for texts in tokenized for ids in texts["input_ids"])
        sequences = [list(ids) for ids in distinct]
        decisions = [Decision(id="", context=Tokens(ids[:1]), tokens=ids[1:]) for ids in sequences]

        def logprobs() -> Rows:
            found = score(policy, decisions, Decoding(), len(_TEXTS) * _TOKENS)
            return [found[decision].tolist() for decision in decisions]

        base = last.base if last else None
        if policy.adapter is not None and base is None:
            with policy.adapter.disable_adapter():
                base = logprobs()
        return cls(sequences, first := logprobs(), first == logprobs(), base)

    @classmethod
    def read(cls, folder: Path) -> "Probe | None":
        """None too if the learner's own are not finite, which is for the run's guards to judge."""
        probe = cls(**json.loads((folder / _FILE).read_text())) if (folder / _FILE).is_file() else None
        return probe if probe and all(map(math.isfinite, chain(*probe.logprobs))) else None

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / _FILE, json.dumps(asdict(self)))


class Prover:
    """Follows one replica from push to push."""

    def __init__(self, max_gap: float) -> None:
        self._max_gap = max_gap
        self._first: tuple[Rows, Rows] | None = None
        self._earlier: dict[str, tuple[Rows, Rows]] = {}
        """The learner's and the replica's, under weights that it should no longer have."""

    def see_base(self, expected: Rows, found: Rows) -> None:
        self._earlier["the base model, without the adapter"] = expected, found
        self._first = self._first or (expected, found)

    def fault(self, probe: Probe, found: Rows) -> str | None:
        """What shows that `found` is not from the probe's weights."""
        expected, gap = probe.logprobs, distance(probe.logprobs, found)
        start, at_start = self._first or (expected, found)
        noise = min(self._max_gap, _NOISES * max(_LEAST_NOISE, distance(start, at_start)))
        for weights, (once_expected, once_found) in self._earlier.items():
            # An update too small to change all of the learner's sequences may change none of vLLM's.
            has_moved = probe.is_repeatable and all(map(list.__ne__, expected, once_expected))
            is_nearer = gap > max(noise, 3 * distance(once_expected, found))
            if (has_moved and found == once_found) or is_nearer:
                moved = distance(expected, once_expected)
                return (
                    f"it still gives the log-probs of {weights}, and the learner's have moved by {moved:.2g}"
                )
        if not gap <= (limit := max(noise, _SHARE_OF_MOVE * distance(expected, start))):
            why = "sampler.max_gap allows" if limit == self._max_gap else "rounding explains"
            return f"its log-probs differ from the learner's by {gap:.2g}, and {why} {limit:.2g}"
        self._first = start, at_start
        if _BEFORE not in self._earlier or found != self._earlier[_BEFORE][1]:  # so that small updates add up
            self._earlier[_BEFORE] = expected, found
        return None


def distance(one: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> float:
    """The median, as rounding may send a few tokens to other experts. Only of texts that open as usual."""
    pairs = zip(chain(*one[: len(_TEXTS)]), chain(*other[: len(_TEXTS)]), strict=True)
    return median(abs(a - b) for a, b in pairs)
