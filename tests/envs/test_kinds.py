from collections import Counter

import pytest

import espalier
from espalier.envs.kinds import KIND_OF, Tally, TallySettings


@pytest.mark.parametrize("things", [3, 16])
def test_a_tally_has_one_commonest_kind_and_each_kind_is_as_likely(things):
    env, answers = Tally(TallySettings(things=things)), Counter()
    for problem in map(env.generate, range(400)):
        counts = Counter(KIND_OF[thing] for thing in problem["question"].partition(".")[0].split())
        assert counts.total() == things
        assert counts.pop(problem["answer"]) > max(counts.values(), default=0)
        answers[problem["answer"]] += 1
    assert len(answers) == 4
    assert min(answers.values()) > 75


def test_the_first_thing_of_a_tally_tells_more_than_chance_and_far_from_all():
    random, first = (
        espalier.eval({"env": {"name": "tally"}}, {"rollout.player": player, "eval.episodes": 256}).score
        for player in Tally.baselines
    )
    assert 0.18 < random < 0.32 < first < 0.5


def test_a_tally_takes_no_file(tmp_path):
    with pytest.raises(espalier.InputError, match="The tally environment generates its problems"):
        Tally(TallySettings(data=str(tmp_path))).check(training=True)
