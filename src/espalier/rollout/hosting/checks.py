"""What an environment returns, checked and made plain, so that nothing later can trip over it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from espalier.base.calls import Failure
from espalier.base.errors import valid_text
from espalier.base.keys import identity
from espalier.envs.protocol import Observation, Outcome

LARGEST_REWARD = 1e12
"""The square of a gradient from a larger one would overflow in fp32."""
_LARGEST_METRIC = 1e100


def checked(method: str, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """The result of an `Env` method. `name` is what messages call it."""
    match method, result:
        case "reset", _:
            return _observation(result, name)
        case ("close" | "restore", _) | ("cut_short" | "score_group" | "scripted" | "picture", None):
            return None
        case "step" | "cut_short" | "run", _:
            return _outcome(result, name)
        case "score_group", _:
            if not hasattr(result, "__len__") or len(result) != len(arguments[1]):
                raise Failure("error", f"{name} must give one reward for each episode")
            return [_reward(reward, name) for reward in result]
        case "scripted" | "picture", _:
            return valid_text(str(result))
    return result


def _outcome(outcome: object, name: str) -> Outcome:
    if not isinstance(outcome, Outcome):
        raise _wrong_type(name, outcome, "an espalier.Outcome")
    metrics = _numbers(outcome.metrics, "metrics")
    return Outcome(
        _reward(outcome.reward, name),
        None if outcome.observation is None else _observation(outcome.observation, name),
        None if outcome.success is None else bool(outcome.success),
        {key: value for key, value in metrics.items() if abs(value) < _LARGEST_METRIC},
        valid_text(str(outcome.feedback or "")),
        _texts(outcome.results, name),
    )


def _texts(results: object, name: str) -> tuple[str, ...]:
    if isinstance(results, str) or not isinstance(results, Sequence):
        raise _wrong_type(name, results, "a list of strings as results")
    return tuple(valid_text(str(result)) for result in results)


def _reward(reward: Any, name: str) -> float | dict[str, float] | None:
    named = reward if isinstance(reward, Mapping) else {"reward": reward}
    if any(value is None for value in named.values()):
        return None
    parts = _numbers(named, "reward")
    for part, value in parts.items():
        if math.isnan(value) or abs(value) > LARGEST_REWARD:
            what = f"The reward {part}" if part != "reward" else f"The reward of {name}"
            raise Failure(
                "error", f"{what} is {value:g}, but must be a number within {LARGEST_REWARD:g} of 0"
            )
    return parts if named is reward else parts["reward"]


def _numbers(values: Mapping[str, Any], what: str) -> dict[str, float]:
    try:
        return {valid_text(str(key)): float(value) for key, value in values.items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise Failure("error", f"The {what} {repr(values)[:80]} is not made of numbers") from None


def _observation(seen: object, name: str) -> Observation:
    if not isinstance(seen, Observation):
        raise _wrong_type(name, seen, "an espalier.Observation")
    messages, choices = seen.messages, seen.choices
    if not isinstance(messages, str) and not (
        isinstance(messages, Sequence) and all(isinstance(m, Mapping) and "role" in m for m in messages)
    ):
        raise _wrong_type(name, messages, "a string or a list of messages with role and content")
    if choices is not None and (isinstance(choices, str) or not choices or {*map(type, choices)} != {str}):
        raise _wrong_type(name, choices, "a list of one or more strings as choices")
    if not isinstance(seen.prefill, str):
        raise _wrong_type(name, seen.prefill, "a string as the prefill")
    return Observation(
        _plain(messages),
        choices and [valid_text(choice) for choice in choices],
        valid_text(seen.prefill),
        _plain(seen.tools),
        seen.legal_tools and [str(tool) for tool in seen.legal_tools],
        seen.fields,
        bool(seen.is_whole),
        bool(seen.is_opponents),
        None if seen.state is None else _key(seen.state, name),
    )


def _key(state: Any, name: str) -> str:
    try:
        return identity(state)
    except (TypeError, ValueError):
        raise _wrong_type(name, state, "a JSON-like state, with only strings as keys") from None


def _plain(value: Any) -> Any:
    """A copy in JSON's types."""
    if isinstance(value, str):
        return valid_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {valid_text(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item) for item in value]
    return valid_text(str(value))


def _wrong_type(name: str, found: object, expected: str) -> Failure:
    return Failure("error", f"{name} gave {repr(found)[:80]}, but must give {expected}")
