"""A client for OpenAI-style chat endpoints."""

import asyncio
import functools
import os
import ssl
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

_PASSING = {408, 409, 429, 500, 502, 503, 504}
_ABOUT_THE_MESSAGES = {400, 413, 422}
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0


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
    """A request is tried again this many times after a temporary error, such as a rate limit."""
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
        """Tries again, after a growing wait, while the fault may pass."""
        import httpx

        settings = self.settings
        async with httpx.AsyncClient(verify=_tls(), timeout=settings.timeout) as client:
            for attempt in range(settings.retries + 1):
                wait = _FIRST_WAIT * 2**attempt
                try:
                    response = await client.post(
                        f"{settings.url}/chat/completions", json=body, headers=self._headers
                    )
                except httpx.RequestError as error:
                    fault = f"could not be reached ({type(error).__name__})"
                else:
                    if response.is_success:
                        return self._read(response)
                    fault = f"answered {response.status_code}: {self._without_key(response.text)[:200]}"
                    if response.status_code in _ABOUT_THE_MESSAGES:
                        raise EspalierError(f"The endpoint {settings.url} {fault}")
                    if response.status_code not in _PASSING:
                        break
                    if (asked := response.headers.get("retry-after", "")).isdecimal():
                        wait = int(asked)
                if attempt < settings.retries:
                    await asyncio.sleep(min(wait, _LONGEST_WAIT))
        raise Unscored(f"The endpoint {settings.url} {fault}")

    def _read(self, response: Any) -> Completion:
        try:
            body = response.json()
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
