"""Preparing and verifying data sets, from local copies in the hub's layout."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import espalier
from espalier import InputError
from espalier.data.manifest import BUILTIN, read_manifest, sha256

from support.teams import needs_sandbox, write_rows

COMMIT = "0123456789" * 4


def copy(mirror, source, configs):
    """A card that lists Parquet files by config and split, as `hf download --local-dir` leaves them."""
    folder, card = mirror / source, []
    for config, splits in configs.items():
        (folder / config).mkdir(parents=True, exist_ok=True)
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), folder / config / f"{split}-00000-of-00001.parquet")
        card.append(
            {"config_name": config, "data_files": [{"split": s, "path": f"{config}/{s}-*"} for s in splits]}
        )
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")
    (note := folder / ".cache/huggingface/download/README.md.metadata").parent.mkdir(
        parents=True, exist_ok=True
    )
    note.write_text(f"{COMMIT}\netag\n0\n")


def sums(start, count, problem="question", answer="answer"):
    return [{problem: f"What is {n} + 0?", answer: rf"\boxed{{{n}}}"} for n in range(start, start + count)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("ESPALIER_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def pinned(data, tmp_path):
    """A training set and a test set, prepared and pinned."""
    copy(tmp_path, "me/sums", {"default": {"train": sums(0, 4), "test": sums(3, 2)}})
    entries = [
        {
            "name": "train",
            "path": "train.jsonl",
            "use": "train",
            "split": "train",
            "subtract": ["test"],
            "rows": 3,
        },
        {"name": "test", "path": "test.jsonl", "rows": 2},
    ]
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump([{**entry, "source": "me/sums"} for entry in entries]))
    espalier.prepare_data(manifest=tmp_path / "mine.yaml", mirror=tmp_path, repin=True)
    return data


def edit(data, name, **changes):
    entries = yaml.safe_load((data / "manifest.yaml").read_text())
    (data / "manifest.yaml").write_text(
        yaml.safe_dump([e | changes if e["name"] == name else e for e in entries])
    )


def replace_rows(data, name, rows, **changes):
    """With a hash that is valid for them."""
    edit(data, name, sha256=sha256(write_rows(data / f"{name}.jsonl", rows)), **{"rows": len(rows)} | changes)


def test_prepared_data_verifies_and_is_read_by_name(pinned, command):
    assert command("data", "verify")[:2] == (0, "Verified: train, test.\n")
    assert command("data", "verify", "--manifest", pinned.parent / "mine.yaml")[0] == 0
    assert read_manifest(pinned / "manifest.yaml")["train"].revision == COMMIT
    assert [row.values for row in espalier.read_rows("prepared:train+test")] == sums(0, 5)
    assert command("data", "overlap", "prepared:train", "prepared:test")[:2] == (0, "")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda data: edit(data, "test", sha256=None), "test: its hash is unpinned"),
        (lambda data: edit(data, "test", sha256="0" * 64), "test.jsonl has the hash"),
        (lambda data: write_rows(data / "test.jsonl", sums(7, 2)), "test.jsonl has the hash"),
        (lambda data: edit(data, "test", revision="main"), "test: its revision is main, which can change"),
        (lambda data: edit(data, "test", rows=3), "test: it has 2 rows, and the manifest says 3"),
        (lambda data: (data / "test.jsonl").unlink(), "test.jsonl is missing"),
        (lambda data: (data / "test.jsonl").write_text("{"), "test: "),
        (
            lambda data: replace_rows(data, "test", [{"question": " ", "answer": "1"}]),
            "test: 1 rows have a blank",
        ),
        (
            lambda data: replace_rows(data, "test", [{"task_id": 2}], kind="code"),
            "blank problem or blank tests",
        ),
        (
            lambda data: replace_rows(data, "test", sums(0, 3)),
            "train: 3 of its problems are in the test set test",
        ),
        (
            lambda data: replace_rows(data, "train", [{"question": " What  is\n4 + 0?", "answer": "4"}]),
            "train: 1 of its problems are in the test set",
        ),
    ],
)
def test_verify_catches(pinned, command, fault, message):
    fault(pinned)
    status, _, error = command("data", "verify")
    assert (status, message in error) == (2, True), error


def test_unpinned_data_can_be_let_through_but_a_wrong_hash_cannot(pinned, command):
    edit(pinned, "test", sha256=None, revision=None)
    status, _, error = command("data", "verify", "--allow-unpinned")
    assert (status, "Warning: test: its hash is unpinned" in error) == (0, True)
    edit(pinned, "test", sha256="1" * 64)
    assert command("data", "verify", "--allow-unpinned")[0] == 2
    status, _, error = command("check", "gsm8k-cpu", "env.data=prepared:test")
    assert (status, "test: the hash of" in error) == (2, True)


def test_a_pin_changes_only_on_request(pinned, tmp_path):
    before = (pinned / "test.jsonl").read_text()
    edit(pinned, "test", sha256="1" * 64)
    copy(tmp_path / "newer", "me/sums", {"default": {"test": sums(8, 2)}})
    with pytest.raises(InputError, match=r"test: the rows have the hash .* add --repin"):
        espalier.prepare_data(["test"], mirror=tmp_path / "newer")
    assert (pinned / "test.jsonl").read_text() == before
    espalier.prepare_data(["test"], mirror=tmp_path / "newer", repin=True)
    assert espalier.verify_data() == ["train", "test"]
    assert espalier.prepare_data(mirror=tmp_path / "absent")  # what matches its pin is not fetched again


def test_a_missing_split_is_never_replaced_by_another(data, tmp_path):
    copy(tmp_path, "weitianwen/cmath", {"default": {"validation": sums(0, 1098)}})
    with pytest.raises(InputError, match=r"cmath \(weitianwen/cmath, split test\) could not be loaded"):
        espalier.prepare_data(["cmath"], mirror=tmp_path)
    assert not data.exists()


def test_a_math_mirror_that_holds_the_test_problems_is_caught(data, tmp_path, command):
    subjects = read_manifest(BUILTIN)["math-train"].configs
    everything = sums(0, 12_500, "problem", "solution")
    copy(
        tmp_path,
        "EleutherAI/hendrycks_math",
        {s: {"train": everything[i::7]} for i, s in enumerate(subjects)},
    )
    status, _, error = command("data", "prepare", "math-train", "--mirror", tmp_path)
    assert (status, "gave 12500 rows, and the manifest says 7500" in error) == (2, True)
    write_rows(data / "math/train.jsonl", sums(0, 12_500))
    write_rows(data / "math500/test.jsonl", sums(12_000, 500))
    status, _, error = command("data", "verify", "math-train", "--allow-unpinned")
    assert (
        status,
        "it has 12500 rows" in error,
        "500 of its problems are in the test set math500" in error,
    ) == (2, True, True)


def test_the_builtin_sets_are_prepared_in_their_own_columns(data, tmp_path):
    cmath = {"validation": sums(0, 600, answer="golden"), "test": sums(597, 1098, answer="golden")}
    copy(tmp_path, "weitianwen/cmath", {"default": cmath})
    copy(tmp_path, "math-ai/aime24", {"default": {"test": sums(5000, 30, "problem", "solution")}})
    olympiad = [
        {"question": f"Roots {n}?", "solution": ["Long."], "final_answer": ["$1$", "$2$"]} for n in range(674)
    ]
    copy(tmp_path, "math-ai/olympiadbench", {"default": {"test": olympiad}})
    names = ["cmath-train", "cmath", "aime24", "olympiad"]
    espalier.prepare_data(names, mirror=tmp_path, repin=True)
    assert espalier.verify_data(names) == names
    for name, reply in (("cmath-train", "0"), ("aime24", "5000"), ("olympiad", r"\boxed{2, 1}")):
        assert (
            espalier.play("math", [f"env.data=prepared:{name}"], reply=lambda _, reply=reply: reply)[0].reward
            == 1
        )


@needs_sandbox
def test_mbpp_loses_the_tasks_that_mbpp_plus_rewords(data, tmp_path):
    def tasks(numbers, column, words):
        return [{"task_id": n, column: f"{words} {n}.", "test_list": ["assert f() == 1"]} for n in numbers]

    train, test = tasks(range(601, 611), "text", "Do"), tasks(range(11, 511), "text", "Do")
    train[0]["text"] = test[0]["text"]
    plus = [
        {**task, "test": "assert f() is not True"} for task in tasks(range(608, 986), "prompt", "Please do")
    ]
    copy(tmp_path, "google-research-datasets/mbpp", {"full": {"train": train, "test": test}})
    copy(tmp_path, "evalplus/mbppplus", {"default": {"test": plus}})
    assert espalier.prepare_data(["mbpp-train", "mbpp-plus"], mirror=tmp_path, repin=True)[0]["rows"] == 6
    assert (
        espalier.play("code", ["env.data=prepared:mbpp-plus"], reply=lambda _: "f = lambda: True")[0].reward
        == 0
    )
    copy(tmp_path / "blank", "evalplus/mbppplus", {"default": {"test": [{"task_id": n} for n in range(378)]}})
    with pytest.raises(InputError, match="the question is blank or missing"):
        espalier.prepare_data(["mbpp-plus"], mirror=tmp_path / "blank", repin=True)


def test_public_files_as_sources(data, tmp_path, test_data):
    entries = [
        {
            "name": split,
            "path": f"{split}.jsonl",
            "use": split,
            "source": str(test_data / f"gsm8k/{split}.jsonl"),
            "rows": rows,
        }
        for split, rows in (("train", 7473), ("test", 1319))
    ]
    (tmp_path / "mine.yaml").write_text(json.dumps(entries))
    espalier.prepare_data(manifest=tmp_path / "mine.yaml", repin=True)
    assert espalier.verify_data() == ["train", "test"]


def test_a_dry_run_shows_that_nothing_is_pinned(data, command):
    status, output, _ = command("data", "prepare", "--dry-run")
    assert (status, output.count("revision unpinned, sha256 unpinned"), data.exists()) == (0, 14, False)
    assert output.endswith("14 data sets\n")
    assert "Run `espalier data prepare math-train`" in command("check", "teams-main")[2]


def test_overlap_exits_0_1_or_2(command, tmp_path):
    train, clean, dirty = (write_rows(tmp_path / f"{start}.jsonl", sums(start, 3)) for start in (0, 3, 2))
    assert command("data", "overlap", train, clean)[0] == 0
    status, output, _ = command("data", "overlap", train, clean, dirty)
    assert (status, json.loads(output)["problem"]) == (1, "What is 2 + 0?")
    for unreadable in (write_rows(tmp_path / "other.jsonl", [{"id": 1}]), Path("absent.jsonl")):
        assert command("data", "overlap", train, unreadable)[0] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: x", "must be a list of entries"),
        ("- [", "not valid YAML"),
        ("- {name: x, path: ../x.jsonl, source: a/b}", "within the data folder"),
        ("- {name: x, path: x.jsonl, source: a/b, row: 3}", "Did you mean x.rows?"),
        ("- {name: x, path: x.jsonl, source: a/b}\n" * 2, "of an earlier entry"),
    ],
)
def test_a_bad_manifest_exits_2(command, tmp_path, text, message):
    (tmp_path / "manifest.yaml").write_text(text)
    status, _, error = command("data", "verify", "--folder", tmp_path)
    assert (status, message in error) == (2, True), error


def test_a_manifest_adds_to_the_builtin_sets(pinned, tmp_path, command):
    copy(tmp_path, "math-ai/aime24", {"default": {"test": sums(100, 30)}})
    assert "by their names: math-train, math-test" in command("data", "prepare", "--dry-run")[2]
    write_rows(tmp_path / "own.jsonl", sums(128, 4))
    own = "- {name: own, path: own.jsonl, use: train, source: own.jsonl%s}"
    (file := tmp_path / "other.yaml").write_text(own % "")
    espalier.prepare_data(["own", "aime24"], manifest=file, mirror=tmp_path, repin=True)
    with pytest.raises(InputError, match="own: 2 of its problems are in the test set aime24"):
        espalier.verify_data(manifest=file)
    file.write_text(own % ", subtract: [aime24]")
    assert [one["name"] for one in espalier.prepare_data(manifest=file, mirror=tmp_path, repin=True)] == [
        "own"
    ]
    assert len(espalier.read_rows("prepared:own+aime24+train")) == 2 + 30 + 3


def test_a_set_that_takes_the_file_of_another_replaces_it(pinned, tmp_path):
    write_rows(tmp_path / "own.jsonl", sums(50, 1))
    (file := tmp_path / "other.yaml").write_text("- {name: own, path: test.jsonl, source: own.jsonl}")
    espalier.prepare_data(manifest=file)
    assert len(espalier.read_rows("prepared:own")) == 1
    with pytest.raises(InputError, match="There is no data set test"):
        espalier.read_rows("prepared:test")
