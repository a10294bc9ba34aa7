"""A stored tree as the page shows it: each decision with its credit, and its reply token by token."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from espalier.base.errors import InputError
from espalier.base.secrets import scrub
from espalier.credit.shares import values
from espalier.rundir.checkpoints import ROLES
from espalier.trace.notes import TRAINED
from espalier.trace.record import Decision, Tree
from espalier.trace.store import read_advantages, read_trees
from espalier.view.notes import shown_notes
from espalier.view.stage import Stage, Trace
from espalier.view.transcripts import turns_of

_PLAIN = (
    "id",
    "parent",
    "part",
    "turn",
    "role",
    "state",
    "text",
    "ending",
    "success",
    "rewards",
    "metrics",
    "truncated",
)
_MARKS = {
    "side": "it is a side call",
    "undelivered": "it never reached the agent",
    "opponent": "the model played its opponent",
}


def stored_tree(trace: Trace, group: int) -> dict[str, Any]:
    if not (trees := read_trees(trace.path, group=group)):
        raise InputError(f"That step has no group {group}.")
    credit, was_updated = read_advantages(trace.path, group), trace.row.get("updates") != 0
    decisions = describe(trace.stage, trees[0], credit, was_updated=was_updated)
    return {"stamp": str(trace.path.stat().st_mtime_ns), "decisions": decisions}


def describe(
    stage: Stage, tree: Tree, credit: Mapping[str, float], *, was_updated: bool = False
) -> list[dict[str, Any]]:
    expected, turns, masks_cut = values(tree), turns_of(tree), bool(stage.settings.get("loss.mask_truncated"))
    tokenizers = {name: _tokenizer(stage, name) for name in {decision.policy for decision in tree.decisions}}
    nodes = []
    for decision in tree.decisions:
        notes = shown_notes(decision, stage)
        trained = notes.pop(TRAINED, None) or _trained(
            decision, decision.id in credit, masks_cut, was_updated
        )
        pieces, drawn = _pieces(tokenizers[decision.policy], decision.tokens), set(decision.drawn)
        logprobs: Sequence[float | None] = decision.logprobs or [None] * len(pieces)
        nodes.append(
            {name: getattr(decision, name) for name in _PLAIN}
            | turns[decision.id]
            | {
                "notes": notes,
                "error": decision.error and scrub(decision.error),
                "credit": credit.get(decision.id),
                "value": expected.get(decision.id),
                "trained": trained,
                "context_tokens": len(decision.context),
                "tokens": [
                    [piece, logprob, trained == "yes" and position in drawn]
                    for position, (piece, logprob) in enumerate(zip(pieces, logprobs, strict=True))
                ],
            }
        )
    return nodes


def _trained(decision: Decision, has_credit: bool, masks_cut: bool, was_updated: bool) -> str:
    reasons = {
        _MARKS.get(mark := decision.untrained or "", f"it is marked {mark}"): bool(mark),
        "no model drew it": not decision.drawn,
        "it got no credit": not has_credit,
        "it was cut off": masks_cut and decision.truncated,
        "its step made no update": not was_updated,
    }
    return next((f"no: {reason}" for reason, applies in reasons.items() if applies), "yes")


def _pieces(tokenizer: Tokenizer | None, ids: Sequence[int]) -> list[str]:
    """A character that takes several tokens appears with the last."""
    if tokenizer is None:
        return [f"‹{id}›" for id in ids]  # noqa: RUF001
    stream = DecodeStream(skip_special_tokens=False)
    try:
        return [stream.step(tokenizer, id) or "" for id in ids]
    except Exception:  # tokenizers raises nothing narrower, when a token rewrites the text before it
        return [tokenizer.decode([id], skip_special_tokens=False) for id in ids]


def _tokenizer(stage: Stage, policy: str) -> Tokenizer | None:
    """A checkpoint's. Before there is one, or for a frozen role with a model of its own, that model's."""
    from huggingface_hub import try_to_load_from_cache

    checkpoints, own = stage.directory.checkpoints, stage.settings.get(f"team.roles.{policy}.model")
    for folder in map(checkpoints.path, checkpoints.steps()):
        for path in (folder / ROLES / policy, *[folder] * (own is None)):
            if stage.holds(path / "tokenizer.json"):
                return _read_tokenizer(path / "tokenizer.json")
    name = str(own or stage.settings.get("model.name"))
    if Path(name).is_absolute():
        return _read_tokenizer(Path(name, "tokenizer.json"))
    try:
        cached = try_to_load_from_cache(name, "tokenizer.json", revision=stage.settings.get("model.revision"))
    except ValueError:
        return None
    return _read_tokenizer(Path(cached)) if isinstance(cached, str) else None


@functools.lru_cache(maxsize=4)
def _read_tokenizer(path: Path) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(path))
    except Exception:
        return None
