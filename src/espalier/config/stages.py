"""The `stages` section: a curriculum, in which each stage is the config with some changes."""

import re
from collections.abc import Sequence

from espalier.base.errors import InputError, suggest
from espalier.config.files import Key
from espalier.config.layers import Layer


def stage_names(layers: Sequence[Layer]) -> list[str]:
    """In the order written. `stages=null` removes them all, and `stages.NAME=null` one."""
    names: dict[str, None] = {}
    written = {str(key[1]) for layer in layers[:-1] for key in layer if key[0] == "stages" and key[1:]}
    for key in (key for key in layers[-1] if key[0] == "stages" and key[1:]):
        if written and str(key[1]) not in written:
            raise InputError(f"There is no stage {key[1]}. {suggest(str(key[1]), written)}")
    for key, entry in (item for layer in layers for item in layer.items() if item[0][0] == "stages"):
        if len(key) > 2 or (len(key) == 2 and entry.value == {}):
            names[str(key[1])] = None
        elif entry.is_null:
            names = {name: None for name in names if key[1:] and name != str(key[1])}
        else:
            raise entry.error(
                "stages must give each stage a name and its changes, as in `warmup: {run.steps: 30}`."
            )
    if bad := [name for name in names if not re.fullmatch(r"\w[\w-]{0,63}", name)]:
        raise InputError(f"The stage {bad[0]!r} becomes a folder. Name it with letters, digits, - and _.")
    return list(names)


def with_stage(layers: Sequence[Layer], name: str | None = None) -> list[Layer]:
    """Each layer is followed by its own changes for the stage, which by default is the last."""
    name = name or next(reversed(stage_names(layers)), None)
    result: list[Layer] = []
    for layer in layers:
        changes = {
            _own(key): entry
            for key, entry in layer.items()
            if key[0] == "stages" and key[2:] and str(key[1]) == name
        }
        plain = {key: entry for key, entry in layer.items() if key[0] != "stages"}
        result += [plain | changes] if layer is layers[-1] else [plain, changes]
    return result


def _own(key: Key) -> Key:
    return (*str(key[2]).split("."), *key[3:])
