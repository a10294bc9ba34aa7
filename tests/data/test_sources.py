import datetime
import json
import sys
import time

import pyarrow
import pyarrow.parquet
import pytest

from espalier.base.errors import InputError
from espalier.data import limits, read_rows

ROWS = [{"prompt": "One?", "info": {"city": "Oslo"}}, {"prompt": "Two?", "info": {"sku": 7}}]


def values(source):
    return [row.values for row in read_rows(str(source))]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("\n".join(",".join(cells) for cells in [rows[0], *(row.values() for row in rows)]))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_parquet_adds_no_nulls_to_nested_values(tmp_path):
    assert values(write(tmp_path / "a.parquet", ROWS)) == ROWS


def test_parquet_types_become_json_values(tmp_path):
    columns = {
        "Prompt": pyarrow.array(["a"]).dictionary_encode(),
        "raw": [b"text"],
        "day": [datetime.date(2020, 1, 2)],
        "counts": pyarrow.array([[("x", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "score": [float("nan")],
        "__index_level_0__": [9],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (row,) = read_rows(str(tmp_path / "a.parquet"))
    assert row.values == {"prompt": "a", "raw": "text", "day": "2020-01-02", "counts": {"x": 1}}
    assert row.place.endswith("a.parquet, row 1")


def test_binary_data_in_parquet_is_refused(tmp_path):
    with pytest.raises(InputError, match="row 2: the column image holds data that is not text"):
        values(write(tmp_path / "a.parquet", [{"image": b""}, {"image": b"\x89PNG"}]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.parquet", "cannot be read as Parquet"),
        ("a.xlsx", "Save its sheet as CSV"),
        ("a.jsonl.gz", "Unpack it"),
        ("a.doc", "Name it .jsonl"),
    ],
)
def test_another_format_is_refused_with_a_fix(tmp_path, name, message):
    (tmp_path / name).write_text("prompt\nOne?\n")
    with pytest.raises(InputError, match=message):
        values(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/trian.jsonl", "Did you mean train.jsonl"),
        ("data", "is a folder"),
        ("owner/name", "write hf:owner/name"),
        ("https://example.invalid/a.csv", "Download the file"),
        ("hf:name", "Write hf:owner/name"),
    ],
)
def test_a_wrong_name_is_refused_with_a_fix(tmp_path, monkeypatch, source, message):
    write(tmp_path / "data/train.jsonl", ROWS)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        values(source)


FORMATS = ["a.jsonl", "a.csv", "a.parquet"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_large_file_is_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 512 MiB"):
        values(tmp_path / name)


def test_parquet_is_held_to_the_limit_when_unpacked(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", [{"prompt": "x" * 10_000}] * 1000)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    assert path.stat().st_size < 100_000
    with pytest.raises(InputError, match="unpacked, holds more than"):
        values(path)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("at", [0, 1])
def test_a_long_row_is_refused(tmp_path, name, at):
    rows = [{"prompt": "One?", "answer": "1"}] * at
    assert len(values(write(tmp_path / name, [*rows, {"prompt": "x" * 200_000, "answer": "1"}]))) == at + 1
    write(tmp_path / name, [*rows, {"prompt": "x" * limits.MAX_ROW_CHARACTERS, "answer": "1"}])
    with pytest.raises(InputError, match=r"(line|row) \d: the row is longer than the limit of 4,000,000"):
        values(tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
def test_too_many_rows_or_columns_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    assert len(values(write(tmp_path / name, [{"prompt": "One?"}] * 3))) == 3
    with pytest.raises(InputError, match="limit of 3 rows"):
        values(write(tmp_path / name, [{"prompt": "One?"}] * 4))
    with pytest.raises(InputError, match="limit of 1,000 columns"):
        values(write(tmp_path / name, [{f"c{n}": "1" for n in range(limits.MAX_COLUMNS + 1)}]))


def test_too_many_json_lines_are_refused_before_any_is_read(tmp_path):
    (tmp_path / "a.jsonl").write_text("{bad}\n" * (limits.MAX_ROWS + 10))
    with pytest.raises(InputError, match="limit of 2,000,000 rows"):
        values(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"a": 1, "A": 1}, {"a": [{}, {}]}, {"a": 1}, {"a": 1}]'),
        ("a.json", '{"data": [{"a": 1, "A": 1}, {"a": 1}, {"a": 1}, {"a": 1}]}'),
        ("a.csv", "prompt,answer\n1,2\n1,2\n1,2,3\n1,2\n"),
    ],
)
def test_too_many_rows_are_refused_before_a_faulty_one_is_reached(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="limit of 3 rows"):
        values(tmp_path / name)
    (tmp_path / "b.json").write_text('[{"a": [{}, {}, {}]}, {"a": "}, {"}, {"a": 1}]')
    assert len(values(tmp_path / "b.json")) == 3


def test_blank_lines_and_lines_inside_cells_are_not_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    (tmp_path / "a.csv").write_text("Quiz 1\n\nprompt,answer\n" + '"a\n""b""\nc","1\n2"\n,\n\n' * 3)
    assert len(values(tmp_path / "a.csv")) == 3


def test_deep_nesting_is_refused(tmp_path):
    def read(depth):
        (tmp_path / "a.jsonl").write_text('{"a": ' + "[" * depth + "]" * depth + "}")
        return values(tmp_path / "a.jsonl")

    assert read(limits.MAX_NESTING)
    for depth in (limits.MAX_NESTING + 1, 100_000):
        with pytest.raises(InputError, match="line 1: values are nested deeper than the limit of 32"):
            read(depth)


@pytest.mark.parametrize("filler", ["\n", ",\n", ",", '"', '"",', "x"])
def test_a_degenerate_file_is_refused_quickly(tmp_path, filler):
    (tmp_path / "a.csv").write_text("prompt,answer\n" + filler * 50_000)
    start = time.process_time()
    with pytest.raises(InputError):
        values(tmp_path / "a.csv")
    assert time.process_time() - start < 5


CARD = """---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: main/train.parquet}
  - {split: test, path: main/test.parquet}
- config_name: hard
  data_files:
  - {split: train, path: hard/train.parquet}
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local copy of a data set, which `datasets` takes before it asks the hub."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "me/quiz"
    write(folder / "main/train.parquet", ROWS)
    write(folder / "main/test.parquet", ROWS[::-1])
    write(folder / "hard/train.parquet", [{"Prompt": "Three?"}])
    (folder / "README.md").write_text(CARD)


@pytest.mark.usefixtures("hub")
def test_a_hub_name_picks_the_config_and_the_split():
    assert values("hf:me/quiz") == ROWS
    assert values("hf:me/quiz:test") == values("hf:me/quiz/main:test") == ROWS[::-1]
    assert values("hf:me/quiz:train[:1]") == ROWS[:1]
    assert values("hf:me/quiz/hard") == [{"prompt": "Three?"}]


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(("source", "known"), [("hf:me/quiz:dev", "test"), ("hf:me/quiz/easy", "hard")])
def test_an_unknown_split_or_config_lists_the_known_ones(source, known):
    with pytest.raises(InputError, match=f"could not be loaded: .*{known}"):
        values(source)


def test_the_hub_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        values("hf:me/quiz")
