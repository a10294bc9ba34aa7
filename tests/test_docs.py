import re
import runpy
from pathlib import Path

import pytest

import espalier
from espalier.config.model import load_config

from support.runs import tiny_config, weights_moved

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_references_are_current_and_explain_every_key():
    for path, text in runpy.run_path(ROOT / "scripts/write_reference.py")["pages"]().items():
        assert path.read_text() == text, "Run scripts/write_reference.py."
        assert [line for line in text.splitlines() if line.endswith("|  |")] == []
    sections = load_config("sokoban").to_dict()
    keys = [f"{section}.{key}" for section, values in sections.items() for key in values]
    assert [key for key in keys if key not in text] == []


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/README.md").read_text())
    assert {page.name for page in ROOT.glob("docs/*.md")} - {*listed} == {"README.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_map_of_methods_names_real_code():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/methods.md").read_text().partition("| Method")[2])
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / "src/espalier" / path).exists()] == []


def test_the_tool_environment_in_the_docs_trains(tmp_path):
    (file := tmp_path / "shop.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/tools.md").read_text(), re.DOTALL)[1]
    )
    config = tiny_config(env__name=f"{file}:Shop", loss__entropy=0.01)  # a random model earns nothing here
    assert espalier.train(config, out=tmp_path / "run")["status"] == "finished"
    assert weights_moved(tmp_path / "run")


def test_the_environment_and_the_rules_in_the_docs_train(tmp_path):
    pages = [(ROOT / "docs" / name).read_text() for name in ("environments.md", "training.md")]
    file = tmp_path / "mine.py"
    file.write_text("\n".join(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1] for page in pages))
    config = tiny_config(env__name=f"{file}:Guess", credit=f"{file}:BestOnly", loss=f"{file}:Reinforce")
    assert espalier.train(config, out=tmp_path / "run")["status"] == "finished"
    assert weights_moved(tmp_path / "run")
