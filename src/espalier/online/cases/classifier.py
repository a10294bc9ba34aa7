"""The model of the `cases` rule. It needs only numpy, as bundles hold a copy of this file.

An action's logit is `scale` times the cosine of the text and the action's prototype, plus a kernel
logistic regression over the stored cases. A lesson says which actions may have been right (its support), and
the likelihood is their joint probability. So "wrong" lowers one action and raises all the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espalier.online.cases.features import MAX_NUMBERS, WORD_BITS, Arrays, unit

_OF_A_CASE = ("vectors", "words", "names", "numbers", "digests", "supports", "weights", "ages")

CONSTANTS = {
    "scale": 25.0,  # of the prototypes' cosines, at the start
    "scale_deviation": 12.0,  # how far lessons are expected to move that
    "typical_weight": 1.5,  # of the mean message in each prototype, beside a description of weight 1
    "sharpness": 2.5,  # of the kernel over texts
    "rank_width": 0.3,  # of the kernel over numbers, whose ranks go from 0 to 1
    "neighbours": 48,  # the cases that are fitted again with each lesson
    "sweeps": 8,  # over those cases
}


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def behaviour(probs: Sequence[float], settings: Mapping[str, Any], probe: int | None) -> NDArray[np.float64]:
    """What an action is drawn from: nearly always the likeliest, unless another comes close."""
    odds = np.array(probs) * np.where(np.arange(len(probs)) == probe, np.e, 1)
    if settings["temperature"]:
        odds = (odds / odds.max()) ** (1 / settings["temperature"])
    else:
        odds = np.arange(len(odds)) == odds.argmax()
    return np.asarray((1 - settings["epsilon"]) * odds / odds.sum() + settings["epsilon"] / len(odds))


@dataclass(frozen=True)
class Classifier:
    """It holds no state: `learned` returns a new one, and leaves the old one as it was."""

    descriptions: NDArray[np.float32]
    """The actions' embeddings, [actions, width]."""
    settings: Mapping[str, Any]
    """Those of the rule."""

    def first_state(self) -> Arrays:
        count, width = self.descriptions.shape
        return {
            "vectors": np.zeros((0, width), np.float32),
            "words": np.zeros((0, WORD_BITS // 64), np.int64),
            "names": np.zeros((0, MAX_NUMBERS), np.int64),
            "numbers": np.zeros((0, MAX_NUMBERS)),
            "digests": np.zeros(0, np.int64),
            "supports": np.zeros((0, count), bool),
            "weights": np.zeros((0, count), np.float32),
            "ages": np.zeros(0, np.int64),
            "sums": np.zeros((count + 1, width), np.float32),  # of each action's messages, and then of all
            "lessons": np.zeros(1),  # in the last of those sums
            "scale": np.array([CONSTANTS["scale"]]),
            "evidence": np.zeros(1),  # what the lessons add to the precision of the scale
        }

    def probs(self, state: Arrays, case: Arrays) -> NDArray[np.float64]:
        return softmax(self._logits(state, case, self._kernel(case, state))[0])

    def learned(
        self, state: Arrays, case: Arrays, support: Sequence[int], earlier: Sequence[int] | None = None
    ) -> Arrays:
        """`earlier` is the support of a lesson on the same decision, whose place this one takes."""
        actions = np.arange(len(self.descriptions))
        if earlier is not None:
            state = self._without(state, case, np.isin(actions, earlier))
        case = case | {
            "supports": np.isin(actions, support)[None],
            "weights": np.zeros((1, len(actions)), np.float32),
            "ages": np.zeros(1, np.int64),
        }
        fading = self._fading(1)
        state = self._rescaled(state, case)
        state |= {"ages": state["ages"] + 1, "lessons": state["lessons"] * fading + 1}
        state["sums"] = state["sums"] * fading + _summands(case)
        state |= {name: np.concatenate([state[name], case[name]]) for name in _OF_A_CASE}
        return self._trimmed(state | {"weights": self._fitted(state, case)})

    def _cosines(self, state: Arrays, cases: Arrays) -> NDArray[np.float32]:
        """With each prototype. Without the mean message, the first action to be right would draw them all."""
        typical = state["sums"][-1] / (float(state["lessons"][0]) + 2)
        start = self.settings["description_weight"] * self.descriptions
        start = start + self.settings["description_weight"] * CONSTANTS["typical_weight"] * typical
        prototypes = unit(start + self.settings["prototype_weight"] * state["sums"][:-1])
        return np.asarray(cases["vectors"] @ prototypes.T)

    def _logits(self, state: Arrays, cases: Arrays, kernel: NDArray[np.float32]) -> NDArray[np.float64]:
        return np.asarray(state["scale"] * self._cosines(state, cases) + kernel @ state["weights"])

    def _kernel(self, cases: Arrays, state: Arrays) -> NDArray[np.float32]:
        """[cases, stored cases]"""
        share = self.settings["word_share"]
        alike = (1 - share) * (cases["vectors"] @ state["vectors"].T) + share * _shared_words(cases, state)
        kernel = np.exp(CONSTANTS["sharpness"] * (alike - 1))
        kernel += self.settings["number_weight"] * _near_numbers(cases, state)
        return np.asarray(self.settings["case_weight"] * kernel, np.float32)

    def _rescaled(self, state: Arrays, case: Arrays) -> Arrays:
        """A Newton step on a lesson that it has not seen, so that prototypes which mislead count for less."""
        logits, cosines = self._logits(state, case, self._kernel(case, state)), self._cosines(state, case)[0]
        probs, wanted = softmax(logits)[0], softmax(np.where(case["supports"], logits, -np.inf))[0]
        evidence = state["evidence"] * self._fading(1) + probs @ (cosines - probs @ cosines) ** 2
        step = (wanted - probs) @ cosines / (CONSTANTS["scale_deviation"] ** -2 + evidence)
        return state | {"evidence": evidence, "scale": np.maximum(0, state["scale"] + step)}

    def _fitted(self, state: Arrays, case: Arrays) -> NDArray[np.float32]:
        """The weights, with those of the newest case and its neighbours moved towards their optimum.

        There a case's weights are its probabilities within its support, less those over all actions. Each
        step is divided by a bound on the curvature that its neighbours add up to.
        """
        newest_first = self._kernel(case, state)[0, ::-1].copy()
        newest_first[0] = np.inf
        near = (
            len(newest_first) - 1 - np.argsort(-newest_first, kind="stable")[: int(CONSTANTS["neighbours"])]
        )
        cases = {name: state[name][near] for name in _OF_A_CASE}
        kernel = self._kernel(cases, state)
        logits, own, kernel = self._logits(state, cases, kernel), cases["weights"], kernel[:, near]
        for _ in range(int(CONSTANTS["sweeps"])):
            probs = softmax(logits)
            gap = softmax(np.where(cases["supports"], logits, -np.inf)) - probs - own
            step = gap / (1 + kernel @ (2 * probs * (1 - probs) + np.abs(gap)))
            own, logits = own + step, logits + kernel @ step
        weights = state["weights"].copy()
        weights[near] = np.where(np.abs(own) < 1e-20, 0, own)  # subnormal floats are slow to multiply
        return weights

    def _trimmed(self, state: Arrays) -> Arrays:
        """Old cases that the prototypes explain go first. They stay in the sums."""
        if (extra := len(state["ages"]) - self.settings["rows"]) <= 0:
            return state
        worth = np.abs(state["weights"]).sum(1) * self._fading(state["ages"])
        return _dropped(state, np.argsort(worth, kind="stable")[:extra])

    def _without(self, state: Arrays, case: Arrays, support: NDArray[np.bool_]) -> Arrays:
        same = (state["digests"] == case["digests"]) & (state["supports"] == support).all(1)
        if not same.any():
            return state
        row = np.flatnonzero(same)[-1:]
        left, old = self._fading(int(state["ages"][row[0]])), {name: state[name][row] for name in _OF_A_CASE}
        less = {"sums": state["sums"] - left * _summands(old), "lessons": state["lessons"] - left}
        return _dropped(state | less, row)

    def _fading(self, lessons: Any) -> Any:
        return 0.5 ** (lessons / self.settings["half_life"])


def _summands(case: Arrays) -> NDArray[np.float32]:
    """A case counts for an action only if no other may have been right."""
    support = case["supports"][0]
    return np.outer(np.append(support & (support.sum() == 1), True), case["vectors"][0])


def _dropped(state: Arrays, rows: NDArray[np.intp]) -> Arrays:
    return state | {name: np.delete(state[name], rows, 0) for name in _OF_A_CASE}


def _shared_words(cases: Arrays, state: Arrays) -> NDArray[np.float64]:
    """The cosine of two sets of tokens."""
    ours, theirs = cases["words"].view(np.uint64), state["words"].view(np.uint64)
    shared = np.array([np.bitwise_count(words & theirs).sum(1) for words in ours])
    sizes = np.outer(np.bitwise_count(ours).sum(1), np.bitwise_count(theirs).sum(1))
    return np.asarray(shared / np.sqrt(np.maximum(1, sizes)))


def _near_numbers(cases: Arrays, state: Arrays) -> NDArray[np.float64]:
    """Numbers of one name are compared by their ranks among the stored ones, so their unit does not count."""
    total = np.zeros((len(cases["names"]), len(state["names"])))
    for name in np.unique(cases["names"][cases["names"] > 0]):
        ours, theirs = np.nonzero(cases["names"] == name), np.nonzero(state["names"] == name)
        known = np.sort(state["numbers"][theirs])
        first, second = (
            (known.searchsorted(values) + known.searchsorted(values, "right")) / max(1, 2 * len(known))
            for values in (cases["numbers"][ours], state["numbers"][theirs])
        )
        gaps = (first[:, None] - second) / CONSTANTS["rank_width"]
        total[np.ix_(ours[0], theirs[0])] += np.exp(-(gaps**2) / 2)
    counts = np.outer((cases["names"] > 0).sum(1), (state["names"] > 0).sum(1))
    return np.asarray(total / np.sqrt(np.maximum(1, counts)))
