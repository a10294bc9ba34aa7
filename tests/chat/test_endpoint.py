"""Our client for chat endpoints, against a local server that refuses as OpenAI's does."""

import asyncio
import time

import anyio
import pytest

import espalier
from espalier.chat.endpoint import Endpoint, EndpointSettings

from support.teams import chat_server

HELLO = [{"role": "user", "content": "Hello"}]


def complete(url, retries=4, **options):
    endpoint = Endpoint(EndpointSettings(url=url, model="m", retries=retries))
    return asyncio.run(endpoint.complete(HELLO, **options)).text


@pytest.fixture
def waits(monkeypatch):
    """The official client's pauses, which here take no time."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(anyio, "sleep", sleep)
    return asked


def test_a_reasoning_model_is_sent_what_it_takes(caplog):
    def reasoning_model(body, count):
        refusals = {"max_tokens": "parameter", "temperature": "value", "top_p": "parameter"}
        for name in refusals.keys() & body:
            return 400, {"message": f"Unsupported {refusals[name]}: '{name}' is not for this model."}
        return 200, "Hi"

    options = {"max_tokens": 9, "temperature": 0, "top_p": 0.5, "seed": 1}
    with chat_server(reasoning_model) as (url, requests):
        assert [complete(f"{url}/reasoning", **options) for _ in range(2)] == ["Hi", "Hi"]
    assert (len(requests), requests[-1]["max_completion_tokens"], requests[-1]["seed"]) == (5, 9 + 8192, 1)
    assert caplog.text.count("takes no temperature") == 1


def test_a_refusal_of_what_was_not_sent_is_an_error():
    with (
        chat_server(lambda *_: (400, "Unsupported value: 'top_p'")) as (url, _),
        pytest.raises(espalier.EspalierError, match="answered 400"),
    ):
        complete(url)


def test_a_limit_for_each_minute_is_waited_out(waits):
    with chat_server(lambda *_: (429, "Slow down") if sum(waits) < 60 else (200, "Hi"), "") as (url, _):
        assert complete(url) == "Hi"


def test_other_faults_get_only_their_retries(waits):
    def tries(status, error, retries):
        with (
            chat_server(lambda *_: (status, error)) as (url, requests),
            pytest.raises(espalier.Unscored, match=f"answered {status}"),
        ):
            complete(url, retries)
        return len(requests)

    assert (tries(503, "Down", 4), tries(429, "Slow down", 0)) == (5, 1)
    assert tries(429, {"code": "insufficient_quota"}, 1) <= 2


def test_retry_after_may_be_a_fraction_or_a_date(waits):
    in_a_while = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 50))
    for header in ("12.5", in_a_while):
        with chat_server(lambda _, count: (503, "Busy") if count == 1 else (200, "Hi"), header) as (url, _):
            complete(url)
    assert (waits[0], 30 < waits[1] <= 50) == (12.5, True)


def test_what_is_set_for_openai_does_not_reach_another_endpoint(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "s3cret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: s3cret\nauthorization: Bearer s3cret")
    monkeypatch.setenv("OWN_KEY", "mine")
    with chat_server(lambda *_: (200, "Hi")) as (url, requests):
        for variable in (None, "OWN_KEY"):
            asyncio.run(Endpoint(EndpointSettings(url=url, model="m", key_variable=variable)).complete(HELLO))
    assert [request["key"] for request in requests] == [None, "Bearer mine"]
    assert ("s3cret" in str(requests), "application/json" in requests[0]["headers"]) == (False, True)
