"""Start-up and bookkeeping do no more work than the rows and the new tokens need. Work is counted."""

import numpy as np
import pytest

import espalier
from espalier.chat.renderer import Renderer
from espalier.envs.prompts import Prompts
from espalier.model.cache.cached_model import NO_PATH
from espalier.model.cache.slots import Slots
from espalier.trace import trie
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

from support.runs import tiny_config


def counting(monkeypatch, owner, name, size=lambda *_: 1):
    """Returns a list that gains the size of each call."""
    sizes, function = [], getattr(owner, name)

    def counted(*arguments, **options):
        sizes.append(size(*arguments))
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return sizes


def on_rows(count, last=None, **changes):
    rows = [{"prompt": f"What is {n}?", "answer": "1"} for n in range(count)]
    rows += [{"prompt": last, "answer": "1"}] * bool(last)
    own = {"env__name": "prompts", "env__rewards": "exact_match", "eval__fraction": 0, "rollout__workers": 0}
    return tiny_config(env__data=rows, rollout__context=200, **own, **changes)


def test_rows_are_opened_once_and_few_are_tokenised_and_a_resume_does_neither(tmp_path, monkeypatch):
    resets, rendered = counting(monkeypatch, Prompts, "reset"), counting(monkeypatch, Renderer, "opening")
    with espalier.Trainer(on_rows(500), out=tmp_path) as trainer:
        assert (len(resets), len(rendered)) == (501, 1)
        trainer.update(trainer.advantages(trainer.rollout()))
    resets.clear()
    espalier.Trainer(on_rows(500), out=tmp_path, resume=True).close()
    assert len(resets) <= 2
    with pytest.raises(espalier.InputError, match="its prompt"):  # a shorter context is checked anew
        espalier.Trainer(on_rows(500), {"rollout.context": 20}, out=tmp_path, resume=True)


@pytest.mark.parametrize(
    "last",
    [
        "x" * 190,
        "\N{SHEEP}" * 48,  # few characters, and many tokens
        [{"role": "user", "content": "x"}] * 30,  # little text, and much template
    ],
)
def test_a_bad_row_among_many_is_still_caught(last):
    with pytest.raises(espalier.InputError, match=r"row 51: .*do not fit"):
        espalier.Trainer(on_rows(50, last))


def episode(turns):
    decisions, context = [], Tokens([1] * 5)
    for turn in range(turns):
        decisions.append(Decision(id=str(turn), context=context, tokens=[2 + turn % 7] * 10))
        context = context.extend(decisions[-1].tokens).extend([9] * 20)
    return decisions


def test_the_learner_spells_out_a_history_once(monkeypatch):
    decisions = episode(200)
    decisions.append(Decision(id="fork", context=decisions[50].context, tokens=[2, 8, 8]))
    apart = [Decision(id=d.id, context=Tokens(d.context), tokens=d.tokens) for d in decisions]
    expected, spelt = trie.build_trie(apart), counting(monkeypatch, trie, "model_input")
    built = trie.build_trie(decisions)
    assert len(spelt) == 2
    assert [d.id for d in built.decisions] == [d.id for d in expected.decisions]
    assert np.array_equal(built.tokens, expected.tokens)
    assert np.array_equal(np.concatenate(built.readouts), np.concatenate(expected.readouts))


def test_the_sampler_does_not_walk_a_history_again_at_each_turn(monkeypatch):
    slots, whole, walked = (
        Slots(10_000),
        NO_PATH,
        counting(monkeypatch, Slots, "_walk", lambda *ids: len(ids)),
    )
    for decision in episode(200):
        ids = list(decision.context)
        assert list(slots.follow(NO_PATH, ids, 0)) == whole.tolist()
        whole = slots.grow(whole, ids[len(whole) :], 0)
    assert sum(walked) < 200 * 256  # walking all of it would take 3,000 a turn
    slots.evict(1, [whole[:300]])
    assert list(slots.follow(NO_PATH, ids, 0)) == whole[:300].tolist()
