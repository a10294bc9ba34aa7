"""The parts of a mix, as they are read, and the settings under which each is a run of its own."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.base.secrets import dump_settings
from espalier.envs.mix import MixSettings, PartSettings
from espalier.envs.protocol import Env, EnvSettings
from espalier.envs.registry import env_class
from espalier.evaluate.settings import EvalSettings

PARTS = ("env", "parts")


@dataclass(frozen=True)
class PartEnv:
    name: str
    """Of its environment."""
    kind: type[Env]
    settings: EnvSettings

    def to_dict(self, name: str, *, secrets: bool) -> dict[str, Any]:
        return dump_settings(self.settings, section_of(name), secrets=secrets)


def section_of(part: str) -> str:
    """Where the keys of its environment stand. The only part of a plain run has no name."""
    return f"env.parts.{part}" if part else "env"


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Environments speak of `env.data`, which a part has under another name."""
    try:
        yield
    except InputError as error:
        if not part:
            raise
        section = section_of(part)
        message = re.sub(
            r"(?<![\w./-])(?:env\.(?!parts\.|name=mix )|(?=eval\.data))", f"{section}.", str(error)
        )
        raise InputError(message if section in message else f"{section}: {message}") from error.__cause__


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII)):
        raise InputError(f"{name!r} cannot name a part. Write it as text, in letters, digits, - and _.")


def part_class(name: str, reference: str) -> type[Env]:
    with naming(name):
        kind = env_class(reference)
    if issubclass(kind.Settings, MixSettings):
        raise InputError(f"{section_of(name)} is a mix itself. List its parts beside the others.")
    if taken := sorted(kind.Settings.model_fields.keys() & PartSettings.model_fields.keys()):
        raise InputError(f"{kind.__name__} has a setting {taken[0]}, as every part of a mix does. Rename it.")
    return kind


def check_eval(settings: EvalSettings, parts: Mapping[str, PartEnv]) -> None:
    """A file of problems belongs to the one environment that can read it."""
    if parts and settings.data is not None:
        raise InputError("In a mix, each part has its own file. Move eval.data to env.parts.NAME.eval.data.")
    if parts and settings.fraction and all(part.settings.data is None for part in parts.values()):
        raise InputError("eval.fraction needs a part with data to take a share of. Remove it.")
    for name, suite in settings.suites.items():
        if suite.part not in (parts or [None]):
            advice = suggest(suite.part or "", parts) if parts else "This is no mix, so remove it."
            raise InputError(f"eval.suites.{name}.part must name the part of a mix that plays it. {advice}")


def eval_of(settings: EvalSettings, name: str, part: PartSettings, env: EnvSettings) -> EvalSettings:
    if part.eval.data is not None and part.eval.fraction:
        raise InputError(f"{section_of(name)}.eval has both data and fraction. Remove one.")
    own = {"suites": {key: suite for key, suite in settings.suites.items() if suite.part == name}}
    no_share = {"fraction": None} if env.data is None or part.eval.data is not None else {}
    return settings.model_copy(update=own | no_share | part.eval.model_dump(exclude_none=True))


def keys_of(overridden: Iterable[str], name: str) -> frozenset[str]:
    """Keys of a mix, as they would be called in a run of that part alone."""
    own = f"{section_of(name)}."
    found = {key for key in overridden if not key.startswith("env.parts.")}
    for key in (f"{key}.".removeprefix(own) for key in overridden if f"{key}.".startswith(own)):
        if key.startswith(("eval.", "rollout.")):
            found.add(key.removesuffix("."))
        elif key != "weight.":
            found.add(f"env.{key.removesuffix('.') or 'name'}")
    return frozenset(found)
