"""Reads one value by the type of its setting: text from a command line, and paths."""

import re
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel, SecretStr

from espalier.base.locations import locator_of
from espalier.base.settings import is_mapping_of_settings, nested_settings
from espalier.config.files import Key


def annotation_of(kind: type[BaseModel] | None, key: Key) -> Any:
    if kind is None or key[0] not in kind.model_fields:
        return Any
    field = kind.model_fields[key[0]]
    annotation = field.rebuild_annotation()
    rest = key[1 + is_mapping_of_settings(annotation) :]
    return annotation_of(nested_settings(annotation), rest) if rest else annotation


def from_text(text: str, annotation: Any) -> Any:
    """Text stays as typed wherever text is expected, so that `no` and `Answer: 1` survive."""
    kinds = _plain_types(annotation)
    if NoneType in kinds and text.lower() in ("null", "none"):
        return None
    if kinds <= {str, SecretStr, NoneType}:
        return text
    if kinds <= {tuple, NoneType} and re.fullmatch(r"[\w./-]+(,[\w./-]+)+", text):
        return text.split(",")
    if re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", text):  # YAML reads 1e-5 as text
        return float(text)
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError):
        return text


def _plain_types(annotation: Any) -> set[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _plain_types(arguments[0])
    if origin is Literal:
        return set(map(type, arguments))
    if origin is None or origin in (tuple, list, dict):
        return {origin or annotation}
    return set().union(*map(_plain_types, arguments))


def with_locations(value: Any, annotation: Any, folder: Path | None) -> Any:
    if isinstance(value, list):
        return [with_locations(item, annotation, folder) for item in value]
    if isinstance(value, dict):
        kind = nested_settings(annotation)
        return {k: with_locations(v, annotation_of(kind, (k,)), folder) for k, v in value.items()}
    locator = locator_of(annotation)
    return locator.locate(value, folder) if locator and isinstance(value, str) else value
