"""What buckets say about a credit estimator. It needs no model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import log
from statistics import fmean, median, variance
from typing import Any

import numpy as np

from espalier.credit.rules import spread
from espalier.credit.teams import centred
from espalier.envs.math.grader import answer_symbol
from espalier.evaluate.buckets import Bucket
from espalier.evaluate.statistics import p_against_zero

RESAMPLES = 2000
NOISE_BAND = (0.7, 1.4)
Row = dict[str, Any]


def reliability(buckets: Sequence[Bucket]) -> list[Row]:
    """How well the credit from the even continuations agrees with that from the odd ones."""
    usable = [b.returns for b in buckets if len(b.returns) > 1 and min(map(len, b.returns)) > 1]
    halves = [[centred([own[start::2] for own in returns]) for start in (0, 1)] for returns in usable]
    if max(map(len, usable), default=0) == 2:
        name, values = "sign_agreement", [float(a[0] * b[0] > 0) for a, b in halves if a[0] and b[0]]
    else:
        name, values = "spearman", _known(spearman(*pair) for pair in halves if len(pair[0]) > 2)
    noise = [fmean(variance(own) / len(own) for own in returns) for returns in usable]
    signal = [variance(map(fmean, returns)) - own for returns, own in zip(usable, noise, strict=True)]
    return [
        {
            "buckets": len(values),
            "excluded": len(buckets) - len(values),
            name: estimate(values),
            "noise": estimate(noise),
            "signal": estimate(signal),
            "implied_reliability": estimate(signal, noise, combine=lambda s, n: s / (s + 2 * n)),
        }
    ]


def noise(buckets: Sequence[Bucket]) -> list[Row]:
    """The variance of the credit over two sets of continuations, as a ratio to the noise law."""
    ratios = []
    for bucket in buckets:
        first, second = bucket.returns, [alternative.again[0] for alternative in bucket.alternatives]
        n, sizes = len(first), {len(own) for own in (*first, *second)}
        pooled = fmean(spread([*a, *b]) ** 2 for a, b in zip(first, second, strict=True)) if first else 0
        if n > 1 and len(sizes) == 1 and pooled:
            seen = fmean((a - b) ** 2 for a, b in zip(centred(first), centred(second), strict=True)) / 2
            ratios.append(seen / noise_law(pooled, n, sizes.pop()))
    in_band = NOISE_BAND[0] <= fmean(ratios) <= NOISE_BAND[1] if ratios else None
    return [
        {
            "buckets": len(ratios),
            "excluded": len(buckets) - len(ratios),
            "ratio": estimate(ratios),
            "in_band": in_band,
        }
    ]


def noise_law(within: float, alternatives: int, continuations: int) -> float:
    return within * alternatives / (continuations * (alternatives - 1))


def ablation(buckets: Sequence[Bucket]) -> list[Row]:
    """How far a null message's return lies under the real ones', which is the bias of credit by ablation."""
    texts = list(dict.fromkeys(null.text for bucket in buckets for null in bucket.nulls))
    whole = [b for b in buckets if b.alternatives and [null.text for null in b.nulls] == texts]
    influences = [influence(bucket) for bucket in whole]
    middle = median(influences) if whole else 0.0
    strata = [
        "low_influence" if own < middle else "differing_q" if spread([*map(fmean, b.returns)]) else "equal_q"
        for b, own in zip(whole, influences, strict=True)
    ]
    biases = [
        [fmean(map(fmean, b.returns)) - fmean(b.nulls[arm].returns) for b in whole]
        for arm in range(len(texts))
    ]
    rows = []
    for arm, (text, bias) in enumerate(zip(texts, biases, strict=True)):
        by_stratum = {
            name: [value for value, own in zip(bias, strata, strict=True) if own == name]
            for name in ("low_influence", "equal_q", "differing_q")
        }
        rows.append(
            {
                "null_message": text,
                "buckets": len(whole),
                "bias": estimate(bias),
                "p": p_against_zero(bias),
                "null_level": estimate([fmean(bucket.nulls[arm].returns) for bucket in whole]),
                "gap_to_first": estimate(
                    [a - b for a, b in zip(bias, biases[0], strict=True)] if arm else []
                ),
                **{f"bias_{name}": estimate(values) for name, values in by_stratum.items()},
                "strata_p": _mann_whitney(by_stratum["equal_q"], by_stratum["differing_q"]),
            }
        )
    return rows


def credit(buckets: Sequence[Bucket]) -> list[Row]:
    """Each method's credit against the mean returns of fresh continuations, and a second such reference."""
    usable = [bucket for bucket in buckets if len(bucket.alternatives) > 1]
    references = [[[fmean(arm.again[k]) for arm in b.alternatives] for k in (0, 1)] for b in usable]
    methods = dict.fromkeys(name for bucket in usable for name in bucket.alternatives[0].credit)
    given = {name: [[arm.credit[name] for arm in b.alternatives] for b in usable] for name in methods}
    given["second reference"] = [[q - fmean(second) for q in second] for _, second in references]
    mean_influence, rows = estimate([influence(bucket) for bucket in usable]), []
    for name, credits in given.items():
        # A method that cannot tell the alternatives apart has no fidelity there, and is not excused.
        ranked = [
            spearman(own, first) or 0.0
            for own, (first, _) in zip(credits, references, strict=True)
            if spread(first)
        ]
        rows.append(
            {
                "method": name,
                "buckets": len(ranked),
                "excluded": len(buckets) - len(ranked),
                "fidelity": estimate(ranked),
                "variance": estimate([variance(own) for own in credits]),
                "influence": mean_influence,
            }
        )
    return rows


def influence(bucket: Bucket) -> float:
    """In nats, how much the choice of message says about the next role's answer."""
    answers = [[answer_symbol(output) for output in arm.outputs] for arm in bucket.alternatives]
    return _entropy([symbol for own in answers for symbol in own]) - fmean(map(_entropy, answers))


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """With average ranks for ties. None if either side is constant."""
    from scipy.stats import rankdata

    if not spread(first) or not spread(second):
        return None
    return float(np.corrcoef(*(rankdata(np.round(side, 10)) for side in (first, second)))[0, 1])


def estimate(*columns: Sequence[float], combine: Callable[..., Any] = lambda mean: mean) -> Row | None:
    """A function of the columns' means, with a 95% interval from resampling the buckets."""
    if not len(columns[0]):
        return None
    data = np.array(columns, dtype=float)
    draws = np.random.default_rng(0).integers(data.shape[1], size=(RESAMPLES, data.shape[1]))
    with np.errstate(all="ignore"):
        value, resampled = combine(*data.mean(1)), combine(*data[:, draws].mean(2))
    if not np.isfinite(value):
        return None
    low, high = np.percentile(resampled[np.isfinite(resampled)], [2.5, 97.5])
    return {"mean": float(value), "low": float(low), "high": float(high)}


def _entropy(symbols: Sequence[str | None]) -> float:
    """With the Miller-Madow correction for a small sample."""
    counts, total = Counter(symbols).values(), len(symbols)
    return (
        sum(-c / total * log(c / total) for c in counts) + (len(counts) - 1) / (2 * total) if total else 0.0
    )


def _mann_whitney(first: Sequence[float], second: Sequence[float]) -> float | None:
    from scipy.stats import mannwhitneyu

    return float(mannwhitneyu(np.abs(first), np.abs(second)).pvalue) if first and second else None


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


ANALYSES = {"reliability": reliability, "noise": noise, "ablation": ablation, "credit": credit}
