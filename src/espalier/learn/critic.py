"""The central critic: it reads all that was said before a message, and predicts the return."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from espalier.base.errors import NonFiniteError
from espalier.credit.rules import Estimate, spread
from espalier.credit.shares import moments
from espalier.learn.optimizer import Optimizer
from espalier.learn.settings import CriticSettings, OptimSettings
from espalier.model.load import load_value_model
from espalier.model.settings import ModelSettings
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens

States = Mapping[Decision, str]


def describe_states(tree: Tree) -> dict[Decision, str]:
    """What was known before each message. A teammate's prompt only repeats it, and is left out."""
    after: dict[str | None, tuple[str, str | None]] = {None: ("", None)}
    states = {}
    for decision in tree.decisions:
        history, speaker = after[decision.parent]
        if speaker in (None, decision.role):
            shown = [m for m in decision.messages if m["role"] != "system"]
            history += "".join(f"{message.get('content', '')}\n" for message in shown)
        states[decision] = f"{history}{decision.turn}. {decision.role}"
        after[decision.id] = f"{states[decision]}: {decision.text}\n", decision.role
    return states


def critic_model(settings: CriticSettings, policy: ModelSettings) -> ModelSettings:
    """It runs on the device and in the precision of the policy."""
    own = {"name": settings.name, "revision": settings.revision} if settings.name else {}
    return policy.model_copy(update=own | {"freeze": settings.freeze, "lora": None})


class Critic:
    def __init__(
        self, settings: CriticSettings, policy: ModelSettings, checkpoint: Path | None = None
    ) -> None:
        self.model = load_value_model(critic_model(settings, policy), checkpoint)
        self.optimizer = Optimizer(self.model, OptimSettings())
        self._settings = settings
        limits = settings.max_tokens, self.model.context_limit, self.model.tokenizer.model_max_length
        self._limit = min(limit for limit in limits if limit)

    @torch.no_grad()
    def values(self, states: States, max_tokens: int) -> dict[Decision, float]:
        found: dict[Decision, float] = {}
        for decisions, values in self._passes(states, max_tokens):
            if not values.isfinite().all():
                raise NonFiniteError("The critic's values are not finite. Lower critic.lr.")
            found.update(zip(decisions, values.tolist(), strict=True))
        return found

    def step(
        self, states: States, estimates: Mapping[Decision, Estimate], max_tokens: int, rate_scale: float = 1.0
    ) -> dict[str, float]:
        """Moves the values towards their targets, by PPO's clipped loss."""
        if not estimates:
            return {}
        clip, losses, shares = self._settings.clip, [], [e.share for e in estimates.values()]
        total = sum(shares)
        for _ in range(self._settings.updates):
            for decisions, values in self._passes({d: states[d] for d in estimates}, max_tokens):
                old = values.new_tensor([estimates[d].value for d in decisions])
                targets = values.new_tensor([estimates[d].target for d in decisions])
                clipped = values.clamp(old - clip, old + clip)
                errors = torch.maximum((values - targets) ** 2, (clipped - targets) ** 2)
                weights = values.new_tensor([estimates[d].share for d in decisions])
                loss = (errors * weights).sum() / 2 / total
                loss.backward()
                losses.append(loss.item())
            self.optimizer.step(self._settings.lr * rate_scale)
        metrics = {
            "critic/loss": sum(losses) / self._settings.updates,
            "critic/value": moments([e.value for e in estimates.values()], shares)[0],
        }
        if spread(targets_seen := [e.target for e in estimates.values()]):
            _, missed = moments([e.advantage for e in estimates.values()], shares)
            metrics["critic/explained"] = 1 - (missed / moments(targets_seen, shares)[1]) ** 2
        return metrics

    def _passes(self, states: States, max_tokens: int) -> Iterator[tuple[Sequence[Decision], Tensor]]:
        """Equal states are computed once, and a causal model also shares their prefixes."""
        by_text = defaultdict(list)
        for decision, text in states.items():
            by_text[text].append(decision)
        queries = {Decision(id="", context=self._encode(t), tokens=[0]): ds for t, ds in by_text.items()}
        for batch, features in self.model.passes(list(queries), max_tokens) if queries else ():
            pairs = zip(batch.decisions, batch.readouts, strict=True)
            read = [(decision, nodes[0]) for query, nodes in pairs for decision in queries[query]]
            lines = features[np.array([node for _, node in read], dtype=np.int64)]
            yield [decision for decision, _ in read], self.model.logits(lines)[:, 0]

    def _encode(self, text: str) -> Tokens:
        ids, half = self.model.tokenizer.encode(text, verbose=False), self._limit // 2
        return Tokens(ids if len(ids) <= self._limit else ids[:half] + ids[-half:])
