"""The keys of states, and a budget that is spent on restarts."""

from importlib import import_module
from statistics import fmean

import pytest

import espalier
from espalier import Env, InputError, Observation, Outcome
from espalier.config.model import load_config
from espalier.credit.rules import Grpo
from espalier.credit.shares import shares
from espalier.credit.state import State
from espalier.rundir.directory import RunDirectory
from espalier.rundir.fingerprints import fingerprint
from espalier.trace.store import read_trees
from espalier.trace.trie import build_trie
from espalier.training.metrics import rollout_metrics
from espalier.training.monitor import Monitor

from support import functions
from support.envs import AsyncWalk, BlockingWalk, SnapshotWalk, Walk
from support.rollouts import outline, play
from support.runs import metrics, tiny_config, weights_moved


class Third(Env):
    """Of five turns, the third alone decides the return. A problem may fix the return instead."""

    def reset(self, problem):
        self.said, self.fixed = "", problem.content.get("fixed")
        return Observation(
            [{"role": "system", "content": "Go."}, {"role": "user", "content": "0"}], ["a", "b"]
        )

    def step(self, reply):
        self.said += reply.text
        if len(self.said) < 5:
            return Outcome(0.0, Observation(f"{len(self.said)}{self.said[2:3]}", ["a", "b"]))
        is_won = self.said[2] == "a" if self.fixed is None else self.fixed
        return Outcome(float(is_won), success=is_won)


class Keyed(Walk):
    def look(self):
        return Observation(self.said or "go", ["a", "b"], state=self.key())

    def key(self):
        return {"turn": len(self.said), "held": {1, 2}}


def restarts(tree):
    return [decision for decision in tree.decisions if decision.is_restart]


def test_states_repeat_under_full_histories_and_single_out_the_turn_that_mattered():
    tree = play(Third, group_size=8)
    assert len({tuple(d.context) for d in tree.decisions if d.turn == 3}) > 1
    assert len({d.state for d in tree.decisions}) == 7
    credit = State(episode_weight=0).advantages(tree)
    assert {d.turn for d in tree.decisions if credit[d.id]} == {3}
    assert all((credit[d.id] > 0) == (d.text == "a") for d in tree.decisions if d.turn == 3)


def test_an_environments_key_takes_the_place_of_what_is_shown():
    tree = play(Keyed, group_size=8)
    assert len({(d.turn, d.state) for d in tree.decisions}) == len({d.state for d in tree.decisions}) == 3


def test_a_key_that_cannot_be_hashed_is_explained():
    class Unusable(Keyed):
        def key(self):
            return {(0, 1): "box"}

    assert "must give a JSON-like state" in play(Unusable).decisions[0].error


def test_restarts_go_first_where_the_outcome_is_in_doubt_and_leave_the_starts_as_they_were():
    plain, tree = play(Third, group_size=8), play(Third, group_size=8, budget_episodes=9)
    (restart,) = restarts(tree)
    assert (restart.turn, len(tree.episodes), tree.episodes[-1].weight) == (3, 9, 0)
    assert outline(tree)[: len(plain.decisions)] == outline(plain)
    assert set(shares(tree).values()) == {1}
    assert Grpo(scale=False).advantages(plain).items() <= Grpo(scale=False).advantages(tree).items()
    row = rollout_metrics([tree])
    assert (row["success"], row["episodes"], row["restarts"]) == (rollout_metrics([plain])["success"], 9, 1)


def test_a_budget_takes_as_many_rounds_as_it_needs_and_reaches_the_first_turn():
    tree = play(Third, group_size=8, budget_episodes=30)
    assert len(tree.episodes) == 30
    assert len({decision.id for decision in tree.decisions}) == len(tree.decisions)
    assert any(decision.parent is None for decision in restarts(tree))


def test_a_decision_whose_step_raises_is_restarted():
    class Broken(Third):
        def step(self, reply):
            raise ValueError("no such move")

    assert [decision.turn for decision in restarts(play(Broken, budget_episodes=5))] == [1]


@pytest.mark.parametrize("budget", [400, 900])
def test_a_budget_of_tokens_is_about_met(budget):
    tree = play(Walk, {"free_text": True, "turns": 4}, budget_tokens=budget, group_size=3)
    assert 0.8 < len(build_trie(tree.decisions).tokens) / budget < 1.1


def test_a_budget_of_tokens_ends_when_restarts_cost_none():
    assert len(play(Third, group_size=8, history="state", budget_tokens=10**6).episodes) <= 16


@pytest.mark.parametrize(("is_won", "episodes"), [(True, 4), (False, 8)])
def test_a_problem_that_is_always_or_never_solved_stops_early(is_won, episodes):
    assert len(play(Third, content={"fixed": is_won}, budget_episodes=64).episodes) == episodes


@pytest.mark.parametrize("kind", [Walk, AsyncWalk, BlockingWalk])
def test_replay_async_and_workers_give_the_restarts_that_snapshots_do(kind):
    assert outline(play(kind, budget_episodes=10)) == outline(play(SnapshotWalk, budget_episodes=10))


def test_a_snapshot_that_later_steps_change_still_restarts_where_it_was_taken():
    class Uncopied(Walk):
        def snapshot(self):
            return vars(self)

        def restore(self, snapshot):
            self.said = snapshot["said"]

    assert outline(play(Uncopied, budget_episodes=10)) == outline(play(SnapshotWalk, budget_episodes=10))


def test_the_means_of_replies_are_those_of_the_starts():
    plain, row = (
        rollout_metrics([play(Walk, {"free_text": True}, **budget)])
        for budget in ({}, {"budget_episodes": 8})
    )
    assert row["restarts"] == 4
    assert all(row[name] == plain[name] for name in ("entropy", "reply_tokens", "truncated"))


def test_a_budget_does_not_tell_stored_scores_apart():
    plain, spending = (load_config(tiny_config(rollout__budget_tokens=n)) for n in (None, 900))
    assert fingerprint(plain, None, "random") == fingerprint(spending, None, "random")


@pytest.mark.parametrize(("tokens", "warnings"), [(5, ["budget"]), (900, [])])
def test_a_budget_that_the_starts_use_up_is_warned_of(tmp_path, tokens, warnings):
    config = load_config(tiny_config(rollout__budget_tokens=tokens, run__steps=1))
    row = rollout_metrics([play(Walk, budget_tokens=tokens)]) | {"step": 1, "groups/kept": 1}
    assert [one.guard for one in Monitor(config, RunDirectory(tmp_path)).see(row)] == warnings


def test_check_tries_one_restart_and_not_the_whole_budget(monkeypatch):
    tried = []
    monkeypatch.setattr(
        import_module("espalier.training.check"), "_check_episodes", lambda _, t: tried.extend(t)
    )
    espalier.check(tiny_config(rollout__budget_episodes=64))
    assert [len(restarts(tree)) for tree in tried] == [1]


def test_an_agent_function_is_restarted_by_replay():
    def agent(row, llm):
        return int(functions.ask(llm, "First")) + int(functions.ask(llm, "Second"))

    (tree,) = functions.play(agent, group_size=2, budget_episodes=6)
    assert sorted(decision.turn for decision in restarts(tree)) == [1, 1, 2, 2]
    assert len({decision.state for decision in tree.decisions}) == 2
    assert all(e.reward == sum(int(d.text) for d in e.decisions) for e in tree.episodes)


def test_a_run_trains_on_restarts_and_stores_them(tmp_path):
    config = tiny_config(credit__name="state", rollout__budget_episodes=8, eval__episodes=4)
    assert espalier.train(config, out=tmp_path)["eval"]["after"]["n"] == 4
    assert metrics(tmp_path)[0]["restarts"] == 8
    assert weights_moved(tmp_path)
    tree = read_trees(min((tmp_path / "traces").glob("*.parquet")))[0]
    assert len(restarts(tree)) == 4
    assert State().advantages(tree) != Grpo().advantages(tree)


@pytest.mark.parametrize("branching", [{"rollout.budget_episodes": 8}, {"rollout.fork_rate": 0.5}])
def test_the_episodes_to_imitate_beat_the_mean_of_the_starts(tmp_path, monkeypatch, branching):
    espalier.train(tiny_config(run__steps=1), branching, out=(run := tmp_path / "run"))
    means = []
    monkeypatch.setattr("espalier.commands.episodes.fmean", lambda *own: means.append(fmean(*own)) or 0)
    espalier.write_episodes(run, out=tmp_path / "best.jsonl")
    assert means == [pytest.approx(metrics(run)[0]["reward"])]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"credit__name": "fork"}, "credit.name=fork would be biased by where rollout.budget_episodes"),
        ({"rollout__group_size": 8}, "takes all of rollout.budget_episodes"),
        ({"loss__average": "episode"}, "share no reply"),
        ({"loss__name": "supervised", "rollout__player": "random"}, "reads no return"),
    ],
)
def test_a_budget_that_could_not_be_spent_rightly_is_refused(changes, said):
    with pytest.raises(InputError, match=said):
        espalier.Trainer(tiny_config(rollout__budget_episodes=8, **changes))
