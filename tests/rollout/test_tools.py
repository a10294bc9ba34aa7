"""Tool environments, constrained calls, playouts, and roles that call tools."""

import asyncio
import sqlite3
from typing import Annotated, Literal

import pytest
from pydantic import Field

import espalier
from espalier import Decision, Outcome, ToolEnv, ToolError, Tree, tool
from espalier.chat import ToolCall, parse_tool_calls, render_tool_call
from espalier.chat.tool_calls import FORMATS
from espalier.credit.rules import Fork
from espalier.credit.teams import C3

from support.runs import metrics, tiny_config
from support.teams import chat_server, decisions, ledger, team_config, trees


class Till(ToolEnv):
    """The answer earns what is in the till."""

    def start(self, problem):
        self.total = 0
        return "Fill the till."

    @tool
    def add(
        self,
        count: Annotated[int, Field(ge=0, le=9)],
        coin: Literal["gold", "tin"],
        note: Annotated[str, Field(max_length=4)] = "",
    ) -> dict:
        """Add coins."""
        if count == 7:
            raise ToolError("Seven is unlucky.")
        self.total += count
        return {"total": self.total}

    @tool
    async def leave(self) -> Outcome:
        """Go home."""
        return Outcome(self.total / 2)

    def answer(self, reply):
        return Outcome(self.total)


def add(count, format="hermes"):
    return render_tool_call(ToolCall("add", {"count": count, "coin": "tin"}), format)


def play(*replies):
    remaining = iter(replies)
    return espalier.play(f"{__name__}:Till", reply=lambda _: next(remaining))


def told(outcome):
    return [message["content"] for message in outcome.observation.chat]


def test_calls_are_made_in_order_and_an_answer_ends_the_episode():
    first, last = play(add(2) + add(3, "qwen3_coder"), "Done.")
    assert (told(first), first.metrics, last.reward) == (
        ['{"total": 2}', '{"total": 5}'],
        {"valid": 1, "raised/add": 0},
        5,
    )
    assert play(add(4) + render_tool_call(ToolCall("leave", {})))[-1] == Outcome(
        {"reward": 2}, metrics={"valid": 1, "raised/add": 0, "raised/leave": 0}
    )


def test_the_metrics_and_feedback_of_a_tool_that_goes_on_are_kept():
    class Counting(Till):
        @tool
        def peek(self) -> Outcome:
            """Look."""
            return Outcome(0, espalier.Observation("Empty."), metrics={"peeks": 1}, feedback="Add first.")

    (till := Counting(None)).reset(espalier.Problem(None, ""))
    call = render_tool_call(ToolCall("peek", {}))
    for text in (call, call + render_tool_call(ToolCall("leave", {}))):
        outcome = asyncio.run(till.step(espalier.Reply(text, answer=text)))
        assert (outcome.metrics["peeks"], outcome.feedback) == (1, "Add first.")


def test_a_tool_stays_a_method():
    (till := Till(None)).start(None)
    assert till.add(2, "tin") == {"total": 2}


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (add("a few", "qwen3_coder"), "count: Input should be a valid integer"),
        (add(7), "Seven is unlucky."),
        (add(1).replace("add", "ad"), "Did you mean add?"),
        (add(1).replace("}}", ""), "could not be read"),
        (add(0) * 17, "Only the first 16 calls"),
    ],
)
def test_a_bad_call_is_an_error_to_the_model(reply, error):
    first, last = play(reply, "Done.")
    assert (error in told(first)[-1], first.metrics["valid"], last.reward) == (True, False, 0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["required", "all"])
def test_constrained_calls_are_valid_and_have_the_learners_log_probs(tmp_path, format, mode):
    changes = {
        "chat.tool_format": format,
        "rollout.constrain_tools": mode,
        "rollout.max_turns": 2,
        "rollout.max_tokens": 250,
    }
    espalier.train(
        tiny_config(env__name=Till, rollout__history="full", rollout__group_size=6, run__steps=1) | changes,
        out=tmp_path,
    )
    replies = decisions(tmp_path, "agent")
    calls = [parse_tool_calls(d.text, format, [Till.add.schema]) for d in replies]
    assert all(rest == "" and len(found) == 1 for rest, found in calls)
    adds = [call.arguments for _, (call,) in calls if call.name == "add"]
    assert all(map(Till.add.check, adds))
    assert any("note" in arguments for arguments in adds) == (mode == "all")
    assert all(0 < len(d.drawn) < len(d.tokens) / 2 for d in replies)
    assert metrics(tmp_path)[0]["logprob_gap"] < 1e-4


def test_a_constrained_call_that_is_too_long_is_cut_off(tmp_path):
    espalier.train(
        tiny_config(env__name=Till, rollout__constrain_tools=True, rollout__max_turns=1, run__steps=1),
        out=tmp_path,
    )
    assert {
        (len(d.tokens), d.truncated, d.metrics["valid"] if d.metrics else 0)
        for d in decisions(tmp_path, "agent")
    } == {(6, True, 0)}


def test_each_branch_of_a_team_has_its_own_tool_state(tmp_path):
    def answer(body, count):
        has_called = any(message["role"] == "assistant" for message in body["messages"])
        return 200, "Added." if has_called else add(body["seed"] % 7)

    with chat_server(answer) as (url, requests):
        caller = {"endpoint": {"url": url, "model": "m"}}
        roles = {
            "a": caller,
            "b": {**caller, "depends_on": ["a"]},
            "c": {"depends_on": ["b"], "tool_turns": 0},
        }
        config = team_config(env__name=Till, team__roles=roles, credit__fanout=[2, 2, 1], run__steps=1)
        espalier.train(config, out=tmp_path)
    assert requests[0]["tools"][0]["function"]["name"] == "add"
    for tree in trees(tmp_path):
        assert len(tree.episodes) == 4
        for episode in tree.episodes:
            assert [d.role for d in episode.decisions] == ["a", "a", "b", "b", "c"]
            counts = [
                call.arguments["count"]
                for d in episode.decisions[:4]
                for call in parse_tool_calls(d.text, "hermes")[1]
            ]
            assert episode.reward == sum(counts)
        credit, (first, _, *_) = C3().advantages(tree), tree.episodes
        assert credit[first.decisions[0].id] == credit[first.decisions[1].id]
    assert len({reward for tree in trees(tmp_path) for reward in tree.returns}) > 2


def test_a_role_that_never_stops_calling_is_stopped():
    config = {"env.name": Till, "team.roles.only": {"message": add(1), "tool_turns": 2}, "eval.episodes": 1}
    assert espalier.eval(config).details["reason"] == "no reward is set"


class Tipped(Till):
    def score_group(self, problem, episodes, progress):
        return [{"tip": 10 * len(replies)} for replies in episodes]


def test_a_team_whose_tool_ends_the_episode_gets_the_rewards_of_its_group():
    roles = {"only": {"message": add(4) + render_tool_call(ToolCall("leave", {}))}}
    assert espalier.eval({"env.name": Tipped, "team.roles": roles, "eval.episodes": 2}).score == 12


class Fined(Till):
    def cut_short(self):
        return Outcome(-2.0)


@pytest.mark.parametrize("ending", ["context", "turns"])
def test_a_team_that_is_cut_short_is_scored_as_an_agent_is(ending):
    roles = {"a": {"message": "word " * 900}, "b": {"depends_on": ["a"]}}
    if ending == "turns":
        roles["a"] = {"message": add(1), "tool_turns": 2}
    config = tiny_config(env__name=Fined, team__roles=roles, rollout__context=900, eval__episodes=2)
    score = espalier.eval(config)
    assert (score.score, score.n, score.details["unscored"]) == (-2, 2, 0)


class Quiz(ToolEnv):
    """Its tools and its values are named like the methods of an environment."""

    def start(self, problem):
        self.answer, self.start = 4, 0
        return "Two and two?"

    @tool
    def answer(self, value: int) -> Outcome:
        return Outcome(float(value == self.answer))

    @tool
    def step(self) -> str:
        return "Stepped."

    @tool
    def close(self) -> str:
        return "Closed."

    @tool(name="start")
    def start_again(self) -> str:
        return "Started."


class LenientQuiz(Quiz):
    def answer(self, reply):
        return Outcome(0.5)


def test_a_tool_can_have_any_name():
    def played(kind, *replies):
        remaining = iter(replies)
        return espalier.play(f"{__name__}:{kind}", reply=lambda _: next(remaining))

    calls = "".join(render_tool_call(ToolCall(name, {})) for name in ("step", "close", "start"))
    right = render_tool_call(ToolCall("answer", {"value": 4}))
    first, prose, last = played("Quiz", calls, "Four.", right)
    assert (told(first), last.reward) == (["Stepped.", "Closed.", "Started."], {"reward": 1})
    assert "call the tool answer" in told(prose)[0]
    assert [played("LenientQuiz", said)[0].reward for said in ("Four.", right)] == [0.5, {"reward": 1}]


class Query(ToolEnv):
    def start(self, problem):
        self.database = sqlite3.connect(":memory:")
        return "Ask."

    @tool
    def sql(self, query: str) -> list:
        """Run a query."""
        return self.database.execute(query).fetchall()

    def answer(self, reply):
        return Outcome(1.0)


class BlockingQuery(Query):
    blocking = True


def sql(query):
    return render_tool_call(ToolCall("sql", {"query": query}))


@pytest.mark.parametrize("kind", ["Query", "BlockingQuery"])
def test_what_a_tool_raises_goes_to_the_model_and_its_connection_stays_usable(kind):
    replies = iter([sql("selekt"), sql("select 4"), "Done."])
    wrong, right, last = espalier.play(f"{__name__}:{kind}", reply=lambda _: next(replies))
    assert told(wrong) == ['Error: OperationalError: near "selekt": syntax error']
    assert (wrong.metrics, told(right), last.reward) == ({"valid": 1, "raised/sql": 1}, ["[[4]]"], 1)


@pytest.mark.parametrize(("query", "warnings"), [("selekt", 1), ("select 1", 0)])
def test_a_tool_that_always_raises_is_reported_once(caplog, query, warnings):
    espalier.eval({"env.name": Query, "team.roles.only.message": sql(query), "eval.episodes": 3})
    assert caplog.text.count("The tool sql has raised at every call so far. Error: Operational") == warnings


def test_a_playout_finishes_side_branches_with_a_scripted_player(tmp_path):
    changes = {
        "rollout.playout": "teacher",
        "rollout.fork_turns": 2,
        "rollout.fork_size": 3,
        "rollout.group_size": 1,
    }
    espalier.train(tiny_config(credit="fork", env__turns=4, run__steps=1) | changes, out=tmp_path)
    for tree in trees(tmp_path):
        probes = [d for d in tree.decisions if d.is_playout]
        assert ([len(e.decisions) for e in tree.episodes], [d.turn for d in probes]) == ([4], [2, 2, 2])
        assert [d.rewards["reward"] for d in probes] == [d.text == "a" for d in probes]  # the teacher earns 0
    assert (metrics(tmp_path)[0]["episodes"], ledger(tmp_path)[0]["evaluator_calls"]) == (2, 8)
    with pytest.raises(espalier.InputError, match="Set credit=fork"):
        espalier.check(tiny_config(rollout__playout="teacher"))


def test_probes_are_compared_with_each_other_alone():
    probes = [Decision(id=f"p{r}", parent="root", rewards={"r": r}, ending="playout") for r in (1, 3)]
    tree = Tree([Decision(id="root"), Decision(id="main", parent="root", rewards={"r": 100}), *probes])
    assert Fork().advantages(tree) == {"root": 0, "main": 0, "p1": -2, "p3": 2}
    assert (tree.returns, tree.episodes[0].weight) == ([100], 1)
