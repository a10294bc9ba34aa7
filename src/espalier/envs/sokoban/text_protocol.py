"""The free-text protocol: what the agent is told, and how moves are read from its reply."""

import re
from collections.abc import Sequence

from espalier.envs.sokoban.board import MOVES, Tiles
from espalier.envs.sokoban.settings import SokobanSettings

SEPARATOR = "||"
SUGGESTED_TOKENS = 120

_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_THINK_AND_ANSWER = re.compile(r"<think>.*?</think>\s*<answer>(.*?)</answer>", re.DOTALL)


def opening_tag(settings: SokobanSettings) -> str:
    return "<think>" if settings.think else "<answer>"


def write_reply(settings: SokobanSettings, thought: str, moves: Sequence[str]) -> str:
    answer = f"<answer>{f' {SEPARATOR} '.join(move.capitalize() for move in moves)}</answer>"
    return f"<think>{thought}</think>{answer}" if settings.think else answer


def read_reply(settings: SokobanSettings, text: str) -> tuple[list[str], bool]:
    """The moves to make, and whether the reply was well formed."""
    match = (_THINK_AND_ANSWER if settings.think else _ANSWER).search(text)
    items = [item.strip().lower() for item in match[1].split(SEPARATOR)] if match else []
    kept = [item for item in items if item][: settings.actions_per_turn]
    moves = [item for item in kept if item in MOVES]
    return moves, bool(moves) and moves == kept


def system_message(settings: SokobanSettings) -> str:
    example = ["left", "up"][: settings.actions_per_turn]
    return "\n".join(
        [
            "You are playing Sokoban. Push every box onto a target.",
            "Walking into a box pushes it one cell, unless a wall or another box is behind it. "
            "You cannot pull a box or walk through a wall. A blocked move is still spent.",
            _legend(settings),
            f"The actions are {', '.join(move.capitalize() for move in MOVES)}.",
            f"Turns: {settings.max_turns}. Actions per turn: up to {settings.actions_per_turn}, "
            f"separated by {SEPARATOR}. Actions in all: {settings.max_actions}.",
            f"Example reply: {write_reply(settings, 'I must get behind the box to push it.', example)}",
        ]
    )


def turn_message(settings: SokobanSettings, view: str, turn: int, actions_left: int) -> str:
    thinking = "<think>your reasoning</think>" if settings.think else ""
    return (
        f"Turn {turn}\nState:\n{view}\nActions left: {actions_left}\n"
        f"Reply with {thinking}<answer>your actions</answer> and nothing else, "
        f"in at most {SUGGESTED_TOKENS} tokens."
    )


def feedback(game_reward: float, *, executed: bool) -> str:
    notice = "" if executed else "Your reply held no valid action, so nothing moved.\n"
    return f"{notice}Reward: {game_reward:g}\n"


def _legend(settings: SokobanSettings) -> str:
    if settings.view == "relative":
        return (
            "The state names the walls next to you, the steps from you to each box, "
            "and the steps from that box to the nearest free target."
        )
    coordinates = "Positions are (row, column), counted from (0, 0) at the top left."
    names = (name.replace("_", " ") for name in Tiles._fields)
    pairs = (f"{tile} {name}" for tile, name in zip(settings.symbols.tiles, names, strict=True))
    symbols = f"Symbols: {', '.join(pairs)}."
    if settings.view == "interior":
        return f"{symbols} The wall around the board is not drawn."
    return {"coord": coordinates, "grid_coord": f"{symbols} {coordinates}"}.get(settings.view, symbols)
