"""Group filters: keep the groups whose returns vary most, as they carry the signal."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from math import exp, floor
from numbers import Integral
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from espalier.base.errors import InputError
from espalier.base.locations import PluginName
from espalier.base.settings import Positive, Settings

Share = Annotated[float, Field(gt=0, le=1)]


class Filter(Settings):
    """Every group is kept. A filter of your own derives from this class."""

    name: PluginName = "none"
    """This filter chooses which groups are trained on.

    It is `none`, `softmax_top_p`, `linear_top_p`, `top_k`, `min_p`, or your own class as `file.py:Name`.
    """
    include_zero: bool = True
    """If false, groups whose episodes all have the same return are dropped first."""
    rescale: Literal["none", "share", "sqrt"] = "none"
    """`share` multiplies advantages by the share of groups kept, and `sqrt` by its square root."""
    patience: Positive = 5
    """The run stops after this many steps in a row in which no group was kept."""

    def count(self, spreads: Sequence[float], groups: int) -> int:
        """How many of the remaining `spreads`, largest first, to keep. The batch had `groups` in all."""
        return len(spreads)

    def keep(self, spreads: Sequence[float]) -> list[int]:
        """The indices of the groups to keep, given each group's standard deviation."""
        candidates = [index for index, s in enumerate(spreads) if self.include_zero or s > 1e-10]
        candidates.sort(key=lambda index: -spreads[index])
        count: object = self.count([spreads[i] for i in candidates], len(spreads)) if candidates else 0
        if not isinstance(count, Integral) or int(count) < 0:
            raise InputError(
                f"filter.name={self.name} must return from count() how many groups to keep, as an int of 0 "
                f"or more. It returned {repr(count)[:80]}."
            )
        return candidates[: int(count)]

    def factor(self, kept: int, groups: int) -> float:
        return float((kept / groups) ** {"none": 0, "share": 1, "sqrt": 0.5}[self.rescale])


class SoftmaxTopP(Filter):
    """This keeps the groups whose returns vary most, up to a share of a softmax over their deviations."""

    p: Share = 0.9
    """The groups that are kept hold this much of a softmax over all groups' standard deviations."""

    def count(self, spreads: Sequence[float], groups: int) -> int:
        if self.p >= 1:
            return len(spreads)
        mass = list(accumulate(exp(s - spreads[0]) for s in spreads))
        return bisect_left(mass, self.p * mass[-1]) + 1


class LinearTopP(Filter):
    """This keeps the groups whose returns vary most, up to a share of the sum of their deviations."""

    p: Share = 0.9
    """The standard deviations of the groups that are kept add up to this share of the total."""

    def count(self, spreads: Sequence[float], groups: int) -> int:
        if self.p >= 1:
            return len(spreads)
        threshold = self.p * sum(spreads) - 0.01
        return bisect_left(list(accumulate(spreads)), threshold) + 1 if threshold > 0 else 0


class TopK(Filter):
    """This keeps a fixed number or share of the groups, those whose returns vary most."""

    k: Positive | None = None
    """This many groups are kept."""
    fraction: Share | None = None
    """This share of the groups is kept, in place of `filter.k`."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.k is None) == (self.fraction is None):
            raise ValueError("filter.name=top_k needs one of filter.k and filter.fraction. Set exactly one")
        return self

    def count(self, spreads: Sequence[float], groups: int) -> int:
        return self.k or max(1, floor((self.fraction or 0) * groups + 1e-9))


class MinP(Filter):
    """This keeps the groups whose returns vary nearly as much as those of the most varied group."""

    p: Share = 0.9
    """A group is kept if its standard deviation is at least this share of the largest."""

    def count(self, spreads: Sequence[float], groups: int) -> int:
        return sum(s >= self.p * spreads[0] for s in spreads)


BUILTIN_FILTERS = {
    "none": f"{__name__}:Filter",
    "softmax_top_p": f"{__name__}:SoftmaxTopP",
    "linear_top_p": f"{__name__}:LinearTopP",
    "top_k": f"{__name__}:TopK",
    "min_p": f"{__name__}:MinP",
}
