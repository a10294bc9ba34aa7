"""The `eval`, `select` and `measure` sections of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from espalier.base.locations import LocalPath, Location, ModelName, PluginName
from espalier.base.settings import Count, Positive, Settings, Several

DEFAULT_EPISODES = 512


class Suite(Settings):
    data: Location
    """The suite's problems come from this file or data set."""
    part: str | None = None
    """In a mix, the environment of this part plays the suite."""
    samples: Positive = 1
    """Each problem of the suite is played this many times."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """The suite is sampled at this temperature. The default is `rollout.temperature`."""
    in_average: bool = True
    """If true, the suite counts in the Avg column of `espalier table`."""


class EvalSettings(Settings):
    episodes: Count | None = None
    """At most this many problems are scored, and 0 skips evaluation.

    The default is all held-out rows, or 512 generated problems.
    """
    every: Count = 0
    """The run validates after every so many steps, as well as before the first and after the last."""
    before: bool = True
    """If true, the starting model and the scripted baselines are scored before the first step."""
    data: Location | None = None
    """The run validates on the problems in this file or data set."""
    fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Without `eval.data`, this share of `env.data` is held out for validation.

    The default is a tenth, up to 512 prompts, and 0 trains on all rows.
    """
    metric: Literal["reward", "loss"] = "reward"
    """`reward` scores the model's own episodes. `loss` scores its loss on those of `rollout.player`."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """Evaluation samples at this temperature, and 0 is greedy. The default is `rollout.temperature`."""
    samples: Positive = 1
    """Each problem is played this many times. Above 1, the score is avg@k, and pass@k is reported too."""
    seed: int = 0
    """This seed chooses the validation problems and their random draws.

    It is separate from `run.seed`, so that runs with different seeds can be compared.
    """
    banks: Positive = 1
    """The problems are also split into this many equal parts, and each part's score is reported."""
    exclude: bool = True
    """If true, training never draws the problems of `eval.data` and `eval.suites`.

    It also skips the generated validation problems.
    """
    step: Count | None = None
    """`eval` and `suites` score the checkpoint of this step. 0 is the starting model."""
    suites: dict[str, Suite] = {}  # noqa: RUF012
    """`espalier suites` scores a finished run on these test sets, each under a name of your choice."""
    repeats: Positive = 1
    """`espalier suites` scores each test set this many times, with seeds from `eval.seed` upwards."""
    results: LocalPath | None = None
    """`eval` and `select` store each attempt in this folder, and resume from it after an interruption."""

    @field_validator("suites", mode="before")
    @classmethod
    def _drop_cleared(cls, suites: object) -> object:
        return (
            {k: v for k, v in suites.items() if v is not None} if isinstance(suites, dict) else suites or {}
        )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.data is not None and self.fraction:
            raise ValueError("eval.data and eval.fraction are both set. Remove one")
        return self


class SelectSettings(Settings):
    trials: Annotated[int, Field(ge=2)] = 4
    """Each problem is tried this many times."""
    instances: LocalPath | None = None
    """Only the problems that this file names, one to a line, are tried."""
    part: str = ""
    """In a mix, the rows of this part are tried."""
    out: LocalPath | None = None
    """The selected problems are written to this Parquet file, unless `--out` names another."""


class MeasureSettings(Settings):
    teams: Several[PluginName] = ()
    """The study measures each of these teams. The default is the config's own team."""
    models: Several[ModelName] = ()
    """The study measures each team with each of these models. The default is `model.name`."""
    alternatives: Several[Annotated[int, Field(ge=2)]] = ()
    """This many alternative messages are sampled from one history. A list tries each number."""
    continuations: Several[Positive] = ()
    """Each alternative is played to the end this many times, and a list tries each number.

    The default is the study's own.
    """
    role: str | None = None
    """The alternatives are messages of this role. The default is the first role."""
    problems: Positive | None = None
    """The study uses only the first so many of the problems that `eval` would score."""
    screen: Count = 0
    """A problem is kept only if its rewards differ within this many trial rollouts. 0 keeps all."""
    reference: Positive = 16
    """The study `credit` estimates a message's true value from this many fresh continuations."""
    null_messages: Annotated[Several[str], Field(min_length=1)] = ("", "No message.")
    """The study `ablation` puts each of these texts in place of the real message."""
