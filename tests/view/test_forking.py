from contextlib import closing

import pytest

import espalier
from espalier.base.files import checksum
from espalier.rundir.directory import RunDirectory
from espalier.workers.stored_forks import Forker

from support.envs import MarkupWalk
from support.runs import tiny_config
from support.teams import decisions, team_config, trees
from support.viewed import playouts_config


def test_a_typed_reply_is_played_out_and_the_run_is_untouched(walked):
    before = {path: checksum(path) for path in walked.rglob("*") if path.is_file()}
    stored = trees(walked, 2)[1].episodes[0].decisions
    for reply, earned in (("a", 1), (" b<img>\n", 0)):
        (episode,) = espalier.fork(walked, 2, stored[2].id, reply=reply).episodes
        assert [d.id for d in episode.decisions[:2]] == [d.id for d in stored[:2]]
        assert episode.reward == earned + sum(d.text == "a" for d in stored[:2])
        assert list(episode.last.context) == list(stored[2].context)
        assert (
            episode.last.notes["picture"] == stored[2].notes["picture"] != episode.last.notes["picture_after"]
        )
    assert before == {path: checksum(path) for path in walked.rglob("*") if path.is_file()}


def test_samples_come_from_the_chosen_checkpoint(walked):
    stored = trees(walked, 2)[0].episodes[0].decisions[1]

    def logprobs(checkpoint):
        tree = espalier.fork(walked, 2, stored.id, checkpoint=checkpoint, count=12)
        assert len(tree.episodes) == 12
        return [d.logprobs[0] for d in tree.decisions if d.turn == 2 and d.text == stored.text]

    assert logprobs(1)[0] == pytest.approx(stored.logprobs[0], abs=1e-5)
    assert logprobs(0)[0] != pytest.approx(stored.logprobs[0], abs=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        lambda: team_config(rollout__group_size=4),
        lambda: tiny_config(rollout__history="full", env__free_text=True, rollout__staleness=1),
        lambda: playouts_config(env__overs=1),
    ],
    ids=["team", "async", "playouts"],
)
def test_other_kinds_of_run_replay_to_the_same_context(tmp_path, config):
    espalier.train(config(), out=tmp_path)
    stored = max(trees(tmp_path, 2)[-1].episodes, key=lambda episode: len(episode.decisions))
    (episode,) = espalier.fork(tmp_path, 2, stored.last.id, reply=stored.last.text).episodes
    assert len(stored.decisions) > 1
    assert list(episode.last.context) == list(stored.last.context)
    assert (episode.reward, episode.last.policy) == (stored.reward, "typed")


def test_a_typed_reply_may_repeat_its_prefill_or_not(kinds):
    with closing(Forker(RunDirectory(kinds / "team"), None)) as forker:
        for typed in ("A hammer", "hammer", " A hammer", " hammer"):
            first, second = forker.fork(1, "0/0/1", typed, 1, 0).episodes[0].decisions
            assert (first.text, second.messages[-1]["content"].rpartition("\n")[2]) == (
                " A hammer",
                "A hammer",
            )
        for typed in ("tool", "is a kind of tool"):
            assert (
                forker.fork(1, decisions(kinds / "team", "second")[0].id, typed, 1, 0).decisions[-1].text
                == " is a kind of tool"
            )


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("0/0/1", {"reply": "c"}, "one of: a, b<img>"),
        ("0/0/9", {}, "no decision '0/0/9'"),
        ("0/0/1", {"checkpoint": 7}, "Choose from: 0, 1, 2, 3"),
        ("0/0/1", {"count": 99}, "1 to 16 branches"),
    ],
)
def test_bad_forks_are_refused(walked, id, options, message):
    with pytest.raises(espalier.InputError, match=message):
        espalier.fork(walked, 1, id, **options)


def test_an_environment_that_has_changed_is_not_forked(copy):
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("MarkupWalk", "MoodyWalk"))
    with pytest.raises(espalier.InputError, match="shows something else at turn 1"):
        espalier.fork(copy, 1, "0/0/2")


def test_a_picture_that_fails_costs_no_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(MarkupWalk, "picture", lambda self: 1 / 0)
    espalier.train(tiny_config(env__name="support.envs:MarkupWalk", run__steps=1), out=tmp_path)
    episode = trees(tmp_path)[0].episodes[0]
    assert (episode.last.ending, "ZeroDivisionError" in episode.last.notes["picture"]) == ("done", True)
