"""Follows each page: saves its files, and runs its commands and samples at small size."""

import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import uvicorn

import espalier
from espalier.cli import build_app
from espalier.online import config as online_config
from espalier.online.notifications import bench

from support.models import tiny_model
from support.online import model_with_codes, tiny_encoder
from support.runs import saved_steps, weights_moved
from support.servers import serving
from support.teams import needs_sandbox, write_rows

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```" in page.read_text()]
SMALL = {
    "RUN__STEPS": 1,
    "ROLLOUT__PROBLEMS": 2,
    "ROLLOUT__GROUP_SIZE": 8,
    "ROLLOUT__MAX_TOKENS": 6,
    "EVAL__EPISODES": 2,
    "LOSS__ENTROPY": 0.01,  # a gradient even where a random model earns nothing
}
ONLY_PARSED = {  # by what they need
    "the hub": r"--push|--repin|models download (?!.*--dry)",
    "data prepared from the hub": r"data verify|teams-(main|measure|rel)(?!.*--(dry|gpu))|runs/main",
    "another program": r"mini-swe-agent|sampler\.name=vllm|clock\.yaml",
    "minutes; tests/cluster and tests/online run it": r"cluster\.learners|online export",
}
SMALLER = {
    "espalier select coding-cpu": r"\g<0> select.instances=one.txt",
    r"run\.steps(=|\": )\d+": r"run.steps\g<1>2",
    r"(problems|episodes)=64": r"\1=4",
    "--out best.jsonl": r"\g<0> --min-reward=-99",
    r"--(seeds|matches) \d": r"--\1 1",
}


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """What the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    for key, value in (SMALL | {"MODEL__NAME": tiny_model()}).items():
        monkeypatch.setenv(f"ESPALIER_{key}", str(value))
    monkeypatch.setattr(bench, "make_stream", lambda seed, whole=bench.make_stream: whole(seed)[::60])
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    monkeypatch.setattr(sys, "stdin", io.StringIO("left\n" * 50))
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "src/espalier/recipes/projects/prompts/questions.csv", ".")
    Path("config.yaml").write_text("extends: sokoban-cpu\n")
    Path("one.txt").write_text("absolute\n")
    Path("levels.xsb").write_text("#####\n#@$.#\n#####\n")
    write_rows(Path("answers.jsonl"), [{"response": "4", "answer": "4"}])
    write_rows(Path("programs.jsonl"), [{"response": "x = 1", "tests": ["assert x == 1"]}])
    write_rows(Path("chats.jsonl"), [{"prompt": f"{n} + 1?", "completion": f"{n + 1}"} for n in range(10)])
    write_rows(Path("train.jsonl"), [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(9)])


def train_what_is_taken_for_granted(text):
    for run, recipe in (
        ("first", "sokoban-cpu"),
        ("team", "teams-cpu"),
        ("base-0", "sokoban-cpu"),
        ("variant-0", "sokoban-cpu"),
    ):
        if re.search(rf"espalier (?!train)[^\n]* runs/{run.removesuffix('0')}", text):
            espalier.train(recipe, out=f"runs/{run}")


def run_line(line, command, servers):
    """Returns the address of a server that it started."""
    words = shlex.split(line.partition(" > ")[0], comments=True)[1:]
    if any(re.search(pattern, line) for pattern in ONLY_PARSED.values()):
        build_app().parse_args(words, exit_on_error=False)
        return None
    if words[-1] == "&" or words[0] == "serve":
        return servers.enter_context(serving(*(word for word in words if word != "&")))[0]
    if "--out" in words and "--resume" not in words:  # pages use one name for several alternatives
        shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
    words = [str(found) for word in words for found in (Path().glob(word) if "*" in word else [word])]
    status, _, error = command(*words, *["--port", 0] * bool({"serve", "view"} & {*words}))
    assert status == 0, f"{line}\n{error}"
    assert_every_run_learned()
    return None


def assert_every_run_learned():
    runs = [folder.parent for folder in Path().rglob("checkpoints") if saved_steps(folder.parent)]
    assert [run for run in runs if not weights_moved(run)] == []


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[needs_sandbox] * (page.stem in ("coding", "grading")), id=page.name)
        for page in PAGES
    ],
)
@pytest.mark.usefixtures("desk")
def test_a_page(page, command, monkeypatch):
    if page.stem.startswith("online"):  # their configs read no variables
        monkeypatch.setitem(
            online_config._DEFAULTS["model"], "name", model_with_codes(Path("model").absolute())
        )
        monkeypatch.setitem(online_config._DEFAULTS, "cases", {"encoder": tiny_encoder()})
    if page.stem == "sql-agent":  # the page's first two commands are not ours
        shutil.copytree(ROOT / "examples/sql-agent", "sql-agent")
        subprocess.run([sys.executable, "sql-agent/make_data.py"], check=True)
        monkeypatch.setenv("ESPALIER_ROLLOUT__GROUP_SIZE", "2")
    text, address = (
        page.read_text().replace("\\\n", "").replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model()),
        "",
    )
    text = text.replace("HuggingFaceTB/SmolLM2-360M-Instruct", tiny_model(seed=1))
    for pattern, smaller in SMALLER.items():
        text = re.sub(pattern, smaller, text)
    train_what_is_taken_for_granted(text)
    with ExitStack() as servers:
        for language, block in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL):
            if named := re.match(r"# (\w+\.(?:py|yaml|env))", block):
                Path(named[1]).write_text(block)
            elif language == "python" and "bundle" not in block:
                exec(block.replace("http://127.0.0.1:8000/v1", address), {"__name__": "sample"})
                assert_every_run_learned()
            elif language == "sh":
                for line in re.findall(r"^espalier .*", block, re.MULTILINE):
                    line = line.replace("env.url=http://127.0.0.1:8000", f"env.url={address}")
                    address = run_line(line.replace(" --port 8000", ""), command, servers) or address
