"""Traces as Parquet: a row for each decision, with only the part of its context that is new."""

import functools
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from espalier.base.errors import InputError, first_line
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens

_LARGE_SET = 64
_OPTIONAL = ("untrained", "notes", "part", "state")
_IDS = pa.list_(pa.int32())
_NUMBERS = pa.map_(pa.string(), pa.float64())
_PLAIN = {
    "id": pa.string(),
    "parent": pa.string(),
    "group": pa.int32(),
    "problem": pa.string(),
    "part": pa.string(),
    "turn": pa.int32(),
    "role": pa.string(),
    "state": pa.string(),
    "policy": pa.string(),
    "text": pa.string(),
    "tokens": _IDS,
    "logprobs": pa.list_(pa.float32()),
    "entropy": pa.float64(),
    "routing": pa.binary(),
    "truncated": pa.bool_(),
    "ending": pa.string(),
    "error": pa.string(),
    "success": pa.bool_(),
    "untrained": pa.string(),
}
SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        **_PLAIN,
        "allowed": pa.list_(_IDS),
        "reward": pa.float64(),
        "rewards": _NUMBERS,
        "metrics": _NUMBERS,
        "advantage": pa.float64(),
        "versions": pa.list_(pa.struct({"start": pa.int32(), "version": pa.int64()})),
        "messages": pa.string(),
        "notes": pa.string(),
        "context_source": pa.string(),
        "context_shared": pa.int32(),
        "context_tail": _IDS,
    }
)
_CONTENT = ("text", "tokens", "logprobs", "routing", "allowed", "messages", "context_shared", "context_tail")
_CONTENT_SCHEMA = pa.schema([*map(SCHEMA.field, _CONTENT), ("source_row", pa.int32())])
_ROW_GROUP_BYTES = 2**25


def write_trees(
    path: Path, trees: Sequence[Tree], step: int = 0, advantages: Mapping[str, float] | None = None
) -> None:
    """A context is the first `context_shared` ids of row `context_source`, then `context_tail`.

    The ids of a row are its context followed by its tokens.
    """
    write_columns(path, outline_columns(trees, step, advantages or {}), map(content_columns, trees))


def outline_columns(trees: Sequence[Tree], step: int, advantages: Mapping[str, float]) -> pa.Table:
    """All but tokens and text, which is what a cluster's driver knows."""
    decisions = [decision for tree in trees for decision in tree.decisions]
    columns = {name: [getattr(d, name) for d in decisions] for name in _PLAIN if name not in _CONTENT} | {
        "step": [step] * len(decisions),
        "reward": [None if d.rewards is None else sum(d.rewards.values()) for d in decisions],
        "rewards": [None if d.rewards is None else list(d.rewards.items()) for d in decisions],
        "metrics": [list(d.metrics.items()) for d in decisions],
        "advantage": [advantages.get(d.id) for d in decisions],
        "versions": [list(map(tuple, d.versions)) for d in decisions],
        "notes": [json.dumps(d.notes, default=str) if d.notes else None for d in decisions],
    }
    return pa.table(columns, pa.schema(map(SCHEMA.field, columns)))


def content_columns(tree: Tree) -> pa.Table:
    """A context's source is a row's number here, as ids change when the tree takes its place in a batch."""
    decisions, holders, packed = tree.decisions, dict[Tokens, Decision](), dict[int, list[int]]()
    by_id, numbers = {d.id: d for d in decisions}, {d: number for number, d in enumerate(decisions)}
    splits = [_split_context(d, by_id.get(d.parent or ""), holders) for d in decisions]
    columns = {name: [getattr(d, name) for d in decisions] for name in _PLAIN if name in _CONTENT} | {
        "allowed": [d.allowed and [_packed(ids, packed) for ids in d.allowed] for d in decisions],
        "messages": [json.dumps(d.messages, ensure_ascii=False, default=str) for d in decisions],
        "source_row": [source and numbers[source] for source, _, _ in splits],
        "context_shared": [shared for _, shared, _ in splits],
        "context_tail": [tail for _, _, tail in splits],
    }
    return pa.table(columns, _CONTENT_SCHEMA)


def write_columns(path: Path, outline: pa.Table, contents: Iterable[pa.Table]) -> None:
    """`contents` has a table for each tree of the outline. Only a few are in memory at once."""
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
        waiting, size = list[pa.Table](), 0
        for table in _joined(outline, contents):
            waiting.append(table)
            if (size := size + table.nbytes) > _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, size = [], 0
        if waiting:
            writer.write_table(pa.concat_tables(waiting))


def _joined(outline: pa.Table, contents: Iterable[pa.Table]) -> Iterator[pa.Table]:
    start = 0
    for content in contents:
        own, start = outline.slice(start, len(content)), start + len(content)
        columns = {name: table[name] for table in (own, content) for name in table.column_names}
        yield pa.table(columns | {"context_source": own["id"].take(content["source_row"])}, SCHEMA)


def _packed(ids: Sequence[int], known: dict[int, list[int]]) -> Sequence[int]:
    """In a large set, `a, -b` stands for the ids from a to b. Many tokens share one such set."""
    if len(ids) <= _LARGE_SET:
        return list(ids)
    if id(ids) not in known:
        runs = np.split(values := np.asarray(ids), np.flatnonzero(np.diff(values) != 1) + 1)
        known[id(ids)] = [int(n) for run in runs for n in ((run[0], -run[-1]) if len(run) > 1 else run)]
    return known[id(ids)]


@functools.lru_cache(maxsize=256)
def _unpacked(packed: tuple[int, ...]) -> Sequence[int]:
    ids = array("i")
    for number in packed:
        ids.extend(range(ids[-1] + 1, 1 - number) if number < 0 else [number])
    return ids


def _split_context(
    decision: Decision, parent: Decision | None, holders: dict[Tokens, Decision]
) -> tuple[Decision | None, int, list[int]]:
    """Its source, the ids that it shares, and its tail. `holders` has a row for each sequence met so far."""
    source, shared, tails = None, 0, []
    for link in decision.context.links():
        if link in holders:
            source, shared = holders[link], len(link)
            break
        holders[link] = decision
        if parent is not None and link.parent is parent.context and link.tail == tuple(parent.tokens):
            source, shared = parent, len(link)
            break
        tails.append(link.tail)
    return source, shared, [token for tail in reversed(tails) for token in tail]


def read_trees(path: str | Path, *, group: int | None = None) -> list[Tree]:
    """The trees in one file of a run's `traces` folder, or only that of one group."""
    try:
        rows = _read(path, _columns(path), group)
    except (OSError, pa.ArrowException) as error:
        reason = first_line(error)
        raise InputError(f"{path} is not a trace ({reason}). Name a file in a run's traces folder.") from None
    sequences: dict[str, Tokens] = {}
    decisions = []
    for row in rows:
        source = row["context_source"]
        context = _prefix(sequences[source], row["context_shared"]) if source else None
        if context is None or row["context_tail"]:
            context = Tokens(row["context_tail"], context)
        sequences[row["id"]] = context.extend(row["tokens"])
        decisions.append(
            Decision(
                **{name: row[name] for name in _PLAIN if name in row},
                context=context,
                allowed=row["allowed"]
                and [_unpacked(tuple(ids)) if min(ids) < 0 else ids for ids in row["allowed"]],
                rewards=None if row["rewards"] is None else dict(row["rewards"]),
                metrics=dict(row["metrics"]),
                versions=[(span["start"], span["version"]) for span in row["versions"]],
                messages=json.loads(row["messages"]),
                notes=json.loads(row.get("notes") or "{}"),
            )
        )
    return [Tree(group) for _, group in groupby(decisions, key=lambda decision: decision.group)]


def read_advantages(path: str | Path, group: int) -> dict[str, float]:
    """By id, of the decisions that were given one."""
    rows = _read(path, ["id", "advantage"], group)
    return {row["id"]: row["advantage"] for row in rows if row["advantage"] is not None}


def _read(path: str | Path, columns: list[str], group: int | None) -> list[dict[str, Any]]:
    filters = None if group is None else [("group", "=", group)]
    return list(pq.read_table(path, columns=columns, filters=filters).to_pylist())


def _columns(path: str | Path) -> list[str]:
    stored = pq.read_schema(path).names
    return [name for name in SCHEMA.names if name in stored or name not in _OPTIONAL]


def _prefix(sequence: Tokens, length: int) -> Tokens:
    link = next(link for link in sequence.links() if len(link) - len(link.tail) < length or not link.parent)
    return link if len(link) == length else Tokens(link.tail[: length - len(link)], link.parent)
