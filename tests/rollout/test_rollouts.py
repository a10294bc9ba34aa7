import asyncio
from collections import Counter

import pytest

from espalier import Env, InputError, Observation, Outcome
from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings
from espalier.envs.sokoban import Sokoban
from espalier.rollout.failures import failures
from espalier.sample.protocol import Sample
from espalier.trace.trie import build_trie

from support.envs import AsyncWalk, BlockingWalk, MoodyWalk, SnapshotWalk, Walk
from support.models import make_tokenizer, trl_template
from support.rollouts import POLICY, RENDERER, outline, play


class Script:
    """A sampler that says given tokens."""

    def __init__(self, *replies):
        self.replies, self.contexts = list(replies), []

    async def sample(self, request):
        self.contexts.append(list(request.context))
        tokens = self.replies.pop(0)
        return Sample(tokens, [-0.1 * (place + 1) for place in range(len(tokens))])


class TwoTurns(Env):
    def reset(self, problem):
        self.heard = problem.content["heard"]
        return Observation([{"role": "system", "content": "Rules"}, {"role": "user", "content": "Go"}])

    def step(self, reply):
        self.heard.append(reply)
        return Outcome(0, Observation("Moved") if len(self.heard) == 1 else None)


def test_sampled_ids_are_never_tokenised_again():
    (u,), (p,), (up,) = map(RENDERER.encode, ("u", "p", "up"))
    script = Script((u, p, RENDERER.stop_id), (u, RENDERER.stop_id))
    first, second = play(TwoTurns, content={"heard": []}, sampler=script, group_size=1).decisions
    trie = build_trie([first, second])
    start = len(first.context)
    assert script.contexts[1][start : start + 2] == trie.tokens[start : start + 2].tolist() == [u, p]
    assert up not in trie.tokens
    assert (first.text, first.logprobs[:2]) == ("up", [-0.1, -0.2])


@pytest.mark.parametrize(("template", "opening"), [("qwen3", "<think>\n"), ("qwen3_5_think", "")])
def test_a_template_cannot_rewrite_earlier_turns(template, opening):
    renderer, heard = Renderer(make_tokenizer(trl_template(template)), ChatSettings()), []
    script = Script(renderer.reply_ids(f"{opening}wall\n</think>\n\nLeft"), renderer.reply_ids("Up"))
    tree = play(TwoTurns, content={"heard": heard}, sampler=script, renderer=renderer, group_size=1)
    trie = build_trie(tree.decisions)
    for decision, context, nodes in zip(tree.decisions, script.contexts, trie.readouts, strict=True):
        assert trie.tokens[: nodes[-1] + 1].tolist() == [*context, *decision.tokens[:-1]]
        assert len(nodes) == len(decision.tokens)
    assert "<think>\nwall\n</think>\n\nLeft<|im_end|>\n<|im_start|>user\nMoved" in renderer.decode(
        script.contexts[1]
    )
    assert (heard[0].thinking, heard[0].answer) == ("wall", "Left")
    assert heard[1].answer == ("Up" if opening else "")  # thinking that the template opened never ended


def test_state_history_keeps_the_system_message_alone():
    tree = play(TwoTurns, content={"heard": []}, group_size=1, history="state")
    seen = RENDERER.decode(list(tree.decisions[1].context))
    assert ("Rules" in seen, "Moved" in seen, "Go" in seen) == (True, True, False)


def test_forks_make_siblings_from_one_state():
    tree = play(SnapshotWalk, group_size=2, fork_turns=[2, 3], fork_size=3)
    assert len(tree.episodes) == 2 * (1 + 2 + 2)
    assert Counter(len(tree.children(d)) for d in tree.decisions) == {0: 10, 1: 4, 3: 4}
    for decision in tree.decisions:
        assert len({tuple(child.context) for child in tree.children(decision)}) <= 1
    assert all(episode.reward == sum(d.text == "a" for d in episode.decisions) for episode in tree.episodes)


@pytest.mark.parametrize(
    ("settings", "episodes"),
    [
        ({"fork_rate": 1}, [48]),
        ({"fork_rate": 1, "fork_depth": 2}, [64]),
        ({"fork_rate": 0.5}, range(24, 41)),
    ],
)
def test_fork_rate_and_depth(settings, episodes):
    assert len(play(Walk, group_size=16, **settings).episodes) in episodes


@pytest.mark.parametrize("kind", [Walk, AsyncWalk, BlockingWalk])
def test_replay_async_and_workers_give_the_tree_that_snapshots_do(kind):
    expected = outline(play(SnapshotWalk, fork_rate=0.7))
    assert outline(play(kind, fork_rate=0.7)) == outline(play(kind, fork_rate=0.7, concurrency=1)) == expected
    assert outline(play(kind, fork_rate=0.7, key=(1,))) != expected


def test_a_fork_of_sokoban_keeps_its_budget():
    board = Sokoban(Sokoban.Settings()).generate(3)
    tree = play(Sokoban, {"protocol": "choice"}, board, fork_turns=[6], player="random", group_size=8)
    assert {len(e.decisions) for e in tree.episodes if not e.last.success} == {10}
    assert len(tree.episodes) > 8


def test_an_environment_that_replays_differently_is_refused():
    with pytest.raises(InputError, match=r"MoodyWalk cannot be forked.*turn 1"):
        play(MoodyWalk, fork_turns=[2])


def test_concurrency_limits_the_episodes_in_play():
    playing = [0]

    class Counted(Walk):
        def reset(self, problem):
            playing.append(playing[-1] + 1)
            return super().reset(problem)

        def close(self):
            playing.append(playing[-1] - 1)

    play(Counted, group_size=8, concurrency=3)
    assert (max(playing), playing[-1]) == (3, 0)


def test_a_slow_environment_holds_up_no_other_episode():
    others_done, started = asyncio.Event(), []

    class OneSlow(Walk):
        async def reset(self, problem):
            started.append(self)
            if len(started) == 1:
                await others_done.wait()
            return super().reset(problem)

        def close(self):
            if all(len(env.said) == 3 for env in started[1:]):
                others_done.set()

    assert len(play(OneSlow, timeout=20).returns) == 4


def test_an_error_names_the_line_that_raised_it():
    (error,) = failures([play(Walk, {"fault": "raise", "always": True})])
    assert "Walk.step raised KeyError: 'lost'" in error
    assert "envs.py, line" in error


def test_a_group_reward_that_raises_costs_only_the_episodes_that_cause_it():
    class Judged(Walk):
        def score_group(self, problem, episodes, progress):
            return [{"judge": len(episodes) / (replies[-1].text != "b")} for replies in episodes]

    tree = play(Judged, {"turns": 1}, group_size=8, player="random")
    healthy = [episode for episode in tree.episodes if episode.last.text != "b"]
    assert 0 < len(healthy) < 8
    assert sorted(tree.returns)[: 8 - len(healthy)] == [0] * (8 - len(healthy))
    assert {episode.parts["judge"] for episode in healthy} == {len(healthy)}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((1.0, True), "must give an espalier.Outcome"),
        (Outcome("good"), "not made of numbers"),
        (Outcome(0, "Go"), "Observation"),
    ],
)
def test_a_wrong_result_is_explained(result, message):
    class Wrong(Walk):
        def step(self, reply):
            return result

    (error,) = failures([play(Wrong)])
    assert message in error


def test_a_player_that_answers_to_any_name_is_not_taken_for_random():
    class Perfect(Walk):
        def scripted(self, player, observation, rng):
            return "a"

    said = [{d.text for d in play(Perfect, player=player).decisions} for player in ("expert", "random")]
    assert said == [{"a"}, {"a", "b", "c"}]


def test_a_choice_after_a_prefill_is_traced_with_its_space():
    class Kinds(Env):
        def reset(self, problem):
            return Observation("An apple", choices=["fruit", "tool"], prefill=" is a kind of")

        def step(self, reply):
            return Outcome(float(reply.text.removeprefix(" is a kind of") in ("fruit", "tool")))

    tree = play(Kinds, renderer=Renderer(POLICY.tokenizer, ChatSettings(template=False)), player="random")
    assert {d.text for d in tree.decisions} == {" is a kind of fruit", " is a kind of tool"}
    assert tree.returns == [1] * 4


def test_a_full_context_ends_the_episode_and_cuts_nothing():
    tree = play(Walk, {"turns": 50, "free_text": True}, context=100, ignore_eos=True)
    assert {episode.last.ending for episode in tree.episodes} == {"context"}
    assert max(len(d.context) + len(d.tokens) for d in tree.decisions) <= 100
    assert len(tree.returns) == 4


def test_max_turns_ends_an_endless_episode():
    assert {(e.last.turn, e.last.ending) for e in play(Walk, {"turns": 50}, max_turns=4).episodes} == {
        (4, "turns")
    }


def test_replies_end_at_the_stop_token_unless_it_is_ignored():
    def lengths(**settings):
        tree = play(
            Walk, {"turns": 1, "free_text": True}, group_size=32, max_tokens=40, temperature=9, **settings
        )
        assert all(d.truncated == (d.tokens[-1] != RENDERER.stop_id) or settings for d in tree.decisions)
        return {len(d.tokens) for d in tree.decisions}

    assert lengths(ignore_eos=True) == {40} < lengths()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_decoding_settings_reach_the_sampler(settings):
    assert len({d.text for d in play(Walk, {"turns": 1, "free_text": True}, **settings).decisions}) == 1


def test_it_works_inside_a_running_loop_as_in_a_notebook():
    async def cell():
        return play(Walk)

    assert outline(asyncio.run(cell())) == outline(play(Walk))
