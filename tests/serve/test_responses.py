"""The Responses API, through the official client, which checks every body and event against its types."""

import asyncio
import json

import openai
import pytest

from espalier.base.keys import derive_seed
from espalier.chat import ToolCall, render_tool_call
from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings
from espalier.envs.harnessed import HarnessedSettings
from espalier.learn.scoring import logprobs_of
from espalier.rollout.agent import Agent
from espalier.rollout.proxy import recording_proxy
from espalier.rollout.session import RecordingSession, ServingSession
from espalier.rollout.settings import RolloutSettings
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.settings import SamplerSettings

from support.coding import Scripted, TokenByToken
from support.models import tiny_policy, trl_template

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
BASH = {"type": "function", "name": "bash", "description": "Run.", "parameters": SCHEMA, "strict": False}
TOOLS = [
    BASH,
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    },
    {"type": "namespace", "name": "far", "description": "Another machine.", "tools": [BASH]},
]
CALLS = [ToolCall("bash", {"command": "ls"}), ToolCall("patch", {"input": "+a"}), ToolCall("far.bash", {})]
SAID = "<think>\nMy plan\n</think>\n\nSí ☃.\n" + "\n".join(map(render_tool_call, CALLS))
GO = [{"role": "user", "content": [{"type": "input_text", "text": "Go"}]}]
CODEX = {
    "model": "m",
    "instructions": "Be brief.",
    "tools": TOOLS,
    "tool_choice": "auto",
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a",
    "text": {"verbosity": "low"},
}


def talk(agent, use, recorded=False):
    """Returns what `use` does, and the decisions if they are recorded."""

    async def run():
        session = (
            RecordingSession(agent, HarnessedSettings(), derive_seed, {})
            if recorded
            else ServingSession(agent, 4)
        )
        async with recording_proxy() as proxy:
            with proxy.serving(session) as path:
                url = f"http://127.0.0.1:{proxy.port}{path}/v1"
                async with openai.AsyncOpenAI(
                    base_url=url, api_key="x", max_retries=0, _strict_response_validation=True
                ) as client:
                    result = await use(client)
        return result, await session.close("0/0") if recorded else None

    return asyncio.run(run())


def test_a_stream_builds_the_items_of_the_whole_response():
    async def use(client):
        asked = CODEX | {"input": GO, "extra_body": {"seed": 1}}
        async with client.responses.stream(**asked) as stream:
            events = [event async for event in stream]
        return await client.responses.create(**asked), events

    (whole, events), _ = talk(TokenByToken(SAID, trl_template("qwen3")).agent(max_tokens=999), use)
    thought, message, own, custom, far = whole.output
    assert (thought.content[0].text, whole.output_text, whole.status) == ("My plan", "Sí ☃.", "completed")
    assert (own.name, own.namespace, json.loads(own.arguments)) == ("bash", None, {"command": "ls"})
    assert (custom.type, custom.input, far.namespace, far.name) == ("custom_tool_call", "+a", "far", "bash")
    assert len({item.id for item in whole.output}) == 5
    assert 7 < whole.usage.output_tokens_details.reasoning_tokens < 30 < whole.usage.output_tokens

    def deltas(kind):
        return [event.delta for event in events if event.type == f"response.{kind}.delta"]

    assert [event.item for event in events if event.type == "response.output_item.done"] == whole.output
    assert ("".join(deltas("reasoning_text")), "".join(deltas("output_text"))) == (
        "My plan",
        message.content[0].text,
    )
    assert len(deltas("output_text")) > 1
    assert deltas("function_call_arguments") == [own.arguments, far.arguments]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].response.id, events[-1].response.usage) == (whole.id, whole.usage)


@pytest.mark.parametrize("recorded", [False, True])
def test_items_that_are_sent_back_are_one_reply_and_its_results(recorded):
    policy = Scripted(lambda prompt: "Done" if "a.py" in prompt else SAID, trl_template("qwen3"))

    async def use(client):
        output = (await client.responses.create(**CODEX, input=GO)).output
        results = [{"type": f"{c.type}_output", "call_id": c.call_id, "output": "a.py"} for c in output[2:]]
        later = await client.responses.create(**CODEX, input=[*GO, *output, *results])
        assert later.output_text == "Done"
        return [call.call_id for call in output[2:]]

    ids, decisions = talk(policy.agent(max_tokens=999), use, recorded)
    first, second = (policy.renderer.decode(list(request.context)) for request in policy.requests)
    assert all(text in first for text in ("Be brief.", "start: X", '"far.bash"'))
    assert second.startswith(f"{first}{SAID}<|im_end|>")
    assert second.count("a.py") == 3
    if recorded:
        assert decisions[1].extends is decisions[0]
        assert talk(policy.agent(max_tokens=999), use, recorded)[0] == ids


def test_a_client_that_takes_one_call_gets_the_first_and_a_cut_off_call_is_not_shown():
    async def use(client):
        one = await client.responses.create(**CODEX, input="Go", parallel_tool_calls=False)
        assert [item.type for item in one.output] == ["reasoning", "message", "function_call"]
        *_, last = [
            e
            async for e in await client.responses.create(
                **CODEX, input="Go", max_output_tokens=130, stream=True
            )
        ]
        assert (last.type, last.response.incomplete_details.reason) == (
            "response.incomplete",
            "max_output_tokens",
        )
        assert (last.response.output_text, [item.name for item in last.response.output[2:]]) == (
            "Sí ☃.",
            ["bash"],
        )

    talk(TokenByToken(SAID, trl_template("qwen3")).agent(max_tokens=999), use)


def test_what_cannot_be_honoured_is_refused_by_name():
    unknown = {"type": "input_smell"}
    cases = [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
        ({"background": True}, "background: "),
        ({"truncation": "auto"}, "truncation: "),
        ({"tools": [{"type": "web_search"}]}, "tools.0: the type web_search is not supported"),
        (
            {"input": [{"role": "user", "content": [unknown]}]},
            "the type input_smell is not supported. Send text.",
        ),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0: the type item_reference"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input has no message"),
        (
            {"input": [{"type": "function_call", "call_id": "a", "name": "b", "arguments": "["}]},
            "not a JSON object",
        ),
        ({"tool_choice": {"type": "function", "name": "bash"}}, "not in tools"),
    ]

    async def use(client):
        for options, words in cases:
            with pytest.raises(openai.BadRequestError, match=words):
                await client.responses.create(**{"model": "m", "input": "Go"} | options)
        with pytest.raises(openai.APIError, match="Out of memory"):
            _ = [event async for event in await client.responses.create(model="m", input="Go", stream=True)]

    talk(TokenByToken("Well, FAULT").agent(), use)


def test_the_learner_has_the_log_probs_that_clients_are_told_of_replies_held_to_json():
    policy, settings = tiny_policy(), RolloutSettings(max_tokens=60, temperature=0.8)
    agent = Agent(
        settings, Renderer(policy.tokenizer, ChatSettings()), BuiltinSampler(policy, SamplerSettings())
    )
    schema = {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 2, "maxItems": 2}
    format = {"name": "pair", "schema": schema}

    async def use(client):
        chat = await client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "Go"}],
            n=3,
            logprobs=True,
            response_format={"type": "json_schema", "json_schema": format},
        )
        response = await client.responses.create(
            model="m",
            input="Again",
            text={"format": {"type": "json_schema", **format}},
            include=["message.output_text.logprobs"],
        )
        told = {choice.message.content: choice.logprobs.content for choice in chat.choices}
        return told | {response.output_text: response.output[0].content[0].logprobs}

    told, decisions = talk(agent, use, recorded=True)
    assert [len(json.loads(text)) for text in told] == [2] * len(decisions) == [2] * 4
    for decision, again in logprobs_of(policy, decisions, settings.decoding, 512).items():
        assert [token.logprob for token in told[decision.text]] == list(decision.logprobs[:-1])
        assert b"".join(bytes(token.bytes) for token in told[decision.text]).decode() == decision.text
        assert again.tolist() == pytest.approx([decision.logprobs[n] for n in decision.drawn], abs=1e-4)
