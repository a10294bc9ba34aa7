"""How often the intervals of `espalier online estimate` hold the truth, over simulated logs.

python benchmarks/online_estimates.py [LOGS] [FIRST_SEED]
"""

import sys
from dataclasses import dataclass, fields, replace

import numpy as np

from espalier.online.estimates.estimators import Evidence
from espalier.online.estimates.outcomes import read_outcomes
from espalier.online.estimates.scores import score
from espalier.online.log.rows import LoggedFeedback, LogRow

ACTIONS, KINDS, DELAY = 6, 40, 50
ESTIMATES = ("replay", "inverse_propensity", "doubly_robust")


def greedy(belief, epsilon):
    return (1 - epsilon) * np.eye(ACTIONS)[belief.argmax(1)] + epsilon / ACTIONS


def unsure_only(belief, seen):
    """It samples where it is unsure, and is wholly greedy elsewhere."""
    return np.where(belief.max(1, keepdims=True) < 0.8, belief, greedy(belief, 0))


def sharpened(power):
    """No action is ruled out, but many have a tiny chance."""
    return lambda belief, seen: belief**power / (belief**power).sum(1, keepdims=True)


@dataclass
class Setup:
    decisions: int
    logging: object
    """From the beliefs for each kind of case, and the decisions so far, to what is drawn from."""
    has_labels: bool = False
    is_whole: bool = True
    heard: tuple[float, float] = (1, 1)
    """The chances that a wrong and a right decision ever get feedback."""
    delays: tuple[float, float] = (0, 0)
    """The mean number of decisions that pass until then."""
    silence: str | None = None


def some_epsilon(belief, seen):
    return greedy(belief, 0.3)


SETUPS = {
    "Uniform": Setup(300, lambda belief, seen: greedy(belief, 1)),
    "Learning, epsilon 0.3": Setup(1000, some_epsilon),
    "Learning, epsilon 0.06, a short log": Setup(300, lambda belief, seen: greedy(belief, 0.06)),
    "Learning, epsilon 0.06": Setup(2000, lambda belief, seen: greedy(belief, 0.06)),
    "Learning, epsilon falling from 1 to 0.05": Setup(
        2000, lambda belief, seen: greedy(belief, 100 / (100 + seen))
    ),
    "Learning, explores only where unsure": Setup(1000, unsure_only),
    "Learning, draws from its beliefs cubed": Setup(1000, sharpened(3)),
    "Learning, draws at a temperature of 0.1": Setup(1000, sharpened(10)),
    "Learning, epsilon 0.3, one probability logged": Setup(1000, some_epsilon, is_whole=False),
    "Learning, greedy": Setup(1000, lambda belief, seen: greedy(belief, 0)),
    "Learning, greedy, with labels": Setup(300, lambda belief, seen: greedy(belief, 0), has_labels=True),
    "Half the feedback missing at random": Setup(1000, some_epsilon, heard=(0.5, 0.5)),
    "Right is heard 100 decisions late, and wrong 5": Setup(1000, some_epsilon, delays=(5, 100)),
    "Only wrong is heard, with --silence right": Setup(
        1000, some_epsilon, heard=(1, 0), delays=(50, 0), silence="right"
    ),
    "Wrong is heard in 80% and right in 40%": Setup(1000, some_epsilon, heard=(0.8, 0.4)),
    "Wrong is heard in 80% and right in 70%": Setup(1000, some_epsilon, heard=(0.8, 0.7)),
}


def draw(probs, rng):
    return (probs.cumsum(1) > rng.random((len(probs), 1)) * probs.sum(1, keepdims=True)).argmax(1)


def simulate(setup, seed):
    """A log, and at each decision the true accuracies of the candidate and of the logged policy.

    Both count what was right for each kind of case, from priors of their own, and hear of it late.
    """
    rng, each = np.random.default_rng(seed), np.eye(ACTIONS)
    chances = rng.dirichlet([0.15] * ACTIONS, KINDS)
    counts = [strength * (chances + rng.dirichlet([0.3] * ACTIONS, KINDS)) + 0.1 for strength in (1, 8)]
    parts, truths = [], []
    for seen in range(0, setup.decisions, DELAY):
        own, belief = (one / one.sum(1, keepdims=True) for one in counts)
        logging, candidate = setup.logging(own, seen), greedy(belief, 0)
        truths.append([(policy * chances).sum(1).mean() for policy in (candidate, logging)])
        kinds = rng.integers(KINDS, size=DELAY)
        labels, taken = draw(chances[kinds], rng), draw(logging[kinds], rng)
        is_told = ((labels == taken) | setup.has_labels)[:, None]
        least, most = each[labels] * is_told, np.where(is_told, each[labels], 1 - each[taken])
        parts.append([taken, logging[kinds], candidate[kinds], belief[kinds], least, most])
        for one in counts:
            np.add.at(one, kinds, most / most.sum(1, keepdims=True))
    taken, logging, *rest = map(np.concatenate, zip(*parts, strict=True))
    if not setup.is_whole:
        chance = (logging * each[taken]).sum(1, keepdims=True)
        logging = np.where(each[taken], chance, (1 - chance) / (ACTIONS - 1))
    return Evidence(taken, logging, np.full(len(taken), setup.is_whole), *rest), np.repeat(truths, DELAY, 0)


def as_heard(setup, evidence, seed):
    """The decisions that are scored when feedback is late or missing, a refusal, and where they end."""
    rng, names, rows = np.random.default_rng([seed, 1]), list(map(str, range(ACTIONS))), []
    is_right, chances = evidence.of_taken(evidence.least).astype(int), evidence.of_taken(evidence.logging)
    times = np.arange(len(evidence)) + rng.exponential(np.take(setup.delays, is_right))
    is_heard = (rng.random(len(evidence)) < np.take(setup.heard, is_right)) & (times < len(evidence))
    for n, action in enumerate(evidence.taken):
        told = (LoggedFeedback(good=bool(is_right[n]), time=times[n]),) if is_heard[n] else ()
        rows.append(LogRow(str(n), "", n, action=names[action], probability=chances[n], feedback=told))
    outcomes = read_outcomes(rows, names, 0, None, setup.silence)
    kept, bounds = [int(row.id) for row in outcomes.rows], np.array(outcomes.bounds, float)
    scored = Evidence(*(getattr(evidence, field.name)[kept] for field in fields(evidence)))
    return (
        replace(scored, least=bounds[..., 0], most=bounds[..., 1]),
        outcomes.refusal,
        -outcomes.recent or None,
    )


def measure(setup, seeds):
    """For each interval, whether it held the truth and its width, in each log for which it was given."""
    found = {name: [] for name in (*ESTIMATES, "difference", "normal")}
    for seed in seeds:
        (evidence, truths), refusal, end = simulate(setup, seed), None, None
        if (setup.heard, setup.delays) != ((1, 1), (0, 0)):
            evidence, refusal, end = as_heard(setup, evidence, seed)
        scores, (truth, logged) = score(evidence, refusal=refusal), truths[:end].mean(0)
        given = {name: (scores[name], truth) for name in ESTIMATES if scores[name]}
        given["difference"] = scores[scores["verdict_by"]]["difference"], truth - logged
        # The textbook's interval, which is never refused.
        terms = evidence.of_taken(evidence.candidate * evidence.least) / evidence.of_taken(evidence.logging)
        half = 1.96 * terms.std(ddof=1) / len(terms) ** 0.5
        given["normal"] = {"low": terms.mean() - half, "high": terms.mean() + half}, truth
        for name, (one, true) in given.items():
            found[name].append((one["low"] <= true <= one["high"], one["high"] - one["low"]))
    return found


if __name__ == "__main__":
    logs, first = map(int, [*sys.argv[1:], *["1000", "10000"][len(sys.argv) - 1 :]])
    print("| Logged policy | Decisions | Refused | Replay | Inverse propensity | Doubly robust ", end="")
    print("| The verdict's difference | Normal interval |\n" + "|-" * 8 + "|")
    for title, setup in SETUPS.items():
        found = measure(setup, range(first, first + logs))
        cells = [
            "{:.1f} ({:.0f})".format(*100 * np.mean(one, axis=0)) if len(one) > logs / 100 else ""
            for one in found.values()
        ]
        refused = 1 - len(found["doubly_robust"]) / logs
        print(f"| {title} | {setup.decisions:,} | {refused:.1%} | {' | '.join(cells)} |", flush=True)
