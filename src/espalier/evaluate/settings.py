"""The `eval` section of a config."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from espalier.base.settings import Location, Positive, Settings

GENERATED_EPISODES = 512


class EvalSettings(Settings):
    episodes: Annotated[int, Field(ge=0)] | None = None
    """The most problems to score, one episode each. By default all of a file, or 512. 0 skips evaluation."""
    every: Annotated[int, Field(ge=0)] = 0
    """Validate after every so many steps, as well as before the first and after the last."""
    data: Location | None = None
    """The problems for validation."""
    fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Or the share of `env.data` to set aside."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """By default, that of the rollouts."""
    seed: int = 0
    """Decides the problems and the draws. It is apart from `run.seed`, so that runs can be compared."""
    banks: Positive = 1
    """Also report the score of this many equal, disjoint parts."""
    exclude: bool = True
    """Keep the evaluation problems out of training."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.data is not None and self.fraction is not None:
            raise ValueError("eval.data and eval.fraction are both set. Remove one")
        return self
