"""The encoder and what has been learned on it, with the methods by which a learner stores any policy."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from espalier.base.errors import InputError
from espalier.online.cases.classifier import Classifier
from espalier.online.cases.encoder import Encoder
from espalier.online.cases.features import Arrays
from espalier.online.lessons import Probs
from espalier.online.policy import fingerprint
from espalier.online.prompts import TaskSettings


def description(name: str, meaning: str) -> str:
    """`lost_card` and `lostCard` are read as words."""
    words = re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])", " ", name)
    return f"{words}: {meaning}" if meaning else words


class CasePolicy:
    last_prompt = ()

    def __init__(self, encoder: Encoder, task: TaskSettings, settings: Mapping[str, Any]) -> None:
        self.encoder, self.task, vectors = encoder, task, []
        for name, meaning in task.actions.items():
            try:
                vectors.append(self.case(description(name, meaning))["vectors"][0])
            except InputError as error:
                raise InputError(f"task.actions.{name}: {error}") from None
        self.classifier = Classifier(np.array(vectors), settings)
        self.start_run(0.0)

    def start_run(self, lr: float) -> None:
        self.arrays, self.updates = self.classifier.first_state(), 0

    def case(self, text: str) -> Arrays:
        return self.encoder.case(text, self.encoder.ids(text, self.task.max_tokens))

    def check_length(self, text: str) -> None:
        self.encoder.ids(text, self.task.max_tokens)

    def probs(self, text: str) -> Probs:
        return tuple(self.classifier.probs(self.arrays, self.case(text)).tolist())

    def learn(self, text: str, support: Sequence[int], earlier: Sequence[int] | None = None) -> None:
        self.arrays = self.classifier.learned(self.arrays, self.case(text), support, earlier)
        self.updates += 1

    def state(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values) for name, values in self.arrays.items()}

    adapter = state

    def restore(self, state: Mapping[str, Tensor], updates: int) -> None:
        self.arrays, self.updates = {name: values.numpy() for name, values in state.items()}, updates

    def identity(self) -> dict[str, Any]:
        weights = self.encoder.model.named_parameters()  # a pooler that the files lack is made at random
        return {"cases.encoder": fingerprint(one for one in weights if not one[0].startswith("pooler."))}

    def migrated(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored
