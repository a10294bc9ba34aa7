"""The result of `estimate_online` as text."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from espalier.evaluate.tables import Table

_TITLES = {"replay": "replay", "inverse_propensity": "inverse propensity", "doubly_robust": "doubly robust"}
_VERDICTS = {
    "better": "Taught by this log, {rule} does better than the logged policy, by the {by} estimate.",
    "worse": "Taught by this log, {rule} does worse than the logged policy, by the {by} estimate.",
    "undecided": "This log does not tell {rule} from the logged policy.",
}


def describe(result: Mapping[str, Any]) -> str:
    is_share, rule = result["measure"] == "accuracy", result["rule"]

    def figure(value: float, sign: str) -> str:
        return f"{100 * value:{sign}.1f}" if is_share else f"{value:{sign}.3g}"

    def cell(found: Mapping[str, Any] | None, sign: str = "") -> str:
        if found is None:
            return "refused"
        keys = ("at_least", "at_most") if found["value"] is None else ("value",)
        value = " to ".join(dict.fromkeys(figure(found[key], sign) for key in keys))
        return f"{value} ({figure(found['low'], sign)} to {figure(found['high'], sign)})"

    rows = [["Logged policy", cell(result["logged"]), ""]]
    for key, title in _TITLES.items():
        found = result[key]
        rows.append([f"{rule}, {title}", cell(found), cell(found["difference"], "+") if found else ""])
    caption = f"Scored on {result['scored']:,} of {result['decisions']:,} decisions, with 95% intervals."
    table = Table(
        caption, ["", "Accuracy, %" if is_share else "Mean reward", "Against the logged policy"], rows
    )
    verdict = _VERDICTS[result["verdict"]].format(rule=rule, by=_TITLES[result["verdict_by"]])
    notes = (textwrap.fill(note, 100, break_on_hyphens=False) for note in _notes(result))
    return "\n\n".join([table.markdown(), verdict, *notes])


def _notes(result: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"The effective sample size is {int(result['effective_size']):,}, from the "
        f"{1 - result['out_of_reach']:.0%} of the candidate's choices that weights can speak for."
    )
    if result["refusal"]:
        yield f"The weighted estimates are refused. {result['refusal']}"
    if result["replay"]["value"] is None:
        count = len(result["to_label"])
        remedy = f" To narrow it, label the {count:,} that --json lists as to_label." * bool(count)
        yield f"The replay is a range, as the feedback does not judge all of the candidate's choices.{remedy}"
    if result["measure"] == "accuracy" and result["without_label"]:
        yield "Each case is taken to have one right action. If several can be good, use --measure reward."
    if result["scored"] + result["recent"] < result["decisions"]:
        yield (
            f"Left out for lack of feedback: {result['silent']:,}. This assumes that silence says nothing of "
            "how a decision went. If it does, set --silence."
        )
    if result["recent"]:
        yield f"Left out as their feedback may still come: the latest {result['recent']:,}."
    if result["without_probability"]:
        yield f"Logged without a probability, so counted as in the replay: {result['without_probability']:,}."
    if result["without_time"]:
        yield (
            f"Logged without `time` or `heard`: {result['without_time']:,}. The candidate may have learned "
            "from their feedback sooner than it could have."
        )
    if result["failed_decisions"]:
        yield (
            f"Decisions that the candidate could not make, which count as the worst outcome: "
            f"{result['failed_decisions']:,}. The first: {result['failure']}"
        )
    if result["failed_lessons"]:
        yield f"Lessons that the candidate failed to learn: {result['failed_lessons']:,}."
