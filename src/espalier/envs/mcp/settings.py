"""How to reach an MCP server."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from espalier.base.errors import InputError
from espalier.base.locations import LocalPath
from espalier.base.secrets import MASK, is_secret_name, secrets_in
from espalier.base.settings import Positive, Settings, Several
from espalier.chat.endpoint import KeyVariable, check_address, key_headers

_SHORTEST_SECRET = 6


class McpServer(Settings):
    """A server whose tools a model may call. Give its `command` or its `url`."""

    command: tuple[str, ...] = ()
    """This command starts a server that speaks over stdio. Give it as a list or as one line."""
    directory: LocalPath | None = None
    """The command runs in this folder. The default is the working directory."""
    variables: dict[str, str] = Field(default_factory=dict)
    """The command gets these environment variables. It inherits only a few, such as PATH and HOME."""
    secrets: Several[KeyVariable] = ()
    """The command also inherits the variables of these names. Their values are never stored."""
    url: str | None = None
    """A server that speaks streamable HTTP is at this address, such as http://localhost:8000/mcp."""
    key_variable: KeyVariable | None = None
    """The server's bearer token is read from the environment variable of this name."""
    headers: dict[str, SecretStr] = Field(default_factory=dict)
    """Requests carry these HTTP headers. Their values are never stored, so write each as `${env:NAME}`."""
    tools: Several[str] = ()
    """Only these tools of the server are offered to the model. By default all are."""
    prefix: str = ""
    """This text is put before each tool's name, which helps when two servers use the same name."""
    shared: bool | None = None
    """If true, all episodes share one session.

    By default they do only if the server marks every tool as read-only.
    """
    max_processes: Positive = 32
    """At most this many episodes have a server process of their own at once. The others wait."""
    timeout: Annotated[float, Field(gt=0)] = 60.0
    """The server may take this many seconds to start, and as many to answer one call."""

    @model_validator(mode="before")
    @classmethod
    def _take_args(cls, given: object) -> object:
        """Other clients' configs have the program in `command`, and its arguments in `args`."""
        if not (isinstance(given, dict) and "args" in given):
            return given
        own = dict(given)
        args, command = own.pop("args") or [], own.get("command")
        if not (command and isinstance(command, str | list | tuple) and isinstance(args, list | tuple)):
            raise ValueError("args must be a list, beside a command. Or write the whole line as command")
        if isinstance(command, str):
            command = [command] if Path(command).is_file() else shlex.split(command)
        return own | {"command": [*command, *map(str, args)]}

    @field_validator("command", mode="before")
    @classmethod
    def _split_a_line(cls, command: object) -> object:
        return shlex.split(command) if isinstance(command, str) else command

    @model_validator(mode="after")
    def _require_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a command or a url")
        others = ("directory", "variables", "secrets") if self.url else ("key_variable", "headers")
        if stray := next((name for name in others if getattr(self, name)), None):
            raise ValueError(f"{stray} has no effect with a {'url' if self.url else 'command'}. Remove it")
        if self.url:
            check_address(self.url)
        return self

    @property
    def label(self) -> str:
        return f"The MCP server {self.url or repr(shlex.join(self.command))}"

    def all_variables(self) -> dict[str, str]:
        if missing := next((name for name in self.secrets if name not in os.environ), None):
            raise InputError(f"{self.label} needs the variable {missing}. Set it.")
        return self.variables | {name: os.environ[name] for name in self.secrets}

    def all_headers(self) -> dict[str, str]:
        own = {name: value.get_secret_value() for name, value in self.headers.items()}
        return own | key_headers(self.key_variable, self.url or "")

    def without_secrets(self, text: str) -> str:
        """What a server says goes into the trace, and its errors often quote the key."""
        given = [
            v for name, v in self.all_variables().items() if name in self.secrets or is_secret_name(name)
        ]
        given += [value.removeprefix("Bearer ") for value in self.all_headers().values()]
        given += secrets_in({"command": [*self.command], "url": self.url, "variables": self.variables})
        for secret in sorted(given, key=len, reverse=True):
            text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text
        return text
