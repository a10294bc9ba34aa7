"""The bytes that a run holds on one device, part by part, under given choices."""

import math
from collections import Counter
from dataclasses import dataclass

from espalier.config.model import Config
from espalier.learn.scoring import chunk_logits
from espalier.workers.memory_plan.footprint import Count, Footprint
from espalier.workers.memory_plan.hardware import Hardware
from espalier.workers.memory_plan.models import Footprints

Parts = Counter[str]

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimiser"
ACTIVATIONS, PREFIX, LOGITS, GATHERED = "activations", "stored prefix", "logits", "gathered weights"
REFERENCE, TEACHER, CRITIC = "reference model", "teacher", "critic"
SAMPLER, CACHE, VLLM = "sampler's weights", "sampler's cache", "vLLM's own use"
PROCESS, GAPS = "processes", "allocator's gaps"
ORDER = (
    *(WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, PREFIX, LOGITS, GATHERED, REFERENCE, TEACHER, CRITIC),
    *(SAMPLER, CACHE, VLLM, PROCESS, GAPS),
)

_GAPS = {"cpu": 0.5, "cuda": 0.25}
"""As a share of the tensors that come and go within a pass. glibc's heap splinters more than CUDA's."""
_CPU_GAPS_WITH_ADAPTERS = 1.2
"""Each adapted layer frees three results between those that it keeps."""


@dataclass(frozen=True)
class Choices:
    tokens: int
    """In a pass of one learner."""
    checkpointing: bool
    offload: tuple[str, ...]


@dataclass(frozen=True)
class LearnerMemory:
    config: Config
    hardware: Hardware
    models: Footprints
    longest: int
    """The tokens in a history with its reply."""

    def held(self, choices: Choices) -> Parts:
        """Between updates."""
        config, models, learners = self.config, self.models, self.config.cluster.learners
        parts, bases = Parts({PROCESS: self.hardware.process}), set[str]()
        for name, model in models.trained:
            shares_base = model.has_adapter and learners == 1
            parts[WEIGHTS] += self._weights(model, with_frozen=not (shares_base and name in bases))
            bases.add(name)
            if config.teacher.is_self and config.teacher.update_rate < 1:
                parts[TEACHER] += self._weights(model, with_frozen=not shares_base)
        for name, model in models.frozen.items() if learners == 1 else ():
            parts[WEIGHTS] += 0 if config.model.lora and name in bases else self._frozen(model)
        if models.teacher:
            parts[TEACHER] += self._frozen(models.teacher)
        if critic := models.critic:  # it is never sharded
            parts[CRITIC] = self._whole(critic.weights, copies=True) + 8 * critic.weights.trained
        return parts + self.movable() - self.offloaded(choices)

    def movable(self) -> Parts:
        """A frozen role samples from the reference model, which then has to stay."""
        models, learners = self.models, self.config.cluster.learners
        references = [
            one for name, one in models.references.items() if learners > 1 or name not in models.frozen
        ]
        moments = sum(8 * model.weights.trained for _, model in models.trained) // learners
        return Parts({OPTIMIZER: moments, REFERENCE: sum(map(self._frozen, references))})

    def offloaded(self, choices: Choices) -> Parts:
        """In the host's memory, for each learner. On a CPU that frees nothing."""
        if self.hardware.device == "cpu":
            return Parts()
        movable = self.movable()
        inputs = max(self._layer_inputs(one, choices) for _, one in self.models.trained)
        sizes = {
            "optimizer": (OPTIMIZER, movable[OPTIMIZER]),
            "reference": (REFERENCE, movable[REFERENCE]),
            "activations": (ACTIVATIONS, inputs),
        }
        return +Parts(dict(sizes[name] for name in choices.offload))

    def peak(self, choices: Choices) -> Parts:
        """Models take turns, and each drops its gradient after its step, so the largest turn counts."""
        models, away = self.models, self.offloaded(choices)
        turns = [
            self._learning(model, choices) - Parts({ACTIVATIONS: away[ACTIVATIONS]})
            for _, model in models.trained
        ]
        for _, model in models.trained if away[OPTIMIZER] else ():
            step = Parts({GRADIENTS: 4 * model.weights.trained, OPTIMIZER: 8 * model.largest_trained})
            turns.append(Parts({name: size // self.config.cluster.learners for name, size in step.items()}))
        for model in models.references.values() if away[REFERENCE] else ():
            turns.append(self._reading(model, choices) + Parts({REFERENCE: self._frozen(model)}))
        if models.teacher:
            turns.append(self._reading(models.teacher, choices))
        if critic := models.critic:
            tokens = max(choices.tokens, self.config.critic.max_tokens * critic.is_flat)
            size = int(tokens * (critic.kept + critic.working))
            turns.append(Parts({CRITIC: self._gradients(critic), ACTIVATIONS: size}))
        return self.held(choices) + max(map(self.with_gaps, turns), key=Parts.total)

    def with_gaps(self, parts: Parts) -> Parts:
        passing = parts[ACTIVATIONS] + parts[PREFIX] + parts[LOGITS] + parts[GATHERED]
        device = self.hardware.device
        share = _CPU_GAPS_WITH_ADAPTERS if device == "cpu" and self.config.model.lora else _GAPS[device]
        return parts + Parts({GAPS: int(share * passing)})

    def logits(self, model: Footprint, rows: int, *, with_gradient: bool) -> int:
        """Three fp32 tables are alive at once, or six for an entropy's gradient or to sort whole rows."""
        sorts = self.config.rollout.top_p < 1 and self.config.rollout.top_k is None
        tables = 6 if sorts or (with_gradient and self.config.loss.entropy) else 3
        return int(4 * tables * rows * model.config.vocab_size)

    def _learning(self, model: Footprint, choices: Choices) -> Parts:
        cluster, tokens = self.config.cluster, self._tokens(model, choices)
        width, item = cluster.sequence_parallel, self.hardware.dtype.itemsize
        unsplit = 1 + model.kept_in_mixers * (width - 1)
        kept = tokens * unsplit * (model.kept_in_layer if choices.checkpointing else model.kept)
        # All of a pass's features, and their gradient in fp32 and as it is passed on.
        features = tokens * width * model.hidden * (2 + 4 / item)
        # Beside the stored values: their gradients in fp32, and the copy that attention keeps.
        copies = 1 + 4 / item + (not choices.checkpointing)
        states = 2 * model.state * (self.longest // (tokens * width))
        parts = self._reading(model, choices)
        working = tokens * unsplit * model.working
        parts[ACTIVATIONS] = int(kept + working + features) + self._layer_inputs(model, choices)
        parts[PREFIX] = int(copies * parts[PREFIX] + states)
        parts[LOGITS] = self.logits(model, self._chunk(model, tokens), with_gradient=True)
        if cluster.learners == 1:
            return parts + Parts({GRADIENTS: self._gradients(model)})
        # A gradient is whole until it is scattered, in fp32.
        parts[GATHERED] += (item + 4) * (model.outer.trained + model.layer.trained)
        return parts + Parts({GRADIENTS: 4 * model.weights.trained // cluster.learners})

    def _reading(self, model: Footprint, choices: Choices) -> Parts:
        """A pass without gradient."""
        cluster, tokens = self.config.cluster, self._tokens(model, choices)
        heads = getattr(model.config, "num_key_value_heads", None) or 1
        stored = model.keys_and_values / math.gcd(heads, cluster.sequence_parallel) + model.hidden
        gathered = self.hardware.dtype.itemsize * (model.outer.all + 2 * model.layer.all)
        return Parts(
            {
                ACTIVATIONS: int(tokens * model.working),
                PREFIX: 0 if model.is_flat else int(self.longest * stored),
                LOGITS: self.logits(model, self._chunk(model, tokens), with_gradient=False),
                GATHERED: gathered * (cluster.learners > 1),
            }
        )

    def _tokens(self, model: Footprint, choices: Choices) -> int:
        """A flat row is never cut."""
        return max(choices.tokens, self.longest) if model.is_flat else choices.tokens

    def _chunk(self, model: Footprint, tokens: int) -> int:
        """A reply is scored whole, in the pass that holds its end."""
        most = max(1, chunk_logits(self.hardware.device) // int(model.config.vocab_size))
        return min(most, tokens * self.config.cluster.sequence_parallel + self.config.rollout.max_tokens)

    def _layer_inputs(self, model: Footprint, choices: Choices) -> int:
        layers = getattr(model.config, "num_hidden_layers", 1) * choices.checkpointing
        return int(self._tokens(model, choices) * layers * model.hidden)

    def _gradients(self, model: Footprint) -> int:
        """Each tensor's arrives whole before it is added to the sum."""
        return 4 * model.weights.trained + self.hardware.dtype.itemsize * model.largest_trained

    def _weights(self, model: Footprint, *, with_frozen: bool) -> int:
        """Sharded weights and adapters have no working copy beside their fp32 one."""
        learners = self.config.cluster.learners
        count = Count(model.weights.trained, model.weights.frozen * with_frozen)
        return self._whole(count, copies=learners == 1 and not model.has_adapter) // learners

    def _whole(self, count: Count, *, copies: bool) -> int:
        item = self.hardware.dtype.itemsize
        return count.trained * (4 + item * (copies and item < 4)) + count.frozen * item

    def _frozen(self, model: Footprint) -> int:
        return self.hardware.dtype.itemsize * model.weights.all // self.config.cluster.learners
