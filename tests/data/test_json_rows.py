import json

import pytest

from espalier.base.errors import InputError
from espalier.data import read_rows

ROWS = [{"prompt": "Un café?\u2028Oui.", "answer": 5}, {"prompt": "Two\nlines", "answer": [1, {"Key": None}]}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.jsonl", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return [row.values for row in read_rows(str(tmp_path / name))]

    return read


VARIANTS = {
    "lines": LINES,
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "windows line ends": LINES.replace("\n", "\r\n"),
    "empty lines": "\n" + LINES.replace("\n", "\n \n"),
    "commas between lines": LINES.replace("\n", ",\n"),
    "comments between rows": "// Exported today\n" + LINES.replace("\n", "\n# checked\n"),
    "joined files with marks": "\ufeff" + LINES.replace("\n", "\n\ufeff"),
    "letter case": LINES.replace('"prompt"', '"Prompt "'),
    "markdown fence": f"```json\n{LINES}```",
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_rows(read, variant, name):
    assert read(VARIANTS[variant], name) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_an_encoding_gives_the_clean_rows(read, encoding):
    assert read(LINES, encoding=encoding) == ROWS


@pytest.mark.parametrize(
    "document",
    [
        {"train": ROWS},
        {"version": 1, "data": ROWS},
        COLUMNS,
        {name: dict(enumerate(values)) for name, values in COLUMNS.items()},
        {"columns": list(COLUMNS), "index": [0, 1], "data": [list(row.values()) for row in ROWS]},
    ],
)
def test_one_object_may_hold_all_the_rows(read, document):
    assert read(json.dumps(document), "a.json") == ROWS


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_one_conversation_is_one_row(read, name):
    row = {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]}
    assert read(json.dumps(row), name) == [row]


def test_null_and_nan_are_missing_values(read):
    assert read('{"prompt": "a", "answer": null, "score": NaN}') == [{"prompt": "a"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "a"', "not valid JSON .* Check the quotes"),
        ("{'prompt': 'a'}", "not valid JSON"),
        ('"a"', "not a JSON object. Write it as"),
        ('{"prompt": "a", "prompt": "b"}', "appears twice"),
        ('{"prompt": "a", "PROMPT": "b"}', "the same name"),
        ('{"prompt": "\\ud83d"}', "half of a character"),
        ('{"prompt": 1e999}', "not finite"),
        pytest.param('{"prompt": ' + "1" * 5000 + "}", "too many digits", id="long number"),
    ],
)
def test_a_malformed_row_is_refused_with_its_line_and_a_fix(read, row, message):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 4: .*{message}"):
        read(f"{LINES}\n{row}\n{LINES}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(ROWS)[:-1], "ends inside the array"),
        (json.dumps(ROWS) * 2, "more follows the array"),
        (json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows: train, test"),
        ('{"prompt": ["a", "b"], "answer": [1]}', "differ in length"),
        ('{"columns": ["prompt"], "data": [["a", 1]]}', "does not fit the columns"),
        ("[]", "has no rows"),
    ],
)
def test_no_part_of_a_document_is_dropped(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "a.json")


@pytest.mark.parametrize(
    ("name", "num_rows"),
    [("gsm8k/test.jsonl", 1319), ("math500/math300.jsonl", 300), ("mbpp/sanitized-mbpp.json", 427)],
)
def test_public_files_are_read_whole(test_data, name, num_rows):
    text = (test_data / name).read_text(encoding="utf-8")
    expected = json.loads(text) if name.endswith(".json") else list(map(json.loads, text.strip().split("\n")))
    assert len(expected) == num_rows
    assert [row.values for row in read_rows(str(test_data / name))] == expected
