"""The cricket cockpit at `/web`. The page holds its own moves, and the server only replays them."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI
from pydantic import BaseModel, Field
from starlette.responses import HTMLResponse

from espalier.chat.tool_calls import ToolCall
from espalier.envs.cricket import replies, views
from espalier.envs.cricket.captains import CAPTAINS
from espalier.envs.cricket.env import Cricket
from espalier.envs.cricket.game import IDLE_TURNS, TOOLS, Game
from espalier.envs.cricket.settings import CricketSettings
from espalier.envs.protocol import Problem

_PAGE = Path(__file__).with_name("cockpit_page")
_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; img-src data:"
Seed = Annotated[int, Field(ge=0, lt=2**53)]


class Move(BaseModel):
    """A call, or one turn of a scripted captain, or new luck for the balls to come."""

    name: str = ""
    arguments: dict[str, Any] = {}
    captain: str | None = None
    luck: Seed | None = None


class Line(BaseModel):
    seed: Seed
    overs: Annotated[int, Field(ge=1, le=50)] | None = None
    moves: Annotated[list[Move], Field(max_length=4000)] = []
    watch: str | None = None
    """A captain who plays on from the last move, to the end of the over or of the match."""
    to_end: bool = False


def add_cockpit(app: FastAPI, settings: CricketSettings) -> None:
    # A replay must give the same match every time, which a live opponent does not promise.
    scripted = settings.opponent if settings.opponent in CAPTAINS else "heuristic"
    own = settings.model_copy(update={"protocol": "tools", "variant": "per_ball", "opponent": scripted})
    style, script, page = (
        (_PAGE / name).read_text("utf-8") for name in ("style.css", "script.js", "index.html")
    )
    page = page.replace("/*style*/", style).replace("/*script*/", script)

    @app.get("/web", include_in_schema=False)
    def cockpit() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    @app.post("/web/line", include_in_schema=False)
    def replay(line: Line) -> dict[str, Any]:
        return _replay(own, line)


def _replay(settings: CricketSettings, line: Line) -> dict[str, Any]:
    env = Cricket(settings)
    env.reset(Problem({"seed": line.seed, "overs": line.overs}, ""))
    game, moves, turns = env.game, list[Move](), list[dict[str, Any]]()

    def make(move: Move) -> None:
        moves.append(move)
        turns.append({"place": _place(game)} | _turn(game, move))

    for move in line.moves:
        if not game.is_over:
            make(move)
    while line.watch is not None and not game.is_over:
        make(Move(captain=line.watch))
        if not line.to_end and game.played and not game.match.now.over_begun:
            break
    rules, rubrics = game.match.rules, game.rubrics()
    result = game.is_over and {0: "You won", 1: "You lost", None: "A tie"}[game.match.winner]
    return {
        "moves": [move.model_dump(exclude_defaults=True) for move in moves],
        "turns": turns,
        "fields": views.fields(game),
        "innings": [
            {name: getattr(i, name) for name in ("side", "runs", "wickets", "balls")}
            for i in game.match.innings
        ],
        "result": "You forfeited" if game.is_forfeited else result if game.is_over else None,
        "rubrics": rubrics,
        "reward": sum(getattr(settings.weights, name) * value for name, value in rubrics.items()),
        "rules": {
            "overs": rules.overs,
            "wickets": rules.wickets,
            "par": rules.par,
            "opponent": settings.opponent,
        },
        "tools": [TOOLS[name].schema["function"] for name in game.legal()],
        "plans_left": IDLE_TURNS - 1 - game.idle,
        "captains": list(CAPTAINS),
    }


def _place(game: Game) -> str:
    """Of the next ball."""
    if not (innings := game.match.innings):
        return "the toss"
    return f"{innings[-1].balls // 6}.{innings[-1].balls % 6 + 1} of innings {len(innings)}"


def _turn(game: Game, move: Move) -> dict[str, Any]:
    match = game.match
    if move.luck is not None:
        match.luck = move.luck
        return {"calls": [], "told": [f"New luck, from seed {move.luck}."], "error": None}
    if move.captain is not None and move.captain not in CAPTAINS:
        raise ValueError(f"There is no captain {move.captain[:40]}. Choose from: {', '.join(CAPTAINS)}.")
    calls = (
        replies.scripted_calls(game, CAPTAINS[move.captain])
        if move.captain
        else [ToolCall(move.name, move.arguments)]
    )
    number = len(match.innings)
    game.take_turn(calls)
    turn: dict[str, Any] = {
        "calls": [views.call_name(call) for call in calls],
        "told": game.told,
        "error": game.error,
    }
    if game.played:
        innings, (ball,) = match.innings[number - 1], game.played
        turn["ball"] = {"innings": number, "name": views.ball_name(ball), "said": views.commentary(ball)}
        turn["ball"] |= {name: getattr(innings, name) for name in ("side", "runs", "wickets", "balls")}
    return turn
