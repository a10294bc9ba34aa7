"""Parquet files and Arrow batches, as the JSON values that they were made from."""

import datetime
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError, first_line
from espalier.base.files import replacing, writing
from espalier.data import limits
from espalier.data.table import RawRow, name_columns

BATCH_ROWS = 1024
_PANDAS_INDEX = "__index_level_"


def read_parquet(path: Path, source: str) -> Iterator[RawRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batch_rows = _check_metadata(file.metadata, source)
            yield from read_batches(file.iter_batches(batch_rows), source)
    except (pyarrow.ArrowException, OSError) as error:
        reason = first_line(error)
        raise InputError(
            f"{source} cannot be read as Parquet ({reason}). Export or download it again."
        ) from None


def write_parquet(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    import pyarrow
    import pyarrow.parquet

    names = dict.fromkeys(name for row in rows for name in row)
    try:
        table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                pyarrow.parquet.write_table(table, temporary)
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InputError(f"The rows do not fit in {path} ({error}). Give each column one type.") from None


def _check_metadata(metadata: Any, source: str) -> int:
    """Refuse a file that would unpack past the limits, and say how many rows to unpack at a time."""
    limits.check_num_rows(source, metadata.num_rows)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    sizes = [max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks]
    limits.check_size(f"{source}, unpacked,", sum(sizes))
    # A value that is stored once may stand in every row of a batch.
    return min(BATCH_ROWS, limits.MAX_FILE_BYTES // max(sum(sizes), 1))


def read_batches(batches: Iterable[Any], source: str) -> Iterator[RawRow]:
    num_rows = num_bytes = 0
    for batch in batches:
        num_bytes += batch.nbytes
        limits.check_size(f"{source}, unpacked,", num_bytes)
        name_columns(source, batch.schema.names)
        kinds = {field.name: field.type for field in batch.schema if not field.name.startswith(_PANDAS_INDEX)}
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{source}: a value cannot be read ({error}). Store its column as text."
            ) from None
        for row in rows:
            num_rows += 1
            place = f"{source}, row {num_rows}"
            yield place, {name: _plain(row[name], kind, place, name, 1) for name, kind in kinds.items()}


def _plain(value: Any, kind: Any, place: str, column: str, depth: int) -> Any:
    def inner(part: Any, part_kind: Any) -> Any:
        if depth > limits.MAX_NESTING:
            raise limits.too_deep(place)
        return _plain(part, part_kind, place, column, depth + 1)

    kind_name = getattr(kind, "extension_name", None)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        # A struct has every key that any row uses, and null where this row had none.
        fields = {field.name: inner(value[field.name], field.type) for field in kind}
        return {name: part for name, part in fields.items() if part is not None}
    if isinstance(value, list) and hasattr(kind, "key_type"):
        return {str(key): inner(part, kind.item_type) for key, part in value}
    if isinstance(value, list):
        return [inner(part, kind.value_type) for part in value]
    try:
        return json.loads(value) if kind_name == "arrow.json" and value is not None else _scalar(value)
    except RecursionError:
        raise limits.too_deep(place) from None
    except ValueError:
        raise InputError(f"{place}: the column {column} holds data that is not text. Remove it.") from None


def _scalar(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
