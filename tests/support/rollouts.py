"""One group of an environment, played by a tiny model."""

import asyncio
from contextlib import closing

from espalier import Problem
from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings
from espalier.envs.protocol import Progress
from espalier.rollout.agent import Agent
from espalier.rollout.batch import play_group
from espalier.rollout.context import RolloutContext
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.hosting.env_host import EnvHost
from espalier.rollout.settings import RolloutSettings
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.settings import SamplerSettings

from support.models import tiny_policy

POLICY = tiny_policy()
RENDERER = Renderer(POLICY.tokenizer, ChatSettings())


def play(kind, env=None, content=None, sampler=None, renderer=RENDERER, key=(0,), **rollout):
    settings = RolloutSettings(**{"group_size": 4, "max_tokens": 5, **rollout})
    agent = Agent(settings, renderer, sampler or BuiltinSampler(POLICY, SamplerSettings()))
    concurrency = asyncio.Semaphore(settings.concurrency)
    shared = RolloutContext(
        lambda: kind(kind.Settings(**env or {})), EnvHost(settings.timeout), concurrency, key, Progress()
    )
    with closing(EventLoop()) as events, closing(shared.env_host):
        return events.run(play_group(shared, agent, Problem(content or {"name": 1}, "id"), 0))


def outline(tree):
    return [(d.id, d.parent, d.text, d.rewards, list(d.context)) for d in tree.decisions]
