"""Decides and learns with a bundle of `online-sdft`, which holds a copy of this file."""

import functools
import json
import os
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espalier.online.bundle.files import BaseRunner, BundleError, open_graph

FORMAT = 1
GRAPHS = ("trunk", "decide", "learn", "optimise")

Floats = NDArray[np.float32]


class Runner(BaseRunner):
    """Online-SDFT on a device. `learn` may run on one other thread than `decide`."""

    def __init__(self, bundle: str | os.PathLike[str], state: str | os.PathLike[str]) -> None:
        super().__init__(bundle, FORMAT)
        self._check_probe(self.prompt(self.manifest["probe"]["text"]))
        self._graphs = {name: open_graph(self._folder / f"{name}.onnx") for name in GRAPHS}
        self._hidden = functools.lru_cache(2 * self._rule["rows"])(self._trunk)
        self._open_state(state)
        self._decisions = int(self._state["decisions"])

    def prompt(self, text: str, role: str = "student") -> list[int]:
        before, after = self.manifest["prompts"][role]
        ids = [*before, *self._ids(text), *after]
        if len(ids) > (limit := self.manifest["max_tokens"]):
            raise BundleError(
                f"The prompt has {len(ids):,} tokens, and the limit is {limit}. Shorten the text."
            )
        return ids

    def probs(self, text: str) -> Floats:
        return self._run("decide", hidden=self._hidden(text), adapter=self._state["adapter"])[0]

    def teacher_probs(self, view: str) -> Floats:
        hidden = self._trunk(view, "teacher")
        return self._run("decide", hidden=hidden, adapter=np.zeros_like(self._state["adapter"]))[0]

    def decide(self, context: str, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """A snapshot, with the `action`. It is JSON-like: keep it until feedback comes."""
        probs = self.probs(context)
        self._decisions += 1
        action = (rng or np.random.default_rng()).choice(
            self.actions, p=self.behaviour(probs, self._decisions)
        )
        return {"id": uuid.uuid4().hex, "context": context, "action": str(action), "probs": probs.tolist()}

    def behaviour(self, probs: Floats, step: int) -> NDArray[np.float64]:
        rule, each = self._rule, np.eye(len(probs))
        greedy = each[probs.argmax()]
        mixed = (1 - rule["epsilon"]) * greedy + rule["epsilon"] / len(probs)
        if rule["probe"] is not None and probs.max() <= rule["probe_below"]:
            weight = rule["probe_weight"] * 2 ** (-(step - 1) / rule["probe_half_life"])
            mixed += weight * (each[self.actions.index(rule["probe"])] - mixed)
        settled = max(0, step - (rule["settle_after"] or step))
        return np.asarray(greedy + (mixed - greedy) * 2 ** (-settled / 5))

    def learn(
        self,
        snapshot: dict[str, Any],
        correct: str | Sequence[str] | None,
        outcome: str = "",
        rng: np.random.Generator | None = None,
    ) -> float | None:
        """`correct` is the right action, or several of which one was. Returns the loss, if it trained."""
        names = self._named(correct)
        with self._changing:
            return self._learn(snapshot, sorted(map(self.actions.index, names)), outcome, rng)

    def _learn(
        self, snapshot: dict[str, Any], support: list[int], outcome: str, rng: np.random.Generator | None
    ) -> float | None:
        state, rows, rule = self._state, json.loads(str(self._state["rows"])), self._rule
        earlier = next((row for row in rows if row["id"] == snapshot["id"]), None)
        if earlier is not None:  # feedback that adds to it takes its place
            support = [one for one in earlier["support"] if one in support or not support]
            outcome, before = outcome or earlier.get("outcome", ""), earlier.get("outcome", "")
            if not support or before not in ("", outcome):
                raise BundleError(f"Decision {snapshot['id']} has other feedback, which stands.")
            if (support, outcome) == (earlier["support"], before):
                return None
            rows.remove(earlier)
        if len(support) in (0, len(self.actions)):
            return None
        row = {"id": snapshot["id"], "text": snapshot["context"], "support": support, "outcome": outcome}
        *older, newest = rows = [*rows, row | {"target": self._target(snapshot, support, outcome)}][
            -rule["rows"] :
        ]
        rng, loss = rng or np.random.default_rng(), None
        for _ in range(rule["steps"] if len(rows) >= rule["warmup"] else 0):
            drawn = np.argsort(-np.log1p(-rng.random(len(older))) / self._weights(older))
            state, loss = self._step(state, [newest, *(older[n] for n in drawn[: rule["batch_size"] - 1])])
        if not (np.isfinite(state["adapter"]).all() and np.isfinite(newest["target"]).all()):
            return None
        self._keep(state | {"rows": json.dumps(rows), "decisions": self._decisions})
        return loss

    def reset(self) -> None:
        """Back to the adapter that was shipped."""
        with self._changing:
            self._forget()
            self._decisions = 0

    def _target(self, snapshot: dict[str, Any], support: list[int], outcome: str) -> list[float]:
        own, rule = np.array(snapshot["probs"]), self._rule
        if len(support) > 1:
            kept = np.isin(np.arange(len(own)), support) * (own + 1e-30)
            return list(kept / kept.sum())
        target = rule["decision_weight"] * own
        target[support[0]] += 1 - rule["teacher_weight"] - rule["decision_weight"]
        if rule["teacher_weight"]:
            lines = [
                snapshot["context"],
                f"Chosen: {snapshot['action']}.",
                *[f"Outcome: {outcome}."] * bool(outcome),
            ]
            view = "\n".join([*lines, f"They wanted {self.actions[support[0]]}."])
            target += rule["teacher_weight"] * self.teacher_probs(view)
        return list(target)

    def _weights(self, rows: list[dict[str, Any]]) -> NDArray[np.float64]:
        labels = np.array([row["support"][0] if len(row["support"]) == 1 else -1 for row in rows])
        recency = 2 ** -np.minimum(500, np.arange(len(rows), 0, -1) / (self._rule["half_life"] or np.inf))
        totals = (labels[:, None] == labels) @ recency
        return np.asarray(recency / totals * np.where(labels < 0, self._rule["ambiguous_weight"], 1))

    def _step(self, state: dict[str, Any], batch: list[dict[str, Any]]) -> tuple[dict[str, Any], float]:
        adapter, step = state["adapter"], state["step"] + 1
        found = [
            self._run(
                "learn", hidden=self._hidden(row["text"]), adapter=adapter, target=np.float32(row["target"])
            )
            for row in batch
        ]
        loss, gradient = (np.mean(values, 0) for values in zip(*found, strict=True))
        rate = np.full(1, self._rule["learning_rate"], np.float32)
        moments = {"mean": state["mean"], "square": state["square"]}
        new = self._run("optimise", adapter=adapter, gradient=gradient, step=step, rate=rate, **moments)
        return state | dict(zip(("adapter", "mean", "square"), new, strict=True)) | {"step": step}, float(
            loss
        )

    def _first_state(self) -> dict[str, Any]:
        adapter = np.fromfile(self._folder / "adapter.bin", "<f4")
        moments = {
            "mean": np.zeros_like(adapter),
            "square": np.zeros_like(adapter),
            "step": np.zeros(1, "f4"),
        }
        return {
            "identity": self.manifest["identity"],
            "adapter": adapter,
            **moments,
            "rows": "[]",
            "decisions": 0,
        }

    def _trunk(self, text: str, role: str = "student") -> Floats:
        return self._run("trunk", ids=np.array(self.prompt(text, role), np.int64))[0]

    def _run(self, graph: str, **inputs: Any) -> list[Floats]:
        return list(self._graphs[graph].run(None, inputs))
