"""Adds a seventh action to a trained online learner, then corrects a label and deletes a person.

python benchmarks/online_rebuild.py BANKING77_FOLDER --streams 5 [key=value ...]

Feedback only says whether the action was right. Accuracy is on the test messages, without exploration.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy import stats

from espalier import OnlineLearner
from espalier.data import read_rows
from espalier.online.state import StateFile

DELAY, PEOPLE = 5, 20


def config_of(intents):
    return {"task": {"actions": intents}}


def play(learner, messages):
    waiting = []
    for number, (text, intent) in enumerate(messages, 1):
        choice = learner.decide(text, person=f"customer {number % PEOPLE}")
        waiting.append((choice.id, choice.action == intent))
        while len(waiting) > (DELAY if number < len(messages) else 0):
            id, good = waiting.pop(0)
            learner.feedback(id, good=good)
        learner.wait()


def accuracies(state, intents, test, settings):
    """On a copy, so that the test messages stay out of the log."""
    with OnlineLearner(config_of(intents), settings, state=shutil.copy(state, f"{state}.copy")) as learner:
        right = {
            intent: [learner.decide(text, explore=False).action == intent for text in test[intent]]
            for intent in intents
        }
    return [100 * np.mean(right[intent]) for intent in intents]


def weights(state):
    with closing(StateFile(state, writable=False)) as file:
        return [file.learned()[key] for key in ("tensors", "memory", "updates")]


def stream(seed, train, test, folder, arguments):
    rng, state, settings = random.Random(seed), folder / "state.db", arguments.settings
    seven = rng.sample(sorted(train), 7)
    six = seven[:6]
    first = rng.sample([(text, one) for one in six for text in train[one]], arguments.before)
    unseen = [(text, one) for one in seven for text in train[one] if (text, one) not in first]
    with OnlineLearner(config_of(six), settings, state=state) as learner:
        play(learner, first)
        found = {"six before": np.mean(accuracies(state, six, test, settings))}
        start = time.process_time()
        learner.rebuild(config_of(seven), settings)
        found["seconds of the rebuild"] = time.process_time() - start
        *old, new = accuracies(state, seven, test, settings)
        found |= {"six at once": np.mean(old), "seventh at once": new}
        play(learner, rng.sample(unseen, arguments.after))
        *old, new = accuracies(state, seven, test, settings)
        found |= {"six after": np.mean(old), "seventh after": new}
        found |= {f"change of six {k}": found[f"six {k}"] - found["six before"] for k in ("at once", "after")}

        rows, before = learner.rows(), weights(state)
        rows[1] |= {"good": None, "correct": [first[1][1]]}
        learner.correct(rows[1]["id"], first[1][1], wait=False)
        learner.delete(person="customer 1")
    with OnlineLearner(config_of(seven), settings, state=folder / "right.db") as learner:
        learner.import_rows([row for row in rows if row["person"] != "customer 1"])
    return found, before != weights(state) == weights(folder / "right.db")


def by_intent(path):
    found = {}
    for row in read_rows(path):
        found.setdefault(row.values["category"], []).append(row.values["text"])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--streams", type=int, default=5)
    parser.add_argument("--before", type=int, default=300, help="messages before the seventh action")
    parser.add_argument("--after", type=int, default=150, help="messages after it")
    arguments = parser.parse_intermixed_args()
    train, test = (by_intent(arguments.data / f"{split}.csv") for split in ("train", "test"))
    results = []
    for seed in range(arguments.streams):
        with tempfile.TemporaryDirectory() as folder:
            found, is_equal = stream(seed, train, test, Path(folder), arguments)
        print(json.dumps({"stream": seed, "equal to the right log": is_equal} | found), flush=True)
        results.append(found)
    for name in results[0] if len(results) > 1 else ():
        values = [found[name] for found in results]
        print(
            f"{name}: {np.mean(values):.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"
        )


if __name__ == "__main__":
    main()
