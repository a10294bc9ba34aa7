"""The tensors that two updates really hold, beside those that the plan counts."""

from itertools import accumulate
from random import Random

import torch

from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens
from espalier.workers.learners import Learners
from espalier.workers.memory_plan import plan_memory
from espalier.workers.memory_plan.counting import GAPS, PROCESS
from espalier.workers.policies import Policies


def planned_and_measured(config):
    """Bytes of tensors at the peak. The replies follow one history that fills `rollout.context`."""
    plan, rng, length = plan_memory(config), Random(0), config.rollout.max_tokens
    context = Tokens(rng.choices(range(256), k=config.rollout.context - length))
    replies = [
        Decision(id=str(number), context=context, tokens=rng.choices(range(256), k=length))
        for number in range(2 * plan.micro_batch_tokens // length)
    ]

    def learn():
        planned = plan.applied_to(config)
        learners = Learners(planned, Policies(planned, trainable=True), plan.micro_batch_tokens, None)
        (learner,) = learners.by_name.values()
        for _ in range(2):  # Adam's moments exist from the second on
            assert learner.step(dict.fromkeys(replies, 1.0), 1e-6)["grad_norm"] > 0

    peak = _peak_on_gpu if config.model.device == "cuda" else _peak_on_cpu
    return plan.learning.total() - plan.learning[PROCESS] - plan.learning[GAPS], peak(learn)


def _peak_on_gpu(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def _peak_on_cpu(work):
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
