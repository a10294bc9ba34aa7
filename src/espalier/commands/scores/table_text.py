"""The figures of `table`, laid out in rows and columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from espalier.evaluate.tables import Table

AVERAGE = "Avg"


def score_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    def cell(score: Mapping[str, Any] | None) -> str:
        if score is None:
            return "-"
        return f"{100 * score['mean']:.1f}" + ("" if score["std"] is None else f" ± {100 * score['std']:.1f}")

    suites = sorted(dict.fromkeys(suite for row in rows for suite in row["scores"]), key=AVERAGE.__eq__)
    spent = {
        "evaluator_calls": "Episodes",
        "prompt_tokens": "Prompt tokens",
        "generated_tokens": "Generated tokens",
    }
    return Table(
        "Scores times 100, as mean ± standard deviation, and what a run spent on training.",
        ["Method", "Runs", *suites, *spent.values()],
        [
            [
                row["method"],
                str(row["runs"]),
                *(cell(row["scores"].get(s)) for s in suites),
                *(f"{row[k]:,.0f}" for k in spent),
            ]
            for row in rows
        ],
    )


def significance_table(tests: Sequence[Mapping[str, Any]]) -> Table:
    return Table(
        f"{tests[0]['method']} less {tests[0]['against']}: two-sided t tests, paired by seed.",
        ["Suite", "Seeds", "Difference", "95% interval", "p", "Holm p"],
        [
            [
                t["suite"],
                str(t["seeds"]),
                f"{100 * t['difference']:+.1f}",
                f"{100 * t['low']:+.1f} to {100 * t['high']:+.1f}",
                f"{t['p']:.2g}",
                f"{t['holm_p']:.2g}",
            ]
            for t in tests
        ],
    )
