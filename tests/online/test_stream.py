import re
from collections import Counter
from dataclasses import fields, replace

import numpy as np
import pytest

from espalier.online.config import load_online_config
from espalier.online.notifications.harness import play_stream
from espalier.online.notifications.methods import ABLATIONS, named_rules
from espalier.online.notifications.stream import REGIMES, Notification, make_stream
from espalier.online.rules import BUILTIN_RULES

from support.online import NotingPolicy, tiny_encoder

CONFIG = load_online_config("notifications-cpu", ())
RULES = named_rules(CONFIG, [name for name in (*BUILTIN_RULES, *ABLATIONS) if name != "cases"])
"""Those that take a language model's policy, whose calls can be noted."""
STREAM = make_stream(7)


def test_fifty_streams_meet_the_calibration():
    events = [event for seed in range(50) for event in make_stream(seed)]
    shares = np.bincount([event.preference for event in events]) / len(events)
    assert shares == pytest.approx([0.28, 0.27, 0.45], abs=0.015)
    assert np.mean([e.preference == np.argmax(e.utilities) for e in events]) == pytest.approx(
        0.995, abs=0.003
    )
    regrets = [sum(event.regret(route) for event in events) / 50 for route in range(3)]
    assert [*regrets, np.mean(regrets)] == pytest.approx([185, 162, 124, 157], abs=3)


def test_a_stream_drifts_and_never_repeats_a_text_or_names_a_route():
    shown = [event.notification for event in STREAM]
    assert make_stream(7) == STREAM != make_stream(8)
    assert [one.regime for one in shown] == [regime for regime in REGIMES for _ in range(80)]
    assert len({(one.title, one.body) for one in shown}) == 240
    assert not any(re.search("interrupt|later|archive|digest", one.text, re.I) for one in shown)
    assert all(8 <= one.hour < 18 for one in shown[:80])
    assert not any(8 <= one.hour < 18 for one in shown[160:])


def test_the_table_of_feedback():
    found = [
        replace(STREAM[0], preference=wanted).feedback(route) for route in range(3) for wanted in range(3)
    ]
    assert [(one.minutes, one.selection, one.support, one.reward) for one in found] == [
        (1, 0, (0,), 5),
        (120, 1, (1,), -1),
        (15, 2, (2,), -2),
        *[(120, 1, (0, 1), 0.25)] * 2,
        (120, 2, (2,), -1),
        *[(240, None, None, 0)] * 3,
    ]


def played(name, events, probs=(0.4, 0.35, 0.25)):
    policy = NotingPolicy(probs)
    return play_stream(RULES[name].started(policy), events, 0), policy


@pytest.mark.parametrize("name", RULES)
def test_feedback_reaches_a_rule_once_when_it_is_due_and_in_order(name):
    heard, policy = [], NotingPolicy((0.4, 0.35, 0.25))

    class Listening(type(RULES[name])):
        def observe(self, lesson, rng):
            heard.append((15 * len(policy.of("probs")), lesson))
            return super().observe(lesson, rng)

    record = play_stream(Listening(**RULES[name].model_dump()).started(policy), STREAM, 0)
    arrivals = sorted((-(-one.due // 15) * 15, one.step) for one in record if one.due <= 15 * 239)
    assert [(minute, lesson.observation) for minute, lesson in heard] == [
        (minute, STREAM[step - 1].notification) for minute, step in arrivals
    ]
    assert Counter(one.fate.word for one in record)["pending"] == 240 - len(heard) > 0
    for _, lesson in heard:
        is_taught = RULES[name].needs_teacher and not lesson.feedback.is_censored
        assert (lesson.teacher is not None) == is_taught


@pytest.mark.parametrize("name", RULES)
def test_what_is_hidden_or_not_yet_due_changes_nothing_that_a_rule_does(name):
    record, policy = played(name, STREAM)

    def disguised(one):
        alike = [p for p in range(3) if replace(one.event, preference=p).feedback(one.route) == one.feedback]
        return replace(
            one.event, utilities=(9, -9, 0), preference=alike[alike[0] == one.event.preference and -1]
        )

    changed = [*map(disguised, record[:-1]), replace(STREAM[-1], preference=(STREAM[-1].preference + 1) % 3)]
    again, other = played(name, changed)
    assert other.calls == policy.calls
    assert [one.route for one in again] == [one.route for one in record]
    assert not any(re.search(r"reward|-[12]\b", view) for (view,) in policy.of("teacher"))


@pytest.mark.parametrize("name", RULES)
def test_silence_teaches_nothing(name):
    record, policy = played(name, STREAM, probs=(0.0, 0.0, 1.0))
    silent = [one for one in record if one.route == 2]
    learned_from = str([call[-1] if call[0] == "probs" else call for call in policy.calls])
    assert {one.fate.word for one in silent} == {"censored", "pending"}
    assert not any(repr(one.event.notification.text)[1:-1] in learned_from for one in silent)


def test_the_default_rule_learns_from_all_that_it_hears_and_from_nothing_else():
    rule = named_rules(CONFIG, ["cases"])["cases"].model_copy(update={"encoder": tiny_encoder()})
    policy = rule.load_policy(CONFIG.task)
    record = play_stream(rule.started(policy), STREAM[:60], 0)
    heard = [one for one in record if one.due <= 15 * 59 and one.feedback.support]
    assert 0 < policy.updates == len(heard) < sum(one.due <= 15 * 59 for one in record)


def test_a_notification_holds_only_what_may_be_seen():
    visible = {"text", "title", "body", "category", "hour", "regime", "importance"}
    assert {field.name for field in fields(Notification)} == visible == set(vars(STREAM[0].notification))


def test_methods_share_their_random_numbers():
    routes = [[one.route for one in played(name, STREAM)[0]] for name in ("base", "icl", "rft")]
    assert routes[0] == routes[1] == routes[2]
    assert set(routes[0]) == {0, 1, 2}
