"""Typed, frozen settings, and the translation of their errors into one plain message."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from espalier.base.errors import InputError, suggest
from espalier.base.secrets import masked

_OTHER_NAMES = {
    "learning_rate": "lr",
    "max_new_tokens": "max_tokens",
    "system_prompt": "system",
    "prompt": "system",
    "lambda": "lam",
    "top_k": "k",
    "top_p": "p",
    "r": "rank",
}
"""Common names for a key of the same section, for suggestions."""

OPERATIONAL = "changes how episodes are run, and none of their results"
"""With `Annotated`, marks an `env` setting that may change while stored scores are still used."""
SOURCE_CODE = "names files or folders of code"
"""With `Annotated`, marks an `env` setting whose files are fingerprinted, as those of a plug-in are."""

Positive = Annotated[int, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]


def _as_list(value: object) -> object:
    return () if value is None else [value] if isinstance(value, str | int | Mapping) else value


T = TypeVar("T")
Several = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
"""A list, for which one value or null may stand."""


def _restore_lone_field(template: object) -> object:
    """YAML reads an unquoted `{question}` as a mapping with one empty key."""
    if isinstance(template, dict) and list(template.values()) == [None]:
        return f"{{{next(iter(template))}}}"
    return template


Template = Annotated[str | None, BeforeValidator(_restore_lone_field)]
"""Text in which `{column}` stands for a row's value."""


class Settings(BaseModel):
    """Base of every group of settings. Unknown keys are errors and values never change."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


S = TypeVar("S", bound=BaseModel)


def parse_settings(
    kind: type[S], values: Mapping[str, Any], section: str, advice: Mapping[str, str] | None = None
) -> S:
    """Validate the values of one config section, such as `rollout`. `advice` is for unknown keys, by name."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        details = error.errors()
        # A misspelt key also leaves the right key missing; the misspelling is the useful report.
        first = next((d for d in details if d["type"] == "extra_forbidden"), details[0])
        raise SettingError(*_explain(kind, first, section, advice or {})) from None


class SettingError(InputError):
    """An input error about one key, so that the config reader can add where the key was set."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _explain(
    kind: type[BaseModel], error: ErrorDetails, section: str, advice: Mapping[str, str]
) -> tuple[str, str]:
    path = [section]
    in_mapping = False
    for depth, part in enumerate(error["loc"], 1):
        if in_mapping:
            path, in_mapping = [*path, str(part)], False
            continue
        if isinstance(part, int):
            continue
        if part not in kind.model_fields:
            if error["type"] != "extra_forbidden" or depth < len(error["loc"]):
                continue  # the label of a union's member
            key = ".".join([*path, part])
            ours = _OTHER_NAMES.get(part, part)
            hint = suggest(ours, kind.model_fields, prefix=".".join([*path, ""]))
            hint = hint if ours in kind.model_fields else advice.get(part, hint)
            return key, f"Unknown key {key}. {hint}"
        path.append(part)
        annotation = kind.model_fields[part].annotation
        kind, in_mapping = nested_settings(annotation) or kind, is_mapping_of_settings(annotation)
    key = ".".join(path)
    if error["type"] == "missing":
        return key, f"{key} is required. Set {key}=..."
    reason = error["msg"].removeprefix("Value error, ").rstrip(".")
    if key == section:
        return key, reason if reason.endswith("?") else f"{reason}."
    reason = reason if reason[1].isupper() else reason[0].lower() + reason[1:]
    return key, f"{key}={repr(masked(key, error['input']))[:80]} is not valid: {reason}."


def nested_settings(annotation: object) -> type[BaseModel] | None:
    """The settings class inside an annotation such as `list[Reward] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(nested_settings, get_args(annotation))), None)


def is_mapping_of_settings(annotation: object) -> bool:
    """Whether its keys are names that the user chose, as in `dict[str, Role]`."""
    return get_origin(annotation) is dict and nested_settings(annotation) is not None


def marked_keys(settings: BaseModel, mark: str, section: str) -> Iterator[str]:
    """The dotted keys that are annotated with `mark`, at any depth."""
    for name, field in type(settings).model_fields.items():
        if mark in field.metadata:
            yield f"{section}.{name}"
        elif isinstance(value := getattr(settings, name), BaseModel):
            yield from marked_keys(value, mark, f"{section}.{name}")
