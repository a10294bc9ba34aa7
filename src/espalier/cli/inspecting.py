"""The commands that show data and environments."""

import json
import sys
from typing import TYPE_CHECKING

from cyclopts import App

import espalier
from espalier.chat.tool_calls import EXAMPLE_CALL, describe_tools, render_tool_call
from espalier.cli.downloading import DATA_COMMANDS

if TYPE_CHECKING:
    from espalier import Observation, Outcome

data = App(name="data", help="Look at, prepare and check data files.")
for command in DATA_COMMANDS:
    data.command(command)
env = App(name="env", help="Look at and serve environments.")


@data.command
def show(file: str, /) -> None:
    """Print the rows of a data file as training would read them, in JSON Lines.

    Args:
        file: Name a JSONL, JSON, CSV, TSV or Parquet file, or a data set on the hub as hf:owner/name.
    """
    for row in espalier.read_rows(file):
        print(json.dumps(row.values, ensure_ascii=False))


@env.command(name="list")
def list_envs() -> None:
    """List the built-in environments."""
    for name, description in espalier.list_envs().items():
        print(f"{name:<10} {description}")


@env.command
def sample(name: str, /, *settings: str, count: int = 1, seed: int = 0, part: str | None = None) -> None:
    """Print the id and the first prompt of some problems, in JSON Lines.

    Args:
        name: Name a built-in environment, your own as file.py:Name, a recipe or a config file.
        settings: Override its settings, each as env.key=value.
        count: Print this many problems.
        seed: Start at the problem with this seed, or with this index in env.data.
        part: Take this part of a mix.
    """
    for row in espalier.sample_problems(name, settings, count=count, seed=seed, part=part):
        print(json.dumps(row, ensure_ascii=False, default=str))


@env.command
def play(name: str, /, *settings: str, seed: int = 0, part: str | None = None) -> None:
    """Play an episode yourself in the terminal, typing one line for each reply.

    Args:
        name: Name a built-in environment, your own as file.py:Name, a recipe or a config file.
        settings: Override its settings, each as env.key=value.
        seed: Play the problem with this seed, or with this index in env.data.
        part: Take this part of a mix.
    """
    espalier.play(name, settings, reply=_ask, seed=seed, on_outcome=_tell, part=part)


@env.command
def serve(
    name: str,
    /,
    *settings: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    max_sessions: int = 64,
    part: str | None = None,
) -> None:
    """Serve an environment by the OpenEnv protocol. Cricket also has a cockpit at /web.

    Args:
        name: Name a built-in environment, your own as file.py:Name, a recipe or a config file.
        settings: Override its settings, each as env.key=value.
        host: Listen on this address. Any but loopback needs a token in ESPALIER_TOKEN.
        port: Listen on this port. 0 takes any free port.
        max_sessions: Refuse new connections while this many are open.
        part: Take this part of a mix.
    """
    espalier.serve_env(name, settings, host=host, port=port, max_sessions=max_sessions, part=part)


@env.command
def space(name: str, /, *settings: str, out: str, part: str | None = None) -> None:
    """Write a folder that deploys an environment as a Hugging Face Space.

    Args:
        name: Name a built-in environment, your own as file.py:Name, a recipe or a config file.
        settings: Override its settings, each as env.key=value.
        out: Write the Space's files to this folder.
        part: Take this part of a mix.
    """
    print(espalier.write_space(name, settings, out=out, part=part))


def _ask(observation: "Observation") -> str | None:
    for message in observation.chat:
        print(f"[{message['role']}] {message.get('content', '')}")
    if observation.tools:
        print(
            describe_tools(observation.tools, render_tool_call(EXAMPLE_CALL)),
            "Here, write the call on one line.",
            sep="\n",
        )
    choices = {choice.strip().lower(): choice for choice in observation.choices or ()}
    while True:
        offer = f"({' | '.join(choices.values())}) " if choices else ""
        print(f"{offer}> {observation.prefill}", end="", flush=True)
        line = sys.stdin.readline()
        if not line or not sys.stdin.isatty():
            print(line.rstrip("\r\n"))
        if not line:
            return None
        if not choices or line.strip().lower() in choices:
            return choices.get(line.strip().lower(), line.rstrip("\r\n"))
        print("That is not one of the choices.")


def _tell(outcome: "Outcome") -> None:
    if outcome.reward != {}:
        print(f"Reward: {outcome.reward}")
    if outcome.success is not None:
        print("Solved." if outcome.success else "Not solved.")
