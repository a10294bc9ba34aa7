import json
import re
from http.client import HTTPConnection
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoModelForCausalLM

from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings

from support.models import tiny_model, tiny_policy
from support.servers import serving

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CLOSED = {"additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "clock")
]


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}


@pytest.fixture(scope="module")
def url():
    settings = ["rollout.constrain_tools=required", "rollout.max_tokens=200", "--max-requests", 2]
    settings += ["model.precision=fp32"]
    with serving("serve", tiny_model(context=16_000), *settings, ESPALIER_TOKEN="s3cret") as (url, _):
        yield url


@pytest.fixture
def ask(url):
    with openai.OpenAI(base_url=url, api_key="s3cret", max_retries=0) as client:
        (model,) = client.models.list().data
        yield lambda **options: client.chat.completions.create(
            **{"model": model.id, "messages": HELLO, "seed": 1} | options
        )


def test_a_stream_adds_up_to_the_whole_reply(ask):
    whole = ask(max_tokens=30)
    *chunks, last = ask(max_completion_tokens=30, stream=True, stream_options={"include_usage": True})
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert (len(chunks) > 5, chunks[-1].choices[0].finish_reason, last.usage) == (True, "length", whole.usage)
    assert whole.usage.completion_tokens == 30


def test_the_sampling_options_act(ask):
    def text(**options):
        return ask(max_tokens=30, **options).choices[0].message.content

    assert text() == text() != text(seed=2)
    assert text(temperature=0) == text(temperature=0, seed=2) == text(top_p=0)
    stop = re.findall("[!-~]", text())[1]
    assert text(stop=stop) == text().partition(stop)[0]
    assert "".join(c.choices[0].delta.content or "" for c in ask(stop=[stop], stream=True)) == text(stop=stop)


def test_several_replies_with_their_log_probs_whole_and_streamed(ask):
    whole, state = ask(max_tokens=12, n=2, logprobs=True), ChatCompletionStreamState()
    for chunk in ask(max_tokens=12, n=2, logprobs=True, stream=True):
        state.handle_chunk(chunk)
    first, second = texts = [choice.message.content for choice in whole.choices]
    assert first == ask(max_tokens=12).choices[0].message.content != second
    assert [choice.message.content for choice in state.current_completion_snapshot.choices] == texts
    assert (whole.usage.completion_tokens, whole.id) == (24, state.current_completion_snapshot.id)
    policy, model = tiny_policy(), AutoModelForCausalLM.from_pretrained(tiny_model(context=16_000))
    prompt = (renderer := Renderer(policy.tokenizer, ChatSettings())).opening(HELLO)
    ids = {renderer.grammars.bytes_of(id): id for id in range(len(policy.tokenizer))}
    for choice, streamed in zip(whole.choices, state.current_completion_snapshot.choices, strict=True):
        drawn = [ids[bytes(one.bytes)] for one in choice.logprobs.content]
        assert policy.tokenizer.decode(drawn) == choice.message.content
        logits = model(torch.tensor([[*prompt, *drawn]])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(12), drawn].tolist()
        for found in (choice, streamed):
            assert [one.logprob for one in found.logprobs.content] == pytest.approx(expected, abs=1e-4)


def test_each_api_holds_a_reply_to_a_schema(ask, url):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]
        is_wet: bool

    with openai.OpenAI(base_url=url, api_key="s3cret") as client:
        chat = client.chat.completions.parse(model="m", messages=HELLO, response_format=Place)
        response = client.responses.parse(model="m", input="Hello", text_format=Place)
    with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="s3cret") as client:
        format = {"format": {"type": "json_schema", "schema": Place.model_json_schema() | CLOSED}}
        message = client.messages.create(model="m", messages=HELLO, max_tokens=99, output_config=format)
    found = (
        chat.choices[0].message.parsed,
        response.output_parsed,
        Place.model_validate_json(message.content[0].text),
    )
    assert [type(one) for one in found] == [Place] * 3
    assert ask(response_format={"type": "json_object"}, max_tokens=5).choices[0].message.content[0] == "{"


def test_anthropics_client_sends_the_token_and_gets_the_same_reply(ask, url):
    whole = ask(max_tokens=30, temperature=0)
    with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="s3cret") as client:
        asked = {"model": "any", "messages": HELLO}
        assert client.messages.count_tokens(**asked).input_tokens == whole.usage.prompt_tokens
        reply = client.messages.create(**asked, max_tokens=30, extra_body={"top_k": 1})
    assert reply.content[0].text == whole.choices[0].message.content


def test_tool_calls_whole_and_streamed_and_sent_back(ask):
    (choice,) = ask(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}}).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "clock")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    deltas = [chunk.choices[0].delta for chunk in ask(tools=TOOLS, tool_choice="required", stream=True)]
    assert ("".join(d.content or "" for d in deltas), sum(len(d.tool_calls or ()) for d in deltas)) == ("", 1)
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
    assert (
        ask(messages=history, max_tokens=1).usage.prompt_tokens
        > 100
        > ask(tools=TOOLS, tool_choice="none", max_tokens=1).usage.prompt_tokens
    )


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"messages": []}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": "x" * 1_900_000}]},
            400,
            "maximum context length is 16000",
        ),
        ({"tools": [{"function": {"name": "a", "parameters": {"properties": []}}}]}, 400, "malformed schema"),
        ({"messages": [{"role": "user", "content": "x" * 3_000_000}]}, 413, "Send less"),
        ({"n": 0}, 400, "n: "),
        ({"logprobs": True, "top_logprobs": 2}, 400, "top_logprobs: only the drawn token's"),
        ({"logprobs": True, "temperature": 0}, 400, "At temperature 0"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, 400, "has no schema"),
        ({"response_format": held_to({"type": "array", "uniqueItems": True})}, 400, "cannot be enforced"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "Send the token"),
    ],
)
def test_a_bad_request_is_refused_and_the_server_stays_up(ask, options, status, words):
    with pytest.raises(openai.APIStatusError) as caught:
        ask(**options)
    assert (caught.value.status_code, words in caught.value.body["message"]) == (status, True)
    assert caught.value.code == ("context_length_exceeded" if "context" in words else None)
    assert ask(max_tokens=1).usage.completion_tokens == 1


def test_requests_past_the_limit_wait_their_turn(ask, url):
    with ask(temperature=0, max_tokens=9000, stream=True), ask(temperature=0, max_tokens=9000, stream=True):
        with pytest.raises(openai.RateLimitError):
            ask()
        assert httpx.get(url.replace("/v1", "/health"), timeout=60).status_code == 200
    with openai.OpenAI(
        base_url=url, api_key="s3cret", max_retries=4
    ) as patient:  # dropped streams free their slots
        assert patient.chat.completions.create(model="", messages=HELLO, max_tokens=1).choices


def test_clients_that_leave_free_their_seats_and_a_stop_prints_no_traceback():
    settings, said = ["rollout.max_tokens=15000", "rollout.temperature=0", "--max-requests", 4], []
    with serving("serve", tiny_model(context=16_000), *settings, said=said) as (url, server):

        def status(**options):
            return httpx.post(f"{url}/chat/completions", json={"messages": HELLO, **options}).status_code

        def take_every_seat():
            clients = [HTTPConnection(httpx.URL(url).netloc.decode()) for _ in range(4)]
            for client in clients:
                client.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO}))
            assert any(status(temperature=0, logprobs=True) == 429 for _ in range(50))  # it takes no seat
            return clients

        for client in take_every_seat():
            client.close()
        assert any(status(max_tokens=1) == 200 for _ in range(20))
        staying = take_every_seat()
        server.terminate()
        assert server.wait(30) == 0
        for client in staying:
            client.close()
    assert ("Cancel 4 running" in "".join(said), "Traceback" in "".join(said)) == (True, False)


def test_another_host_needs_a_token(command, monkeypatch):
    monkeypatch.delenv("ESPALIER_TOKEN", raising=False)
    for words in (["serve", tiny_model()], ["env", "serve", "cricket"]):
        status, _, error = command(*words, "--host", "0.0.0.0")
        assert (status, "Set ESPALIER_TOKEN" in error) == (2, True)


def test_the_cricket_bench_through_the_server_prints_the_exact_lines(url, command, monkeypatch, tmp_path):
    for name, value in {"API_BASE_URL": url, "MODEL_NAME": "tiny one", "API_KEY": "s3cret"}.items():
        monkeypatch.setenv(name, value)
    status, output, _ = command(
        "cricket", "bench", "env.variant=per_over", "env.wickets=1", "--out", tmp_path / "figures.json"
    )
    first, *steps, last = output.splitlines()
    assert (status, first) == (0, "[START] task=easy env=cricket model=tiny_one")
    form = r"\[STEP\] step=(\d+) action=\S+ reward=(-?\d\.\d\d) done=(true|false) error=\S.*"
    numbers, rewards, dones = zip(*(re.fullmatch(form, step).groups() for step in steps), strict=True)
    assert (list(map(int, numbers)), dones.count("true"), dones[-1]) == (
        list(range(1, len(steps) + 1)),
        1,
        "true",
    )
    end = re.fullmatch(
        rf"\[END\] success=(true|false) steps={len(steps)} score=([01]\.\d\d\d) rewards=(\S+)", last
    )
    figures = json.loads((tmp_path / "figures.json").read_text())["easy"]
    assert end[3] == ",".join(rewards)
    assert float(end[2]) == pytest.approx((sum(figures["rubrics"].values()) + 1.6) / 3.2, abs=1e-3)
    assert (figures["completion"], figures["win_rate"]) == (1, end[1] == "true")
    monkeypatch.setenv("API_KEY", "wrong")
    status, output, _ = command("cricket", "bench")
    assert (status, output.splitlines()[1:]) == (1, ["[END] success=false steps=0 score=null rewards="])
