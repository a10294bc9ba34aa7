"""Who plays in the benchmark: a script, an endpoint or a model."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from espalier.base.calls import Failure
from espalier.base.errors import EspalierError, InputError
from espalier.base.settings import parse_settings
from espalier.chat.endpoint import Endpoint, EndpointSettings
from espalier.chat.messages import Message
from espalier.chat.template import Tools
from espalier.chat.tool_calls import function_of
from espalier.commands.cricket.simulating import cricket_settings
from espalier.envs.cricket.captains import CAPTAINS, find_captain
from espalier.envs.cricket.settings import CricketSettings
from espalier.envs.protocol import Observation, Reply
from espalier.rollout.agent import Agent, Memory, as_reply
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.settings import NO_FORKS, RolloutSettings
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

_FOR_A_BARE_MODEL = {"env.name": "cricket", "rollout": {"history": "state", "constrain_tools": "required"}}
_HUGGING_FACE = (".huggingface.co", ".endpoints.huggingface.cloud")
_ONE_WHOLE_MATCH = RolloutSettings(group_size=1, max_turns=2**31).model_dump(
    include={"group_size", "max_turns", "player", "playout", *NO_FORKS}
)


def choose_captain(
    captain: str, arguments: list[str], events: EventLoop, stack: ExitStack
) -> tuple[str, CricketSettings, Agent]:
    """Its name, the settings that it plays under, and what replies for it."""
    rollout = RolloutSettings(**_ONE_WHOLE_MATCH)
    if captain == "endpoint":
        endpoint = Endpoint(_endpoint_settings())
        return endpoint.settings.model, cricket_settings(arguments), _EndpointAgent(rollout, endpoint)
    if captain in CAPTAINS or not ("/" in captain or Path(captain).is_dir()):
        find_captain(captain)
        return captain, cricket_settings(arguments), Agent(rollout.model_copy(update={"player": captain}))
    from espalier.base.allocator import keeping_memory
    from espalier.rundir.directory import RunDirectory
    from espalier.rundir.sources import choose_model, open_source
    from espalier.workers.build import open_rollouts
    from espalier.workers.rollout_worker import RolloutPlan

    source = captain if RunDirectory(captain).exists else {"model.name": captain, **_FOR_A_BARE_MODEL}
    run, config = open_source(source, arguments)
    if not isinstance(config.env, CricketSettings) or config.team.roles:
        raise InputError(f"{captain} is not a run of one cricket captain. Name one, or a model's folder.")
    stack.enter_context(keeping_memory())
    players = open_rollouts(config, events, choose_model(run, config)[1], alone=False)
    temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
    rollout = config.rollout.model_copy(update={**_ONE_WHOLE_MATCH, "temperature": temperature})
    agent = players.worker.player(RolloutPlan(rollout))
    assert isinstance(agent, Agent)
    return Path(captain).name, config.env, agent


class _EndpointAgent(Agent):
    """It is sent the system message, the present state and the legal tools, for one match at a time."""

    def __init__(self, settings: RolloutSettings, endpoint: Endpoint) -> None:
        super().__init__(settings)
        self._endpoint = endpoint
        self._system: Sequence[Message] = ()

    def prompt(self, memory: Memory, observation: Observation) -> tuple[Tokens, Memory]:
        memory = memory if memory.last else Memory(None, observation.chat[:-1], observation.tools)
        self._system = memory.system
        return Tokens(), memory

    async def reply(
        self,
        decision: Decision,
        observation: Observation,
        seed: int,
        tools: Tools = None,
        scripted: str | None = None,
    ) -> Reply:
        legal = [tool for tool in tools or () if function_of(tool)["name"] in (observation.legal_tools or ())]
        options = {"tools": legal, "tool_choice": "required"} if legal else {}
        text, choices = observation.chat[-1]["content"], observation.choices
        text += f"\nAnswer with one of: {', '.join(choices)}." if choices else ""
        messages = [*self._system, {"role": "user", "content": text}]
        try:
            decision.text = (await self._endpoint.complete(messages, seed=seed % 2**31, **options)).text
        except EspalierError as error:
            raise Failure("error", str(error), unscored=True) from None
        return as_reply(decision, observation, None)


def _endpoint_settings() -> EndpointSettings:
    if missing := [name for name in ("API_BASE_URL", "MODEL_NAME") if not os.environ.get(name)]:
        raise InputError(f"The captain `endpoint` needs the variable {missing[0]}. Set it.")
    values = {
        "url": os.environ["API_BASE_URL"],
        "model": os.environ["MODEL_NAME"],
        "key_variable": key_variable_for(os.environ["API_BASE_URL"]),
    }
    return parse_settings(EndpointSettings, values, "endpoint")


def key_variable_for(url: str) -> str | None:
    """HF_TOKEN is often set for other reasons, so it goes to Hugging Face's own servers alone."""
    with suppress(ValueError):
        address = urlsplit(url)
        is_theirs = address.scheme == "https" and f".{address.hostname}".endswith(_HUGGING_FACE)
        if is_theirs and variable_if_set("HF_TOKEN"):
            return "HF_TOKEN"
    return variable_if_set("API_KEY")


def variable_if_set(variable: str) -> str | None:
    return variable if os.environ.get(variable) else None
