"""A secret reaches the user's code, and nothing that is stored or shown."""

import json

import pytest
import yaml

import espalier
from espalier import InputError
from espalier.base.secrets import scrub
from espalier.config.files import leaves
from espalier.config.model import load_config
from espalier.view.runs import one_run

from support.runs import metrics, tiny_config

KEY, NEW_KEY = "Zq81-first-77xw", "Zq81-second-93kp"
SERVICE = """
import os
from typing import Any

from pydantic import SecretStr

from support.envs import Walk


class Service(Walk):
    class Settings(Walk.Settings):
        api_key: str = ""
        token: str = ""
        answer_key: str = ""
        address: str = ""
        system_prompt: str = ""
        login: SecretStr | None = None
        password: str = "EMPTY"
        extra: dict[str, Any] = {}

    def reset(self, problem):
        if self.settings.api_key != os.environ["EXPECTED"][::-1]:
            raise PermissionError(f"The key {self.settings.api_key} is unknown")
        return super().reset(problem)
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "service.py").write_text(SERVICE)
    monkeypatch.setenv("EXPECTED", KEY[::-1])
    return tiny_config(env__name=f"{tmp_path}/service.py:Service", run__steps=1)


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if b"Zq81" in path.read_bytes()]


def shown(run, tmp_path):
    report = espalier.report(run, out=tmp_path / "report.html").read_text()
    return report + json.dumps(one_run(run).overview())


def test_a_run_names_the_variable_and_a_resume_reads_it_again(config, tmp_path, monkeypatch, caplog):
    run = tmp_path / "run"
    caplog.set_level("INFO", "espalier")
    monkeypatch.setenv("ESPALIER_ENV__API_KEY", KEY)
    espalier.train(config, out=run)
    assert (
        yaml.safe_load((run / "config.yaml").read_text())["env"]["api_key"] == "${env:ESPALIER_ENV__API_KEY}"
    )
    assert KEY not in shown(run, tmp_path) + str(espalier.preflight(config).plan)

    monkeypatch.delenv("ESPALIER_ENV__API_KEY")
    for needs_it in (lambda: espalier.train(run, out=run, resume=True), lambda: espalier.eval(run)):
        with pytest.raises(
            InputError, match=r"line \d+: env.api_key needs the variable ESPALIER_ENV__API_KEY"
        ):
            needs_it()
    espalier.export(run, out=tmp_path / "model")

    monkeypatch.setenv("EXPECTED", NEW_KEY[::-1])
    espalier.train(config, [f"env.api_key={NEW_KEY}", "run.steps=2"], out=run, resume=True)
    monkeypatch.setenv("ESPALIER_SECRET_ENV_API_KEY", NEW_KEY)
    espalier.train(run, ["run.steps=3"], out=run, resume=True)
    assert (len(metrics(run)), holders(tmp_path), "Zq81" in caplog.text) == (3, [], False)


def test_a_resume_that_leaves_the_key_out_reads_its_variable_or_names_it(config, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", KEY)
    espalier.train(config, [f"env.api_key={KEY}"], out=(run := tmp_path / "run"))
    monkeypatch.delenv("SERVICE_KEY")
    with pytest.raises(InputError, match="api_key needs the variable SERVICE_KEY, which is not set"):
        espalier.train(config, ["run.steps=2"], out=run, resume=True)
    monkeypatch.setenv("SERVICE_KEY", NEW_KEY)
    monkeypatch.setenv("EXPECTED", NEW_KEY[::-1])
    espalier.train(config, ["run.steps=2"], out=run, resume=True)
    assert (len(metrics(run)), holders(run)) == (2, [])


def test_an_error_that_quotes_the_key_is_stored_and_told_without_it(config, tmp_path, caplog):
    with pytest.raises(espalier.EspalierError, match=r"The key \*\*\* is unknown"):
        espalier.train(config, [f"env.api_key={NEW_KEY}"], out=tmp_path / "run")
    assert (holders(tmp_path), NEW_KEY in caplog.text) == ([], False)


def test_a_run_that_stored_its_key_resumes_with_it_and_never_shows_it(config, tmp_path):
    espalier.train(config, [f"env.api_key={KEY}"], out=(run := tmp_path / "run"))
    stored = run / "config.yaml"
    stored.write_text(stored.read_text().replace("${env:ESPALIER_SECRET_ENV_API_KEY}", KEY))
    assert holders(run) == ["config.yaml"]
    assert KEY not in shown(run, tmp_path)
    espalier.train(run, ["run.steps=2"], out=run, resume=True)
    assert (len(metrics(run)), holders(run)) == (2, [])


@pytest.mark.parametrize(
    ("key", "given", "variables", "stored"),
    [
        ("api_key", KEY, {"SERVICE_KEY": KEY}, "${env:SERVICE_KEY}"),
        ("api_key", "${env:MINE}", {"MINE": KEY}, "${env:MINE}"),
        ("token", "apple", {"SERVICE_TOKEN": "apple"}, "${env:SERVICE_TOKEN}"),
        ("token", "hunter2", {}, "${env:ESPALIER_SECRET_ENV_TOKEN}"),
        ("login", "12345", {}, "${env:ESPALIER_SECRET_ENV_LOGIN}"),
        ("address", "pg://pg:pg@pg/pg", {}, "pg://pg:${env:ESPALIER_SECRET_ENV_ADDRESS}@pg/pg"),
        ("address", "pg://me:p@ss@db", {"DB": "pg://me:p@ss@db"}, "pg://me:${env:DB}@db"),
        ("address", f"https://a/?key={KEY}&b=1", {"K": KEY}, "https://a/?key=${env:K}&b=1"),
        ("address", f"run --api-key {KEY} -v", {"K": KEY}, "run --api-key ${env:K} -v"),
        ("address", f"run -k {KEY}", {"MY_TOKEN": KEY}, "run -k ${env:MY_TOKEN}"),
        ("address", "hf_" + "aB3" * 11, {}, "${env:ESPALIER_SECRET_ENV_ADDRESS}"),
        ("extra", {"Authorization": f"Bearer {KEY}"}, {"K": KEY}, {"Authorization": "Bearer ${env:K}"}),
        (
            "extra",
            {"a": [{"apiKey": "x"}]},
            {},
            {"a": [{"apiKey": "${env:ESPALIER_SECRET_ENV_EXTRA_A_0_API_KEY}"}]},
        ),
    ],
)
def test_each_form_of_secret_is_stored_by_name_and_read_back(
    config, monkeypatch, key, given, variables, stored
):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # it holds the parameters
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    first = load_config(config, {f"env.{key}": given})
    values = first.to_dict()
    assert values["env"][key] == stored
    assert dict(leaves(load_config(values).to_dict())) == dict(leaves(values))
    if not variables:
        secret = {"pg://pg:pg@pg/pg": "pg"}.get(given, given) if isinstance(given, str) else "x"
        monkeypatch.setenv(str(stored).partition("env:")[2].partition("}")[0], secret)
    assert load_config(values).env == load_config(first.to_dict(secrets=True)).env == first.env


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("answer_key", "solution_v2"),
        ("token", "<end>"),
        ("token", "apple"),
        ("address", "agent --url ${ESPALIER_URL} --api-key $KEY --max-tokens 100000"),
        ("address", "http://localhost:8000/v1"),
        ("system_prompt", "Parse pg://user:password@host. It costs ${price}."),
    ],
)
def test_other_settings_are_stored_as_they_are(config, key, value):
    assert dict(leaves(load_config(config, {f"env.{key}": value}).to_dict()))[f"env.{key}"] == value


def test_a_default_comes_from_the_code_again_and_another_host_is_a_change(config):
    again = load_config(load_config(config).to_dict())
    assert (again.env.password, again.missing_variables) == ("EMPTY", {})
    a, b, c = (
        dict(leaves(load_config(config, [f"env.address=pg://me:{text}"]).to_dict()))["env.address"]
        for text in ("old@here", "new@here", "old@there")
    )
    assert (a, b, c) == ("pg://me:***@here", "pg://me:***@here", "pg://me:***@there")


def test_messages_hold_no_secret(config, monkeypatch):
    with pytest.raises(InputError, match=r"https://me:\*\*\*@host"):
        load_config({"env": {"name": "openenv", "url": "https://me:hunter2@host"}, "model.name": "m"})
    load_config(config, ["env.api_key=only-9-here"])
    monkeypatch.setenv("OPENAI_API_KEY", NEW_KEY)
    assert scrub(f"401: only-9-here, {NEW_KEY}. Set env.api_key=...") == "401: ***, ***. Set env.api_key=..."


def test_a_space_names_its_secrets_and_publishes_no_file_of_them(config, tmp_path, monkeypatch):
    monkeypatch.setenv("ESPALIER_ENV__API_KEY", KEY)
    space = espalier.write_space(config["env.name"], out=tmp_path / "space")
    assert holders(space) == []
    assert "the secret `ESPALIER_ENV__API_KEY`" in (space / "README.md").read_text()
    (file := tmp_path / "key.pem").write_text(KEY)
    with pytest.raises(InputError, match="which the Space would publish"):
        espalier.write_space(config["env.name"], [f"env.token={file}"], out=tmp_path / "other")
