"""The official clients against the recording proxy."""

import asyncio
import json
from contextlib import asynccontextmanager

import anthropic
import httpx
import openai
import pytest
import torch

from espalier import Tree, read_trees
from espalier.chat import ToolCall, render_tool_call
from espalier.chat.renderer import Renderer
from espalier.chat.server import MAX_REQUEST_BYTES
from espalier.chat.settings import ChatSettings
from espalier.envs.harnessed import HarnessedSettings
from espalier.learn.scoring import logprobs_of
from espalier.rollout.agent import Agent
from espalier.rollout.proxy import recording_proxy
from espalier.rollout.session import RecordingSession
from espalier.rollout.settings import RolloutSettings
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.settings import SamplerSettings
from espalier.trace.store import write_trees

from support.coding import Scripted
from support.models import tiny_policy, trl_template

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
CALL = ToolCall("bash", {"command": "ls", "n": 2})
GO = [{"role": "user", "content": "Go"}]


def record(agent, client, **settings):
    """Runs `client(address)` as one attempt, and returns its decisions."""

    async def attempt():
        session = RecordingSession(agent, HarnessedSettings(**settings), lambda number: number, {})
        async with recording_proxy() as proxy:
            with proxy.serving(session) as path:
                await client(f"http://127.0.0.1:{proxy.port}{path}")
        return await session.close("0/0")

    return asyncio.run(attempt())


def real_agent(**rollout):
    policy = tiny_policy("llama")
    settings = RolloutSettings(**{"max_tokens": 12, "temperature": 0.8, **rollout})
    return Agent(
        settings, Renderer(policy.tokenizer, ChatSettings()), BuiltinSampler(policy, SamplerSettings())
    )


@asynccontextmanager
async def chat(address):
    async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="x", max_retries=0) as client:

        async def ask(messages, **options):
            reply = await client.chat.completions.create(model="m", messages=messages, **options)
            return reply.choices[0].message.model_dump(exclude_none=True)

        yield ask


def extends(later, earlier):
    ids = [*earlier.context, *earlier.tokens]
    return list(later.context)[: len(ids)] == ids


def calling(template, format):
    said = f"<think>\nwall\n</think>\n\nLooking.\n{render_tool_call(CALL, format)}"
    said = said.removeprefix("<think>\n") if template == "qwen3_5_think" else said
    return Scripted(
        lambda prompt: "</think>"[: 8 * (format != "hermes")] + "Done" if "a.py" in prompt else said,
        trl_template(template),
    )


TEMPLATES = pytest.mark.parametrize(
    ("template", "format"), [("qwen3", "hermes"), ("qwen3_5_think", "qwen3_coder")]
)


@TEMPLATES
@pytest.mark.parametrize("streams", [False, True])
def test_openais_client(template, format, streams):
    async def client(address):
        async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="x") as api:

            async def ask(messages):
                options = {"model": "m", "messages": messages, "tools": TOOLS}
                if not streams:
                    return await api.chat.completions.create(**options)
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                usage = {"include_usage": True}
                async for chunk in await api.chat.completions.create(
                    **options, stream=True, stream_options=usage
                ):
                    state.handle_chunk(chunk)
                return state.get_final_completion()

            assert [model.id async for model in api.models.list()] == ["policy"]
            first = await ask(GO)
            message, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
            assert (message.content, first.choices[0].finish_reason) == ("Looking.", "tool_calls")
            assert json.loads(call.function.arguments) == CALL.arguments
            assert first.usage.total_tokens > first.usage.completion_tokens > 0
            renamed = {"id": call.id, "type": "function", "function": {"name": "Shell", "arguments": "{}"}}
            result = {"role": "tool", "tool_call_id": call.id, "content": "a.py"}
            second = await ask([*GO, {"role": "assistant", "tool_calls": [renamed]}, result])
            assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Done", "stop")

    policy = calling(template, format)
    first, second = record(policy.agent(), client)
    assert extends(second, first)
    assert "<|im_end|>\n<|im_start|>user\n<tool_response>\na.py" in policy.renderer.decode(
        list(second.context)
    )


@TEMPLATES
@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_client(template, format, streams):
    async def client(address):
        async with anthropic.AsyncAnthropic(base_url=address, api_key="x") as api:
            shared = {"model": "m", "system": [{"type": "text", "text": "Be brief."}]}
            shared["tools"] = [{"name": "bash", "input_schema": SCHEMA}]

            async def ask(messages, max_tokens=500):
                if not streams:
                    return await api.messages.create(messages=messages, max_tokens=max_tokens, **shared)
                async with api.messages.stream(messages=messages, max_tokens=max_tokens, **shared) as stream:
                    return await stream.get_final_message()

            first = await ask(GO)
            text, use = first.content
            assert (text.text, use.name, use.input, first.stop_reason) == (
                "Looking.",
                "bash",
                CALL.arguments,
                "tool_use",
            )
            assert (
                first.usage.input_tokens
                == (await api.messages.count_tokens(messages=GO, **shared)).input_tokens
            )
            blocks = [
                {"type": "text", "text": "Now?"},
                {"type": "tool_result", "tool_use_id": use.id, "content": "a.py"},
            ]
            second = await ask(
                [*GO, {"role": "assistant", "content": first.content}, {"role": "user", "content": blocks}]
            )
            assert (second.content[0].text, second.stop_reason) == ("Done", "end_turn")
            assert (await ask(GO, max_tokens=3)).stop_reason == "max_tokens"

    policy = calling(template, format)
    first, second, _ = record(policy.agent(), client)
    prompt = policy.renderer.decode(list(second.context))
    assert extends(second, first)
    assert prompt.index("Be brief.") < prompt.index("a.py") < prompt.index("Now?")


@pytest.mark.parametrize("trains_side_calls", [False, True])
def test_rewrites_train_each_token_once_in_its_true_context(tmp_path, trains_side_calls):
    def user(text):
        return {"role": "user", "content": text}

    async def client(address):
        async with chat(address) as ask:
            await ask([{"role": "system", "content": "Write a title."}, *GO])
            history = [{"role": "system", "content": "You are the agent."}, *GO]
            history += [await ask(history), user("More")]
            await ask(history)  # thrown away, and asked again
            history += [await ask(history), user("Again")]
            helper = [{"role": "system", "content": "Search for the agent."}, *GO]
            await ask([*helper, await ask(helper), user("Found?")])
            compacted = [*history[:3], user("In short"), *history[4:]]
            await ask([*compacted, await ask(compacted, temperature=0, seed=1), user("End")])

    agent = real_agent()
    decisions = record(agent, client, train_side_calls=trains_side_calls)
    title, first, dropped, retried, helper, found, compacted, last = decisions
    assert [d for d in decisions if d.role == "side"] == [title, helper, found]
    assert [d for d in decisions if d.untrained] == [title, helper, found] * (not trains_side_calls)
    assert list(dropped.context) == list(retried.context)
    assert dropped.tokens != retried.tokens
    assert all(
        extends(*pair) for pair in [(retried, first), (found, helper), (compacted, first), (last, compacted)]
    )
    assert not extends(compacted, retried)
    assert any(
        agent.renderer.encode(d.text) != tuple(d.tokens) for d in (first, compacted)
    )  # or the test is idle

    write_trees(tmp_path / "trace.parquet", [Tree(decisions)])
    (tree,) = read_trees(tmp_path / "trace.parquet")
    assert (len(tree.episodes), [d.untrained for d in tree.decisions]) == (
        1,
        [d.untrained for d in decisions],
    )
    for decision, found in logprobs_of(
        tiny_policy("llama"), tree.decisions, agent.settings.decoding, 64
    ).items():
        torch.testing.assert_close(found, torch.tensor(decision.logprobs), atol=1e-4, rtol=0)


def test_changed_tools_start_a_branch_and_a_reply_nobody_waits_for_is_untrained():
    async def client(address):
        async with chat(address) as ask:
            history = [*GO, await ask(GO, max_tokens=4), *GO]
            await ask(history, tools=TOOLS, max_tokens=4)
            with pytest.raises(openai.APITimeoutError):
                await ask(history, timeout=0.2)

    first, second, abandoned = record(real_agent(max_tokens=10**5, ignore_eos=True), client)
    assert (len(first.tokens), second.notes["follows"], abandoned.notes["follows"]) == (4, None, first.id)
    assert abandoned.untrained == "undelivered"


def test_stops_prefills_and_required_tools():
    async def client(address):
        async with chat(address) as ask, anthropic.AsyncAnthropic(base_url=address, api_key="x") as api:
            whole = (await ask(GO))["content"]
            assert (await ask(GO, stop=whole[-1]))["content"] == whole.partition(whole[-1])[0]
            await api.messages.create(
                model="m", max_tokens=9, messages=[*GO, {"role": "assistant", "content": "So"}]
            )

    assert record(Scripted("One. Two").agent(), client)[-1].text == "SoOne. Two"

    async def demanding(address):
        async with chat(address) as ask:
            tools = [{"type": "function", "function": {"name": "wait", "parameters": {}}}]
            assert (await ask(GO, tools=tools, tool_choice="required"))["tool_calls"][0]["function"][
                "name"
            ] == "wait"

    assert record(real_agent(max_tokens=200), demanding)[0].allowed


@pytest.mark.parametrize("schema", [{"properties": []}, {"properties": {"command": {"type": 5}}}])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_broken_tool_schema_is_the_harnesss_fault_and_not_the_samplers(schema, choice):
    async def client(address):
        tools = [{"type": "function", "function": {"name": "bash", "parameters": schema}}]
        async with chat(address) as ask:
            with pytest.raises(openai.BadRequestError, match="bash"):
                await ask(GO, tools=tools, tool_choice=choice)

    assert record(calling("qwen3_5_think", "qwen3_coder").agent(), client) == []


def test_an_image_is_left_out_and_the_conversation_goes_on():
    look, policy = {"type": "text", "text": "Look."}, Scripted()
    theirs = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    use = {"type": "tool_use", "id": "1", "name": "bash", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [look, theirs]}
    call = {"type": "function_call", "call_id": "1", "name": "bash", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]}

    async def client(address):
        async with chat(address) as ask:
            history = [{"role": "user", "content": [look, {"type": "image_url", "image_url": {"url": "a"}}]}]
            await ask([*history, await ask(history), *GO])
        async with anthropic.AsyncAnthropic(base_url=address, api_key="x") as other:
            turns = zip(("user", "assistant", "user"), ([theirs], [use], [result]), strict=True)
            messages = [{"role": role, "content": content} for role, content in turns]
            await other.messages.create(model="m", max_tokens=9, messages=messages)
        async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="x") as third:
            await third.responses.create(model="m", input=[*GO, call, output])

    first, second, *_ = decisions = record(policy.agent(), client)
    prompts = [policy.renderer.decode(list(one.context)) for one in decisions]
    assert [prompt.count("[An image was left out") for prompt in prompts] == [1, 1, 2, 1]
    assert ("Look." in prompts[2], "AAAA" in prompts[2], second.notes["follows"]) == (True, False, first.id)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_huge_prompt_is_refused_without_being_tokenised_whole(is_first, monkeypatch):
    policy, sizes = Scripted(), []
    encode = policy.renderer._tokenizer.encode
    monkeypatch.setattr(
        policy.renderer._tokenizer,
        "encode",
        lambda text, **how: sizes.append(len(text)) or encode(text, **how),
    )

    async def client(address):
        async with chat(address) as ask:
            history = [] if is_first else [*GO, await ask(GO)]
            with pytest.raises(openai.BadRequestError, match="maximum context length"):
                await ask([*history, {"role": "user", "content": "word " * 380_000}])

    record(policy.agent(context=1000), client)
    assert 1000 < sum(sizes) < 10_000


UNKNOWN = [{"role": "user", "content": [{"type": "smell"}]}]
DEMAND = {"chat/completions": "required", "messages": {"type": "any"}}
LONG = [{"role": "user", "content": "word " * 50}]


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
def test_a_malformed_request_gets_its_apis_own_error(route):
    bodies = [
        (b"{", 400, "not JSON"),
        (b"[" * 10**5, 400, "not JSON"),
        ([], 400, "body"),
        ({"max_tokens": 1}, 400, "messages"),
        ({"max_tokens": 0, "messages": GO}, 400, "max_tokens"),
        ({"max_tokens": 1, "messages": UNKNOWN}, 400, "messages.0.content"),
        ({"max_tokens": 1, "messages": [{"role": "user", "content": "\ud800"}]}, 400, ""),
        ({"max_tokens": 1, "messages": LONG}, 400, "maximum context length"),
        ({"max_tokens": 1, "messages": GO, "tool_choice": DEMAND[route]}, 400, "not in tools"),
        (b" " * (MAX_REQUEST_BYTES + 1), 413, "Send less"),
        *[({"messages": GO, "n": 0}, 400, "n:")] * (route != "messages"),
    ]

    async def client(address):
        async with httpx.AsyncClient(timeout=60) as http:
            for body, status, said in bodies:
                content = body if isinstance(body, bytes) else json.dumps(body)
                response = await http.post(f"{address}/v1/{route}", content=content)
                assert (response.status_code, said in response.json()["error"]["message"]) == (
                    status,
                    True,
                ), said
                assert response.json().keys() == ({"type", "error"} if route == "messages" else {"error"})
            assert (await http.post(f"{address}0/v1/{route}", json={})).status_code == 404

    assert record(Scripted().agent(context=100), client) == []
