"""The table and the figure of `credit.py`. Results map a task and a method to its settings and its curves."""

from statistics import fmean

import numpy as np
from equal_tokens import in_points

from espalier.evaluate.statistics import mean_interval

TITLES = {
    "sokoban": "Sokoban, small model",
    "errands": "Errands by tool calls, small model",
    "cricket": "Cricket, SmolLM2-135M",
}
LINES = {
    "grpo": ("GRPO", "#555555", "s"),
    "state": ("state", "#0072b2", "o"),
    "restarts": ("state with restarts", "#009e73", "D"),
}


def table(results):
    head = ["Task", "Method", "Score", "Less GRPO's", "Tokens to reach GRPO's", "Environment steps"]
    rows, notes = [head, ["-"] * len(head)], []
    for task, methods in results.items():
        theirs = [curve[-1].score for curve in methods["grpo"][1]] if "grpo" in methods else None
        for method, (tuned, curves) in methods.items():
            own, lead, share = [curve[-1].score for curve in curves], "", ""
            if theirs and method != "grpo":
                lead = in_points([a - b for a, b in zip(own, theirs, strict=True)], "+")
                share = _share_to_reach(fmean(theirs), curves)
            turns = f"{fmean(curve[-1].turns for curve in curves):,.0f}"
            rows.append([task, LINES[method][0], in_points(own), lead, share, turns])
            notes.append(f"{task}, {method}: tuned to {tuned}")
            notes += [
                f"  seed {seed}: {last.score:.1%}, leading by {last.lead[0]:.1%} to {last.lead[1]:.1%}"
                for seed, (*_, last) in enumerate(curves)
                if last.lead
            ]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes])


def _share_to_reach(score, curves):
    """Of the budget, at the first point of the mean curve that is as good."""
    means = np.mean([[point.score for point in curve] for curve in curves], axis=0)
    return next((f"{(n + 1) / len(means):.0%}" for n, mean in enumerate(means) if mean >= score), "never")


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.7 * len(results), 3.3), layout="constrained")
    for place, (task, methods) in enumerate(results.items(), 1):
        axes = figure.add_subplot(1, len(results), place)
        for method, (_, curves) in methods.items():
            name, colour, marker = LINES[method]
            points = list(zip(*curves, strict=True))
            tokens = [fmean(point.tokens for point in seeds) / 1000 for seeds in points]
            scores = [[100 * point.score for point in seeds] for seeds in points]
            axes.plot(tokens, list(map(fmean, scores)), color=colour, marker=marker, markersize=4, label=name)
            axes.fill_between(
                tokens, *zip(*map(mean_interval, scores), strict=True), color=colour, alpha=0.12, lw=0
            )
        axes.set(title=TITLES[task], xlabel="Thousands of tokens computed", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Held-out success, %")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=130)
