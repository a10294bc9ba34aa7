import pytest

from espalier import InputError
from espalier.config.checks import check_can_learn
from espalier.config.defaults import _OF_THE_METHOD
from espalier.config.files import recipes
from espalier.config.model import SECTIONS, load_config
from espalier.rundir.resuming import _FREE


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("name", recipes())
def test_each_recipe_can_learn_and_reads_back_from_its_own_values(name):
    config = load_config(name)
    check_can_learn(config)
    assert load_config(config.to_dict()).to_dict() == config.to_dict()


def test_later_layers_win(tmp_path, monkeypatch):
    site = write(tmp_path / "site.yaml", "run: {steps: 1, seed: 1, save_every: 1, trace_every: 7}")
    monkeypatch.setenv("ESPALIER_SITE", str(site))
    file = write(tmp_path / "c.yaml", "extends: sokoban-cpu\nrun: {steps: 2, seed: 2}\nrun.save_every: 2")
    monkeypatch.setenv("ESPALIER_RUN__STEPS", "3")
    monkeypatch.setenv("ESPALIER_RUN__SEED", "3")
    config = load_config(file, ["run.steps=4"])
    assert (config.run.trace_every, config.run.save_every, config.run.seed, config.run.steps) == (7, 2, 3, 4)
    assert config.env.view == "relative"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("env.system=Answer: yes # or no", "Answer: yes # or no"),
        ("env.system=null", None),
        ("env.prefill=no", "no"),
        ("env.template={question} Answer.", "{question} Answer."),
        ("env.choices=[a, b]", ["a", "b"]),
        ("env.rewards=exact_match", ["exact_match"]),
        ("filter.name=none", "none"),
        ("optim.lr=1e-5", 1e-5),
        ("run.time_limit=10m", 600),
        ("chat.options.enable_thinking=false", False),
        ("guards.kl.action=off", "off"),
        ("model.lora.rank=4", 4),
    ],
)
def test_a_value_from_the_command_line_takes_the_type_of_its_key(setting, expected):
    value = load_config({"env": {"name": "prompts", "data": "hf:a/b"}}, [setting]).to_dict()
    for key in setting.partition("=")[0].split("."):
        value = value[key]
    assert value == expected


def test_paths_in_a_file_are_relative_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rewards = "['r.py:f', {name: 'r.py:g'}, exact_match]"
    text = f"model: base\nenv:\n name: prompts\n data: q.csv\n rewards: {rewards}"
    file = write(tmp_path / "project" / "config.yaml", text)
    for name in ("base", "prompts", "exact_match"):
        (file.parent / name).mkdir()
    config = load_config("project", ["eval.data=v.csv"])
    project = tmp_path / "project"
    assert (config.model.name, config.env.data) == (str(project / "base"), str(project / "q.csv"))
    assert [r.name for r in config.env.weighted_rewards] == [
        f"{project}/r.py:f",
        f"{project}/r.py:g",
        "exact_match",
    ]
    assert config.eval.data == str(tmp_path / "v.csv")


def test_another_class_keeps_the_earlier_keys_that_it_knows():
    config = load_config("sokoban", ["filter.name=top_k", "filter.k=2", "loss=supervised"])
    assert (config.filter.k, config.loss.entropy, type(config.loss).__name__) == (2, 0.001, "Supervised")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env: sokoban\noptim:\n  lrr: 1", r"c.yaml, line 3: Unknown key optim.lrr. Did you mean optim.lr\?"),
        (
            "env: sokoban\nrolout:\n  problems: 1",
            r"line 3: Unknown key rolout.problems. Did you mean rollout.problems",
        ),
        ("env: sokoban\nrun:\n  steps: many", r"line 3: run.steps='many' is not valid"),
        ("env: sokoban\nloss:\n  name: gspo\n  clip: 1", r"line 4: Unknown key loss.clip"),
        ("env:\n  name: sokobn", r"line 2: env.name=sokobn is not known. Did you mean sokoban"),
        ("env: sokoban\nrun: {steps: 1}\nrun: {seed: 2}", r"line 3: run is given twice"),
        ("env:\n\tname: sokoban", r"line 2: not valid YAML"),
        ("", "is not a config"),
        ("run: {steps: 1}", "env.name is not set"),
        ("extends: c.yaml", "goes round in a circle"),
        ("a: &a [*a]", "32 levels"),
        ("env: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
        pytest.param("# " + "x" * 10**6, "over 1 MB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path / "c.yaml", text))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("steps=3", "Did you mean run.steps"),
        ("run.steps", "Write key=value"),
        ("optim.lr=0", "greater than 0"),
        ("optim.lr=nan", "finite"),
        ("optim=3", "optim is a section"),
        ("run.steps.more=3", "run.steps=.* is not valid"),
        ("cluster.sequence_parallel=2", "does not divide"),
        ("rollout.group_size=1", "cannot learn"),
        ("rollout.temperature=0", "cannot learn"),
        ("rollout.top_k=1", "cannot learn"),
        ("rollout.player=random", "cannot learn"),
        ("loss.name=supervised", "Set rollout.player"),
    ],
)
def test_a_bad_setting_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        check_can_learn(load_config("sokoban-cpu", [setting]))


def test_the_lists_of_keys_name_real_settings():
    of_the_method = [f"{name}.{key}" for name, keys in _OF_THE_METHOD.items() for key in keys.split()]
    for section, _, key in (one.partition(".") for one in (*of_the_method, *_FREE)):
        assert key in ("", *SECTIONS[section].model_fields)
