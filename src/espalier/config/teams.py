"""Turns `team.name` into the roles that it stands for, as a layer under all others."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from espalier.base.errors import InputError, suggest
from espalier.config.files import Entry, read_config_file, recipes
from espalier.config.layers import Layer, flatten

_NAME, _ROLES = ("team", "name"), ("team", "roles")


def with_team(layers: Sequence[Layer]) -> list[Layer]:
    """A layer that names another team also drops the roles of the layers under it."""
    result: list[Layer] = []
    named = Entry(None)
    for layer in map(_normal, layers):
        if (entry := layer.get(_NAME)) is not None and (entry.value != named.value or not entry.value):
            named = entry
            result = [{key: e for key, e in lower.items() if key[:2] != _ROLES} for lower in result]
        result.append(layer)
    if not named.value:
        return result
    entries = read_config_file(_find(named))
    return [_normal({key if key[0] == "team" else ("team", *key): e for key, e in entries.items()}), *result]


def _find(named: Entry) -> Path:
    name, known = str(named.value), recipes("teams")
    path = known.get(name) or (named.folder or Path()) / Path(name).expanduser()
    if path.is_file():
        return path
    advice = f"There is no file {path.absolute()}." if path.suffix else suggest(name, known)
    raise named.error(f"team.name={name} is not a team. {advice}")


def _normal(layer: Layer) -> Layer:
    """`team: a2` means `team.name`, and a list of roles becomes a key for each, which can be overridden."""
    result: Layer = {}
    for key, entry in layer.items():
        if key in (("team",), _NAME) and entry.value != {}:
            is_none = not entry.is_typed and entry.value.lower() in ("null", "none", "")
            result[_NAME] = replace(entry, value=None, is_typed=True) if is_none else entry
        elif key == _ROLES and isinstance(entry.value, list):
            roles = flatten(_by_name(entry), _ROLES)
            result |= {inner: replace(entry, value=found.value) for inner, found in roles}
        elif key != _ROLES or entry.value:
            result[key] = entry
    return result


def _by_name(entry: Entry) -> dict[str, dict[str, object]]:
    roles: dict[str, dict[str, object]] = {}
    place = entry.place or "team.roles"
    for number, role in enumerate(entry.value, 1):
        if not isinstance(role, dict) or "name" not in role:
            raise InputError(f"{place}: role {number} has no name. Start it with `- name: ...`.")
        if (name := str(role["name"])) in roles:
            raise InputError(f"{place}: two roles are named {name}. Rename one.")
        roles[name] = {key: value for key, value in role.items() if key != "name"}
    return roles
