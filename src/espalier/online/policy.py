"""A frozen model with one adapter, which picks an action by the logits of the actions' codes.

A prompt is forked into one sibling for each action. They cost one path of the trie, and their log-probs
are the whole distribution.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from espalier.base.errors import InputError, NonFiniteError
from espalier.base.keys import identity
from espalier.chat.settings import ChatSettings
from espalier.learn.learner import Learner
from espalier.learn.losses import Loss, LossInputs
from espalier.learn.scoring import logprobs_of
from espalier.learn.settings import OptimSettings
from espalier.model.adapters import decoder_name
from espalier.model.decoding import Decoding
from espalier.model.lora import layer_of, text_modules
from espalier.model.policy import Policy
from espalier.online.frozen_layers import FrozenLayers
from espalier.online.lessons import Probs
from espalier.online.prompts import Example, Ids, Prompts, TaskSettings
from espalier.trace.advantage import Advantage
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

OPTIM = OptimSettings()


def fingerprint(weights: Iterable[tuple[str, Tensor]]) -> str:
    """A model is known by a sample of its weights, so its folder may move."""
    return identity(
        [weight.flatten()[:8].bfloat16().float() for name, weight in weights if "lora_" not in name]
    )


class ActionLoss(Loss):
    """Summed over all actions: the cross-entropy with their advantages, less a bonus for entropy."""

    uses_advantages: ClassVar[bool] = False

    def per_token(self, inputs: LossInputs) -> Tensor:
        return (inputs.values["entropy"] * inputs.logprobs.exp() - inputs.advantages) * inputs.logprobs


class ChoicePolicy:
    """What a rule decides and learns with. An update that is not finite raises, and changes nothing."""

    def __init__(self, model: Policy, task: TaskSettings, chat: ChatSettings) -> None:
        self.model, self.task, self.prompts = model, task, Prompts(model.tokenizer, task, chat)
        if task.max_tokens > (model.context_limit or math.inf):
            raise InputError(f"task.max_tokens is over the model's {model.context_limit}. Lower it.")
        self._first = self.adapter()
        examples = [self.prompts.student(text) for text in ("", "?")]
        self.frozen = FrozenLayers.of(model, examples, task.max_tokens)
        self._trained = self.frozen.rest if self.frozen else model
        self._learner = Learner(self._trained, ActionLoss(), OPTIM, Decoding())
        self.start_run(0.0)

    def start_run(self, lr: float) -> None:
        """The first adapter again, and a new optimiser."""
        self.restore(self._first, updates=0)
        self._rate = lr
        self.last_prompt: Ids = ()

    def probs(self, text: str, examples: Sequence[Example] = ()) -> Probs:
        """With the adapter, after any examples of a text and its right action."""
        self.last_prompt = self.prompts.student(text, examples)
        return self._probs(self.last_prompt)

    def check_length(self, text: str) -> None:
        self.prompts.student(text)

    def base_probs(self, text: str) -> Probs:
        with self.model.adapter.disable_adapter():
            return self.probs(text)

    def teacher_probs(self, view: str) -> Probs:
        with self.model.adapter.disable_adapter():
            return self._probs(self.prompts.teacher(view))

    def update(
        self, rows: Sequence[tuple[str, Sequence[float]]], weights: Sequence[float] | None = None
    ) -> float:
        """One step of cross-entropy on (text, target distribution). Returns the loss."""
        shares = np.ones(len(rows)) if weights is None else np.divide(weights, np.mean(weights))
        targets = np.array([target for _, target in rows]) * shares[:, None]
        return self._step([text for text, _ in rows], targets)

    def update_support(
        self, rows: Sequence[tuple[str, Sequence[int]]], weights: Sequence[float] | None = None
    ) -> float:
        """One step on (text, the actions that may be right), which raises their joint probability."""
        logprobs = self._logprobs([self.prompts.student(text) for text, _ in rows])
        inside = torch.tensor([[one in support for one in range(logprobs.shape[1])] for _, support in rows])
        kept = logprobs.masked_fill(~inside, -math.inf)
        # Cross-entropy with its own belief within the support has the same gradient.
        self.update(list(zip((text for text, _ in rows), kept.softmax(1).tolist(), strict=True)), weights)
        return float(np.average(-kept.logsumexp(1).numpy(), weights=weights))

    def reinforce_update(self, rows: Sequence[tuple[str, int, float]], entropy_coef: float = 0.0) -> float:
        """One step of policy gradient on (text, action, reward)."""
        each = np.eye(len(self.task.actions))
        rewards = np.array([reward * each[action] for _, action, reward in rows])
        return self._step([text for text, _, _ in rows], rewards, entropy_coef)

    def adapter(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.model.masters.items()}

    def state(self) -> dict[str, Tensor]:
        """The adapter and the optimiser."""
        moments = self._learner.optimizer.state()
        return self.adapter() | {label: tensor.to("cpu", copy=True) for label, tensor in moments.items()}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor], updates: int) -> None:
        """From `state` or `adapter`. With the second, the optimiser starts anew."""
        for name, weight in self.model.masters.items():
            weight.copy_(state[name])
        self._learner.optimizer.restore({k: v for k, v in state.items() if k not in self.model.masters})
        self._trained.version += 1
        self.updates = updates

    def layout(self) -> dict[str, Any]:
        """What is trained."""
        names = self.model.masters
        return {
            "modules": sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in names}),
            "layers": sorted(set(map(layer_of, names))),
            "tensors": len(names),
            "parameters": sum(weight.numel() for weight in names.values()),
        }

    def identity(self) -> dict[str, Any]:
        """What a state is tied to, by the key that sets it."""
        return {
            "model.name": fingerprint(self.model.lm.named_parameters()),
            "model.lora": self.layout() | {"alpha": self.model.adapter.active_peft_config.lora_alpha},
            "task.codes": list(self.task.action_codes),
        }

    def migrated(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A state's `identity` and `tensors` as they are written today.

        The first release loaded only the text half of some multimodal models, under shorter names.
        """
        lm, text = self.model.lm, text_modules(self.model.lm)
        half = [(name, weight) for name, weight in lm.named_parameters() if name.rpartition(".")[0] in text]
        if stored["identity"] is not None and stored["identity"].get("model.name") == fingerprint(half):
            stored["identity"]["model.name"] = fingerprint(lm.named_parameters())
        if (tensors := stored["tensors"]) is not None:
            top = f"{decoder_name(lm)}.layers."
            stored["tensors"] = {re.sub(r"^model\.layers\.", top, key): one for key, one in tensors.items()}
        return stored

    def _probs(self, prompt: Ids) -> Probs:
        probs = self._logprobs([prompt])[0].exp()
        if not probs.isfinite().all():
            raise NonFiniteError("The model's probabilities are not finite.")
        return tuple(probs.tolist())

    def _logprobs(self, prompts: Sequence[Ids]) -> Tensor:
        """[prompts, actions]"""
        siblings = self._siblings(prompts)
        found = logprobs_of(self._trained, siblings, Decoding(), self._learner.max_tokens)
        return torch.cat([found[one] for one in siblings]).view(len(prompts), -1).cpu()

    def _step(self, texts: Sequence[str], advantages: NDArray[np.float64], entropy: float = 0.0) -> float:
        """`advantages` are [texts, actions]."""
        siblings = self._siblings([self.prompts.student(text) for text in texts])
        count = len(self.task.actions)  # the learner takes a mean where the loss has a sum
        given = [Advantage(count * one, {"entropy": count * entropy}) for one in advantages.ravel().tolist()]
        self._learner.optimizer.drop_gradient()  # an update that failed may have left some
        loss = self._learner.step(dict(zip(siblings, given, strict=True)), self._rate)["loss"]
        self.updates += 1
        return loss

    def _siblings(self, prompts: Sequence[Ids]) -> list[Decision]:
        codes = self.prompts.code_ids
        return [
            Decision(id=str(code), context=context, tokens=(code,), allowed=(codes,))
            for context in map(Tokens, self.frozen.run(prompts) if self.frozen else prompts)
            for code in codes
        ]
