"""What roles see, how a team forks, and how its answers are graded."""

import threading

import pytest

import espalier
from espalier import Env, InputError, Observation, Outcome
from espalier.config.model import load_config
from espalier.rollout.roles import TeamSettings
from espalier.rollout.team import role_view

from support.runs import metrics
from support.teams import PAIR, chat_server, decisions, ledger, team_config, trees

PROBLEM = Observation(
    [{"role": "system", "content": "Box it."}, {"role": "user", "content": "2+2?"}], ["4", "5"], "So "
)


class SaysYes(Env):
    def reset(self, problem):
        return Observation("Well?")

    def step(self, reply):
        return Outcome({"step": 0.5 * (reply.answer == "yes")})

    def score_group(self, problem, episodes, progress):
        return [None if r.answer == "skip" else {"group": 0.5 * (r.answer == "yes")} for (r,) in episodes]


def team(name):
    return load_config({"env": "math", "team": name}).team


@pytest.mark.parametrize(
    ("name", "size"), {"a2": 2, "a3": 3, "mt4": 4, "branch": 4, "c5": 5, "c10": 10}.items()
)
def test_in_a_builtin_team_the_last_role_answers_and_reads_all(name, size):
    graph = team(name)
    assert (len(graph.order), graph.answering) == (size, graph.order[-1:])
    assert graph.ancestors(graph.order[-1]) == graph.order[:-1]


def test_a_role_sees_its_ancestors_in_order_and_no_parallel_role():
    graph, said = team("branch"), {"planner": "Plan.", "solver_a": "A.", "solver_b": "B."}
    solver, last = (role_view(graph, name, PROBLEM, said) for name in ("solver_b", "integrator"))
    assert solver == Observation(
        [
            {"role": "system", "content": graph.roles["solver_b"].system},
            {"role": "user", "content": "2+2?\n\nPlan."},
        ]
    )
    assert [m["content"] for m in last.chat] == [
        graph.roles["integrator"].system + "\n\nBox it.",
        "2+2?\n\nPlan.\n\nA.\n\nB.",
    ]
    assert (last.choices, last.prefill) == (["4", "5"], "So ")


def test_an_empty_message_leaves_nothing():
    assert (
        role_view(team("a3"), "verifier", PROBLEM, {"reasoner": "", "actor": "4"}).chat[1]["content"]
        == "2+2?\n\n4"
    )


def test_a_role_may_be_blind_and_have_its_own_prefill():
    graph = team("a2").with_role("actor", sees_problem=False, prefill="It is")
    view = role_view(graph, "actor", PROBLEM, {"reasoner": "Four."})
    assert (view.chat[1]["content"], view.prefill) == ("Four.", "It is")


def test_roles_speak_after_their_parents():
    assert TeamSettings(roles={"c": {"depends_on": ["b"]}, "b": {"depends_on": "a"}, "a": {}}).order == [
        "a",
        "b",
        "c",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["team=a3", "team.roles.reasoner.depends_on=verifier"],
            "reasoner > actor > verifier > reasoner form a cycle",
        ),
        (["team=a2", "team.roles.actor.depends_on=[reasoner, actor]"], "actor > actor form a cycle"),
        (
            ["team=a2", "team.roles.actor.depends_on=resoner"],
            "names resoner, which is not a role. Did you mean reasoner?",
        ),
        (["team=a2", "team.roles.actr.max_tokens=3"], "No answer depends on the role actr"),
        (["team=a2", "team.roles.actor.max_token=3"], "Did you mean team.roles.actor.max_tokens?"),
        (["team=a2", "team.roles.actor.max_tokens=0"], "team.roles.actor.max_tokens=0 is not valid"),
        (["team=a2", "team.roles.actor.model=other/model"], "Set team.policy=per_role"),
        (["team=a2", "team.roles.reasoner.sees_problem=false"], "nothing to read"),
        (["team=a3", "credit.fanout=[2,4]"], "does not match the team's 3 roles (reasoner, actor, verifier)"),
        (["credit.fanout=[2,2]"], "makes 4 episodes, and the budget is rollout.group_size=16"),
        (["team=a22"], "Did you mean a2?"),
        (["team=absent.yaml"], "There is no file"),
        (["rollout.fork_rate=0.5"], "A team forks by credit.fanout"),
        (["team.roles.actor.frozen=true", "team.roles.reasoner.message=x"], "Leave one to be trained"),
        (
            ["team.roles.reasoner.endpoint.url=localhost", "team.roles.reasoner.endpoint.model=m"],
            "write an address",
        ),
    ],
)
def test_a_bad_team_exits_2(command, tmp_path, settings, message):
    status, _, error = command("train", "teams-cpu", *settings, "--out", tmp_path / "run")
    assert (status, message in error) == (2, True), error
    assert not (tmp_path / "run").exists()


def test_a_team_file_lists_roles_that_the_command_line_can_change(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("roles:\n- {name: x, system: One}\n- {name: y, depends_on: [x]}\ncombine: mean\n")
    config = load_config("teams-cpu", [f"team={file}", "team.roles.x.system=Note: be brief"])
    assert (config.team.order, config.team.combine) == (["x", "y"], "mean")
    assert config.team.roles["x"].system == "Note: be brief"
    file.write_text("roles:\n- name: x\n- name: x\n")
    with pytest.raises(InputError, match=r"mine.yaml, line 1: two roles are named x"):
        load_config("teams-cpu", [f"team={file}"])
    assert load_config(config.to_dict()).team.roles == config.team.roles  # a run does not need the file again
    assert not load_config("teams-cpu", ["team=null"]).team.roles


@pytest.mark.parametrize(
    ("name", "credit", "fanout", "messages"),
    [
        ("a2", "c3", [2, 4], 10),
        ("a3", "c3", [2, 2, 2], 14),
        ("a2", "magrpo", [8, 1], 16),
        ("a3", "grpo", [8, 1, 1], 24),
    ],
)
def test_the_ledger_counts_what_a_problem_costs(tmp_path, name, credit, fanout, messages):
    config = team_config(
        team__roles={}, team__name=name, credit__name=credit, rollout__group_size=8, run__steps=1
    )
    espalier.train(config | {"rollout.problems": 1, "team.roles.reasoner.max_tokens": 2}, out=tmp_path)
    (row,), (tree,) = ledger(tmp_path), trees(tmp_path)
    assert (row["method"], row["fanout"], row["problems"], row["evaluator_calls"]) == (credit, fanout, 1, 8)
    assert sum(role["messages"] for role in row["roles"].values()) == messages == len(tree.decisions)
    first = decisions(tmp_path, "reasoner")
    assert row["roles"]["reasoner"]["generated_tokens"] == sum(len(d.tokens) for d in first)
    assert row["roles"]["reasoner"]["prompt_tokens"] == len(first) * len(first[0].context)
    assert max(len(d.tokens) for d in first) == 2
    for parent in (None, *tree.decisions):
        assert len({tuple(child.context) for child in tree.children(parent)}) <= 1


def test_equal_siblings_stay_apart_and_draw_their_own_continuations(tmp_path):
    config = team_config(team__roles__first__message="Same.", credit__fanout=[4, 4], rollout__group_size=16)
    espalier.train(config, out=tmp_path)
    tree = trees(tmp_path)[0]
    assert [d.text for d in tree.children(None)] == ["Same."] * 4
    assert len({tuple(d.text for d in tree.children(root)) for root in tree.children(None)}) > 1


@pytest.mark.parametrize(
    ("answers", "combine", "reward"),
    [
        (["yes"], "majority", 1),
        (["yes", "no"], "majority", 0),
        (["yes", "no", "yes"], "majority", 1),
        (["yes", "no"], "mean", 0.5),
        (["yes", "skip"], "mean", None),
    ],
)
def test_several_answers_are_combined(answers, combine, reward):
    roles = {f"r{i}": {"message": text, "with_answer": True} for i, text in enumerate(answers)}
    config = {"env.name": SaysYes, "team.roles": roles, "team.combine": combine, "eval.episodes": 2}
    assert espalier.eval(config).score == reward


def test_the_feedback_on_a_teams_answers_is_kept_for_a_teacher(tmp_path):
    class Coached(SaysYes):
        def step(self, reply):
            return Outcome(0, feedback=f"Not {reply.answer}." * (reply.answer != "yes"))

    roles = {f"r{i}": {"message": text, "with_answer": True} for i, text in enumerate(["a", "yes", "a", "b"])}
    config = team_config(env__name=Coached, team__roles={"first": {"with_answer": True}, **roles})
    with espalier.Trainer(config | {"credit": {"name": "grpo"}}, out=tmp_path) as trainer:
        (tree,) = trainer.rollout([espalier.Problem({}, "id")])
    assert all(episode.last.notes["feedback"].endswith(".\nNot a.\nNot b.") for episode in tree.episodes)


def test_a_team_needs_an_environment_of_one_turn():
    with pytest.raises(InputError, match="A team answers once"):
        espalier.check(team_config(env__name="sokoban"))


def test_a_role_whose_prompt_outgrows_the_context_costs_its_episode(tmp_path):
    config = team_config(team__roles__first__message="x" * 200, rollout__context=200, eval__episodes=2)
    assert (
        "2 scored episodes failed: The team's messages filled rollout.context"
        in espalier.eval(config).details["reason"]
    )


def test_an_endpoint_plays_a_role(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "s3cret")
    with chat_server(lambda body, count: (503, "busy") if count == 1 else (200, "A hint.")) as (
        url,
        requests,
    ):
        endpoint = {"url": url, "model": "big", "key_variable": "MY_KEY"}
        roles = PAIR | {"first": {"system": "A", "endpoint": endpoint, "max_tokens": 9}}
        espalier.train(team_config(team__roles=roles, run__steps=1), out=tmp_path)
    sent = requests[0]
    assert (sent["path"], sent["model"], sent["max_tokens"]) == ("/v1/chat/completions", "big", 9)
    assert (sent["key"], sent["messages"][0]["content"], len(requests)) == ("Bearer s3cret", "A", 4)
    assert {(d.policy, d.text) for d in decisions(tmp_path, "first")} == {("endpoint:big", "A hint.")}
    assert all(d.messages[-1]["content"].endswith("\n\nA hint.") for d in decisions(tmp_path, "second"))
    assert ledger(tmp_path)[0]["roles"]["first"] == {
        "messages": 3,
        "prompt_tokens": 33,
        "generated_tokens": 9,
    }
    assert metrics(tmp_path)[0]["unscored"] == 0
    assert "s3cret" not in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize(("status", "tries"), [(401, 1), (500, 3)])
def test_a_failing_endpoint_leaves_episodes_unscored(monkeypatch, status, tries):
    with chat_server(lambda body, count: (status, "Bad key s3cret")) as (url, requests):
        endpoint = {"url": url, "model": "big", "key_variable": "MY_KEY", "retries": 2}
        config = {"env": "math", "team.roles.only.endpoint": endpoint, "eval.episodes": 1}
        with pytest.raises(InputError, match="Set the variable MY_KEY"):
            espalier.eval(config)
        monkeypatch.setenv("MY_KEY", "s3cret")
        score = espalier.eval(config)
    assert (score.score, len(requests)) == (None, tries)
    assert f"answered {status}" in str(score)
    assert "s3cret" not in str(score)


def test_an_endpoint_is_held_to_its_time_and_its_seats():
    busy, most, pause = [], [], threading.Event()

    def answer(body, count):
        busy.append(count)
        most.append(len(busy))
        pause.wait(0.05 if body["model"] == "quick" else 1)
        busy.remove(count)
        return 200, "1"

    with chat_server(answer) as (url, _):
        endpoint = {"url": url, "model": "quick", "concurrency": 2, "retries": 0}
        config = {"env": "math", "team.roles.only.endpoint": endpoint, "eval.episodes": 6}
        assert (espalier.eval(config).n, max(most) <= 2) == (6, True)
        endpoint |= {"model": "slow", "timeout": 0.05}
        assert "ReadTimeout" in str(espalier.eval(config))
        pause.set()
