"""The default online rule against Vowpal Wabbit and a linear model, on a bank's real customer messages.

pip install vowpalwabbit
python benchmarks/online_text.py BANKING77_FOLDER [key=value ...]
python benchmarks/online_text.py BANKING77_FOLDER --only time

Streams for tuning are drawn from test.csv, and those that are reported from train.csv. An action is an
intent's name, with no description. A fifth of the feedback never comes, and half of the rest is 1 to 20
messages late. Every message counts, from the first.
"""

import argparse
import itertools
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from espalier import Feedback, Lesson, Observed, OnlineLearner
from espalier.data import read_rows
from espalier.evaluate.statistics import mean_interval
from espalier.evaluate.tables import Table
from espalier.online.cases.policy import description
from espalier.online.config import load_online_config
from espalier.online.rule import choose, teach

LENGTHS = {6: 300, 20: 600, 77: 1500}
TUNING_STREAMS = {6: 4, 20: 2, 77: 1}
ABLATIONS = {
    "without the names": ["cases.description_weight=0"],
    "without messages in the prototypes": ["cases.prototype_weight=0"],
    "without the stored cases": ["cases.case_weight=0"],
    "without common tokens": ["cases.word_share=0"],
    "without exploration": ["cases.temperature=0"],
    "at temperature 1": ["cases.temperature=1"],
    "with 6% random actions": ["cases.epsilon=0.06"],
    "with room for 100 cases": ["cases.rows=100"],
}


class Stream(NamedTuple):
    seed: int
    intents: list[str]
    texts: list[str]
    labels: list[int]
    delays: list[float]


def make_stream(path, size, seed):
    rows = [(row.values["text"], row.values["category"]) for row in read_rows(path)]
    rng = np.random.default_rng([size, seed, len(rows)])
    intents = rng.choice(sorted({intent for _, intent in rows}), size, replace=False).tolist()
    rows = [(text, intents.index(intent)) for text, intent in rows if intent in intents]
    texts, labels = zip(*(rows[n] for n in rng.permutation(len(rows))[: LENGTHS[size]]), strict=True)
    delays = np.where(rng.random(len(texts)) < 0.5, 0, rng.integers(1, 21, len(texts)))
    return Stream(seed, intents, texts, labels, np.where(rng.random(len(texts)) < 0.2, np.inf, delays))


def play(method, stream, has_labels, times=None):
    """The share of right actions, in percent. `learn` is given the label only if the feedback shows it."""
    due, right = defaultdict(list), 0
    for step, (text, label) in enumerate(zip(stream.texts, stream.labels, strict=True)):
        start = time.perf_counter()
        action, note = method.decide(text, step)
        if times is not None:
            times.append(time.perf_counter() - start)
        right += action == label
        due[step + stream.delays[step]].append(
            (text, action, note, label if has_labels or action == label else None)
        )
        for lesson in due.pop(step, ()):
            method.learn(*lesson)
    return 100 * right / len(stream.texts)


class Ours:
    twin = None
    """It lends its encoder, which remembers the texts that it has read."""

    def __init__(self, stream, has_labels, settings=(), learns_from=("right", "wrong")):
        config = load_online_config({"task": {"actions": stream.intents}}, settings)
        Ours.twin = config.load_policy(Ours.twin)
        self.rule, self.seed, self.learns_from = config.rule.started(Ours.twin), stream.seed, learns_from

    def decide(self, text, step):
        action, probs, behaviour = choose(self.rule, Observed(text), step + 1, self.seed)
        return action, (probs, behaviour, step + 1)

    def learn(self, text, action, note, label):
        probs, behaviour, step = note
        support = tuple(one for one in range(len(probs)) if one != action) if label is None else (label,)
        if ("wrong" if label is None else "right") in self.learns_from:
            teach(
                self.rule,
                Lesson(Observed(text), action, Feedback(support), probs, behaviour),
                step,
                self.seed,
            )


class Wabbit:
    """On words and their pairs. It is first taught each intent's name as a message, `names` times."""

    @staticmethod
    def grid(has_labels):
        shared = {"rate": [0.1, 0.3, 1, 3], "ngram": [1, 2], "names": [1, 4, 12]}
        if has_labels:
            return shared | {"options": ["", "--loss_function logistic", "--loss_function hinge"]}
        kinds = [
            "--epsilon 0",
            "--epsilon 0.03",
            "--epsilon 0.1",
            "--epsilon 0.03 --cb_type dr",
            "--cover 3 --nounif",
        ]
        return shared | {"options": kinds, "wrong_cost": [0, 0.3, 1]}

    def __init__(self, stream, has_labels, rate, ngram, names, options, wrong_cost=0):
        from vowpalwabbit import Workspace

        kind, count = "oaa" if has_labels else "cb_explore", len(stream.intents)
        self.model = Workspace(f"--{kind} {count} -l {rate} --ngram {ngram} -b 22 {options} --quiet")
        self.has_labels, self.wrong_cost, self.rng = (
            has_labels,
            wrong_cost,
            np.random.default_rng(stream.seed),
        )
        for action, intent in list(enumerate(stream.intents)) * names:
            self.learn(description(intent, ""), action, 1, action)

    def decide(self, text, step):
        found = self.model.predict(self._features(text))
        if self.has_labels:
            return found - 1, 1
        action = self.rng.choice(len(found), p=np.divide(found, np.sum(found)))
        return action, found[action]

    def learn(self, text, action, probability, label):
        cost = self.wrong_cost if label is None else -1
        target = label + 1 if self.has_labels else f"{action + 1}:{cost}:{probability}"
        self.model.learn(f"{target} {self._features(text)}")

    def _features(self, text):
        return "| " + " ".join(re.findall(r"\w+", text.lower()))


class Linear:
    """On our own encoder's vectors. The weights start as the names' vectors, multiplied by `names`."""

    def __init__(self, stream, has_labels, names, step, bonus=0):
        self.policy, self.has_labels, self.step, self.bonus = Ours.twin, has_labels, step, bonus
        self.weights = names * np.array([self.vector(description(one, "")) for one in stream.intents])
        self.rng = np.random.default_rng(stream.seed)

    def vector(self, text):
        return self.policy.case(text)["vectors"][0]

    def best(self, scores):
        return self.rng.choice(np.flatnonzero(scores == scores.max())), None


class LinUcb(Linear):
    """Ridge regression of the reward with a prior variance of `step`, and an upper confidence bound."""

    @staticmethod
    def grid(has_labels):
        return {"names": [1, 2, 4, 8], "step": [0.3, 1, 3, 10], "bonus": [0] if has_labels else [0, 0.3, 1]}

    def __init__(self, stream, has_labels, **settings):
        super().__init__(stream, has_labels, **settings)
        # An action's covariance is the prior's, less the outer products of the factors that it owns.
        self.factors, self.owners = (
            np.zeros((len(stream.texts), self.weights.shape[1]), "f4"),
            np.zeros(0, int),
        )

    def decide(self, text, step):
        vector = self.vector(text)
        less = np.bincount(self.owners, (self.factors[: len(self.owners)] @ vector) ** 2, len(self.weights))
        return self.best(self.weights @ vector + self.bonus * np.sqrt(np.maximum(0, self.step - less)))

    def learn(self, text, action, note, label):
        vector, owner = self.vector(text), 0 if self.has_labels else action  # a label teaches every action
        own = self.factors[np.flatnonzero(self.owners == owner)]
        gain = self.step * vector - own.T @ (own @ vector)
        variance, actions = 1 + gain @ vector, np.arange(len(self.weights))
        errors = ((actions == label) - self.weights @ vector) * (self.has_labels | (actions == action))
        self.weights += np.outer(errors, gain / variance)
        self.factors[len(self.owners)], self.owners = gain / np.sqrt(variance), np.append(self.owners, owner)


class Logistic(Linear):
    """One gradient step for each lesson, on our own likelihood, which also learns from "wrong"."""

    @staticmethod
    def grid(has_labels):
        return {"names": [5, 10, 20, 40], "step": [1, 2, 4, 8, 16]}

    def decide(self, text, step):
        return self.best(self.weights @ self.vector(text))

    def learn(self, text, action, note, label):
        logits, actions = self.weights @ (vector := self.vector(text)), np.arange(len(self.weights))
        wanted = softmax(np.where(actions != action if label is None else actions == label, logits, -np.inf))
        self.weights += self.step * np.outer(wanted - softmax(logits), vector)


def tuned(kinds, streams, has_labels, trials, **fixed):
    """The best class and settings. Of a grid that has over `trials` points, so many are drawn."""
    candidates = []
    for kind in kinds:
        grid = kind.grid(has_labels) | {key: [value] for key, value in fixed.items()}
        points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        candidates += [(kind, points[n]) for n in np.random.default_rng(0).permutation(len(points))[:trials]]
    return max(
        candidates,
        key=lambda one: sum(play(one[0](s, has_labels, **one[1]), s, has_labels) for s in streams),
    )


def spread(values):
    high = mean_interval(list(values))[1]
    return f"{np.mean(values):.1f}" + ("" if high is None else f" ± {high - np.mean(values):.1f}")


def compare(arguments):
    columns = {}
    for size, has_labels in itertools.product(arguments.sizes, (False, True)):
        tuning = [make_stream(arguments.data / "test.csv", size, n) for n in range(TUNING_STREAMS[size])]
        streams = [make_stream(arguments.data / "train.csv", size, n) for n in range(arguments.streams)]
        Ours(streams[0], has_labels, arguments.settings)
        methods = {
            "Default rule": (Ours, {"settings": arguments.settings}),
            "The names alone": (Ours, {"settings": arguments.settings, "learns_from": ()}),
            "Embedding, with the names": tuned([LinUcb, Logistic], tuning, has_labels, arguments.trials),
            "Embedding, without": tuned([LinUcb, Logistic], tuning, has_labels, arguments.trials, names=0),
            "Vowpal Wabbit": tuned([Wabbit], tuning, has_labels, arguments.trials),
        }
        heading = f"{size} intents, {'labels' if has_labels else 'right or wrong'}"
        columns[heading] = column = {}
        for name, (kind, settings) in methods.items():
            column[name] = np.array([play(kind(s, has_labels, **settings), s, has_labels) for s in streams])
            print(f"{heading}: {name}: {kind.__name__} {settings} {column[name].round(1)}", flush=True)
        column["Commonest intent"] = [100 * np.bincount(s.labels).max() / len(s.labels) for s in streams]
        for name in ("Embedding, with the names", "Vowpal Wabbit"):
            column[f"Lead over {name}"] = column["Default rule"] - column[name]
    rows = [[name, *(spread(one[name]) for one in columns.values())] for name in column]
    print(
        Table("Accuracy in %, with 95% t intervals. Leads are paired.", ["Method", *columns], rows).markdown()
    )


def ablate(arguments):
    streams = [make_stream(arguments.data / "train.csv", 20, n) for n in range(arguments.streams)]
    variants = {"Default rule": {}, 'without learning from "wrong"': {"learns_from": ["right"]}}
    variants |= {name: {"settings": [*arguments.settings, *own]} for name, own in ABLATIONS.items()}
    found = {
        name: np.array(
            [play(Ours(s, False, **{"settings": arguments.settings} | own), s, False) for s in streams]
        )
        for name, own in variants.items()
    }
    rows = [[name, spread(one), spread(one - found["Default rule"])] for name, one in found.items()]
    print(Table("20 intents, right or wrong.", ["Method", "Accuracy, %", "Change"], rows).markdown())


def measure_time(arguments):
    """By the clock, on 77 intents and on texts that the encoder has not met."""
    rows = [row.values for row in read_rows(arguments.data / "test.csv")]
    stream = make_stream(arguments.data / "train.csv", 77, 0)
    stream, times = stream._replace(texts=stream.texts[:200], labels=stream.labels[:200]), defaultdict(list)
    play(Wabbit(stream, False, 0.3, 2, 1, "--epsilon 0.03"), stream, False, times["Vowpal Wabbit"])
    Ours.twin = None
    Ours(stream, False, arguments.settings)
    play(Logistic(stream, False, names=20, step=4), stream, False, times["Embedding"])
    config = {"task": {"actions": stream.intents}}
    with (
        tempfile.TemporaryDirectory() as folder,
        OnlineLearner(config, arguments.settings, state=Path(folder, "state.db")) as learner,
    ):
        learner.import_rows([rows[n] for n in np.random.default_rng(0).permutation(len(rows))[:2100]])
        for number, (text, label) in enumerate(zip(stream.texts, stream.labels, strict=True)):
            start = time.perf_counter()
            choice = learner.decide(text)
            times[f"OnlineLearner, {'learning' if number > 100 else 'idle'}"].append(
                time.perf_counter() - start
            )
            if number >= 100:
                learner.feedback(choice.id, good=choice.action == stream.intents[label])
    rows = [
        [name, *(f"{1000 * q:.1f}" for q in np.quantile(one, [0.5, 0.95]))] for name, one in times.items()
    ]
    caption = (
        "A decision in ms. The learner holds all the cases that it may, and writes each decision to disk."
    )
    print(Table(caption, ["Method", "Median", "95th percentile"], rows).markdown())


def main():
    parts = {"comparison": compare, "ablation": ablate, "time": measure_time}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="of the learner, each as key=value")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sizes", nargs="+", type=int, choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--streams", type=int, default=5)
    parser.add_argument("--trials", type=int, default=100, help="the settings that are tried for each peer")
    arguments = parser.parse_intermixed_args()
    for part in arguments.only:
        parts[part](arguments)
        print(flush=True)


if __name__ == "__main__":
    main()
