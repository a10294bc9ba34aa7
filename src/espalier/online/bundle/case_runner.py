"""Decides and learns with a bundle of `cases`, which holds a copy of this file."""

import math
import os
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espalier.online.bundle.files import BaseRunner, BundleError, open_graph
from espalier.online.cases.classifier import Classifier, behaviour
from espalier.online.cases.features import Arrays, case_of, digest, embedding

FORMAT = 2


class Runner(BaseRunner):
    """The rule `cases` on a device. `learn` may run on other threads than `decide`."""

    def __init__(self, bundle: str | os.PathLike[str], state: str | os.PathLike[str]) -> None:
        super().__init__(bundle, FORMAT)
        self._graph = open_graph(self._folder / "encode.onnx")
        self._check_probe(self._ids(self.manifest["probe"]["text"]))
        with (self._folder / "start.bin").open("rb") as file:
            self._first: Arrays = {
                one["name"]: np.fromfile(file, one["type"], math.prod(one["shape"])).reshape(one["shape"])
                for one in self.manifest["start"]
            }
        self._classifier = Classifier(self._first.pop("descriptions"), self._rule)
        self._first["identity"] = np.array(self.manifest["identity"])
        self._open_state(state)

    def probs(self, text: str) -> NDArray[np.float64]:
        return self._classifier.probs(self._state, self._case(text))

    def decide(self, context: str, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """A snapshot, with the `action`. It is JSON-like: keep it until feedback comes."""
        probs, probe = self.probs(context).tolist(), self._rule["probe"]
        drawn_from = behaviour(probs, self._rule, None if probe is None else self.actions.index(probe))
        action = self.actions[(rng or np.random.default_rng()).choice(len(probs), p=drawn_from)]
        return {"id": uuid.uuid4().hex, "context": context, "action": action, "probs": probs}

    def learn(
        self,
        snapshot: dict[str, Any],
        correct: str | Sequence[str] | None,
        outcome: str = "",
        rng: np.random.Generator | None = None,
    ) -> float | None:
        """`correct` is the right action, or several of which one was. Returns the loss, if it learned.

        It needs neither `outcome` nor `rng`, and takes them so that an app works with either rule.
        """
        names = self._named(correct) or set(self.actions)
        case = self._case(snapshot["context"]) | {"digests": np.array([digest(snapshot["id"])])}
        with self._changing:
            state = self._state
            known = state["supports"][state["digests"] == case["digests"]]
            earlier = np.flatnonzero(known[0]).tolist() if len(known) else None
            possible = earlier or list(range(len(self.actions)))
            if not (support := [one for one in possible if self.actions[one] in names]):
                raise BundleError(f"Decision {snapshot['id']} has other feedback, which stands.")
            if support == possible or not np.isfinite(case["vectors"]).all():
                return None
            self._keep(self._classifier.learned(state, case, support, earlier))
        return -math.log(max(1e-300, self._classifier.probs(state, case)[support].sum()))

    def reset(self) -> None:
        """Back to the cases that were shipped."""
        with self._changing:
            self._forget()

    def _first_state(self) -> Arrays:
        return self._first

    def _case(self, text: str) -> Arrays:
        if len(ids := self._ids(text)) > (limit := self.manifest["max_tokens"]):
            raise BundleError(f"The text has {len(ids):,} tokens, and the limit is {limit}. Shorten it.")
        return case_of(text, ids, embedding(ids, self.manifest["window"], self._encoded))

    def _encoded(self, ids: Sequence[int]) -> Any:
        before, after = self.manifest["frame"]
        return self._graph.run(None, {"ids": np.array([*before, *ids, *after], np.int64)})[0]
