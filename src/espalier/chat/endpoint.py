"""Calls OpenAI-style chat endpoints, through the official client, which does the retries."""

import asyncio
import functools
import importlib
import json
import logging
import os
import re
import ssl
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from espalier.base.calls import own_time_limit
from espalier.base.errors import EspalierError, InputError, Unscored
from espalier.base.settings import Count, Positive, Settings
from espalier.chat.messages import Message
from espalier.chat.tool_calls import ToolCall, render_tool_call

_log = logging.getLogger(__name__)

_ABOUT_THE_MESSAGES = {400, 413, 422}
_RETRIES_FOR_A_MINUTE = 14
"""The official client's waits for this many add up to over a minute, after which most rate limits lift."""
_REASONING_TOKENS = 8192
"""Room for the hidden reasoning, which counts against a reasoning model's limit of tokens."""
_UNSUPPORTED = re.compile(r"Unsupported (?:parameter|value): '(max_tokens|temperature|top_p|seed)'")

_unsupported: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
"""The options that a model has refused, by its address and name."""

KeyVariable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
"""The environment variable that holds a key. The key itself is never stored."""


def check_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("write an address that starts with http:// or https://")
    if parts.username or parts.query:
        raise ValueError("a run stores this address, so name the key's variable in key_variable instead")
    return url.rstrip("/").removesuffix("/chat/completions")


def key_headers(variable: str | None, url: str) -> dict[str, str]:
    if variable and not os.environ.get(variable, "").strip():
        raise InputError(f"The key for {url} is missing. Set the variable {variable}.")
    return {"Authorization": f"Bearer {os.environ[variable].strip()}"} if variable else {}


class EndpointSettings(Settings):
    url: str
    """Requests go to this base address, such as http://localhost:8000/v1."""
    model: str
    """Requests ask the server for the model of this name."""
    key_variable: KeyVariable | None = None
    """The API key is read from the environment variable of this name."""
    retries: Count = 4
    """A request is tried again this many times after a temporary error. Unless this is 0, a rate limit is
    also waited out for over a minute."""
    concurrency: Positive = 16
    """At most this many requests are open at once."""
    timeout: Annotated[float, Field(gt=0)] = 120.0
    """One request may take this many seconds."""

    _check_url = field_validator("url")(check_address)


@dataclass(frozen=True)
class Completion:
    text: str
    """With any tool calls, in the hermes format."""
    truncated: bool
    usage: Mapping[str, int]
    """`prompt_tokens` and `completion_tokens`, if the server counts them."""


class Endpoint:
    def __init__(self, settings: EndpointSettings) -> None:
        self.settings = settings
        self._concurrency = asyncio.Semaphore(settings.concurrency)
        self._headers = key_headers(settings.key_variable, settings.url)
        self._unsupported = _unsupported[settings.url, settings.model]
        importlib.import_module("openai")  # it is slow to import, which must not count against a request

    async def complete(self, messages: Sequence[Message], **options: Any) -> Completion:
        """Raises `Unscored` if the endpoint is down, and `EspalierError` if it refuses these messages.

        The wait for a seat does not count against `rollout.timeout`.
        """
        try:
            with own_time_limit() as seconds:
                async with self._concurrency, asyncio.timeout(seconds):
                    return await self._post({"model": self.settings.model, "messages": messages, **options})
        except TimeoutError:
            raise Unscored(
                f"The endpoint {self.settings.url} took longer than rollout.timeout={seconds:g} seconds"
            ) from None

    async def _post(self, body: Mapping[str, Any]) -> Completion:
        import openai

        settings, retries = self.settings, self.settings.retries
        http = openai.DefaultAsyncHttpxClient(verify=_tls(), follow_redirects=False)
        async with openai.AsyncOpenAI(
            base_url=settings.url, api_key="unused", timeout=settings.timeout, http_client=http
        ) as client:
            # The client makes headers of OPENAI_* variables, which are not meant for this address.
            headers: dict[str, Any] = dict.fromkeys([*client.default_headers, "Authorization"], openai.Omit())
            headers |= {"Content-Type": "application/json", **self._headers}
            while True:
                sent = self._as_supported(body)
                options: openai.RequestOptions = {"headers": headers, "max_retries": retries}
                try:
                    text = await client.post("/chat/completions", cast_to=str, body=sent, options=options)
                except openai.APIConnectionError as error:
                    cause = type(error.__cause__).__name__
                    raise Unscored(f"The endpoint {settings.url} could not be reached ({cause})") from None
                except openai.APIStatusError as error:
                    status, said = error.status_code, error.response.text
                    is_limited = status == 429 and error.code != "insufficient_quota"
                    if is_limited and 0 < retries < _RETRIES_FOR_A_MINUTE:
                        retries = _RETRIES_FOR_A_MINUTE
                    elif (named := _UNSUPPORTED.search(said)) and named[1] in sent:
                        self._give_up(named[1])
                    else:
                        kind = EspalierError if status in _ABOUT_THE_MESSAGES else Unscored
                        said = self._without_key(said)[:200]
                        raise kind(f"The endpoint {settings.url} answered {status}: {said}") from None
                else:
                    return self._read(text)

    def _give_up(self, option: str) -> None:
        """Only a refusal tells a reasoning model. Other servers may ignore `max_completion_tokens`."""
        if option not in self._unsupported and option != "max_tokens":
            _log.warning("The model %s takes no %s, so its own default holds.", self.settings.model, option)
        self._unsupported.add(option)

    def _as_supported(self, body: Mapping[str, Any]) -> dict[str, Any]:
        sent = {name: value for name, value in body.items() if name not in self._unsupported}
        if "max_tokens" in body.keys() - sent:
            sent["max_completion_tokens"] = body["max_tokens"] + _REASONING_TOKENS
        return sent

    def _read(self, response: str) -> Completion:
        try:
            body = json.loads(response)
            choice, usage = body["choices"][0], body.get("usage") or {}
            counts = {k: int(usage[k]) for k in ("prompt_tokens", "completion_tokens") if usage.get(k)}
            calls = map(_as_text, choice["message"].get("tool_calls") or ())
            text = (
                "\n".join(filter(None, [choice["message"].get("content"), *calls]))
                .encode(errors="replace")
                .decode()
            )
            return Completion(text, choice.get("finish_reason") == "length", counts)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise Unscored(f"The endpoint {self.settings.url} gave no chat completion") from None

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse, and the message goes into the trace."""
        key = self._headers.get("Authorization", "").removeprefix("Bearer ")
        return " ".join((text.replace(key, "...") if key else text).split())


def _as_text(call: Mapping[str, Any]) -> str:
    """Arguments come as a string of JSON, which the parser reads or refuses."""
    return render_tool_call(ToolCall(call["function"]["name"], call["function"].get("arguments")))


@functools.cache
def _tls() -> ssl.SSLContext:
    """Loading the certificates for each call would take longer than a local server's answer."""
    import httpx

    return httpx.create_ssl_context()
