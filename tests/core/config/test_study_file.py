import json
import random

import pytest
from ruamel.yaml import YAML

from tunesemble import InputError
from tunesemble.core.config.dimensions import Choices, Range
from tunesemble.core.config.study_file import load_study

TEXT = """\
tasks:
  no: {kind: classification, text: on, label: 2024, train: data/a.csv}
recipe:
  learning_rate: 1e-5
  smart: {epsilon: 2e-3}
space:
  smart.lambda: [0, 1, 1.0]
  epochs: {low: 1, high: 4}
  dropout: {low: 0, high: 0.5}
search: {time: 1h30m, disk: 2GB}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "mine.yaml").write_text(TEXT)
    return tmp_path / "mine.yaml"


@pytest.mark.parametrize(
    "text", ["name: !!bool x", "name: !!int ''", "%YAML 1.9\n---\nname: a", 'name: "\\ud800"']
)
def test_yaml_that_trips_the_parser_is_refused(path, text):
    path.write_text(text)
    with pytest.raises(InputError, match="not valid YAML"):
        load_study(path)


def test_a_tilde_that_names_no_user_is_part_of_the_path(path):
    study, _ = load_study(path, ["tasks.no.train=~no-such-user.csv"])
    assert study.tasks["no"].train.endswith("/~no-such-user.csv")


def test_values_mean_what_a_person_would_expect(path):
    study, _ = load_study(path)
    task = study.tasks["no"]
    assert (study.name, task.text, task.label, task.train) == (
        "mine",
        ("on",),
        "2024",
        str(path.parent / "data/a.csv"),
    )
    assert (study.fixed.learning_rate, study.fixed.smart.epsilon) == (1e-5, 2e-3)
    assert (study.search.time, study.search.disk, study.search.trial_limit) == (5400, 2 * 10**9, None)
    assert study.dimensions["smart.lambda"] == Choices([0.0, 1.0])
    assert study.dimensions["epochs"].whole and not study.dimensions["dropout"].whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(path, encoding):
    clean = load_study(path)[0]
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert load_study(path)[0] == clean


def test_key_order_and_layout_change_nothing(path):
    def shuffled(section):
        if not isinstance(section, dict):
            return section
        return {key: shuffled(section[key]) for key in generator.sample(list(section), len(section))}

    generator, clean, content = random.Random(0), load_study(path)[0], YAML(typ="safe").load(TEXT)
    for _ in range(20):
        path.write_text(json.dumps(shuffled(content), indent=generator.choice([None, 1, 4])))
        assert load_study(path)[0] == clean


def test_set_moves_a_key_between_recipe_and_space(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    changes = [
        "recipe.smart.lambda=2",
        "space.learning_rate=[1e-4, 2e-4]",
        "space.epochs.high=9",
        "tasks.no.train=b.csv",
    ]
    study, _ = load_study(path, changes)
    assert study.recipe == {"smart.epsilon": 2e-3, "smart.lambda": 2}
    assert list(study.dimensions) == ["epochs", "dropout", "learning_rate"]
    assert study.dimensions["epochs"] == Range(low=1, high=9)
    assert study.tasks["no"].train == str(tmp_path.parent / "b.csv")


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "search: {trials: 3}\n", "line 11.*duplicate key"),
        (TEXT.replace("  epochs", "\tepochs"), "line 8"),
        (
            TEXT.replace("dropout", "learning_rate").replace("low: 0,", "low: 0.1,"),
            "both fixed under recipe and searched",
        ),
        ("", "not a study file"),
        ("name: x", "tasks: this key is required"),
        (TEXT + "#" * 300_000, "over the limit"),
        (BOMB, "aliases expand"),
        ("tasks: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (
            "tasks:\n"
            + "".join(f"  t{n}: {{kind: regression, text: a, label: b, train: c}}\n" for n in range(101)),
            "at most 100",
        ),
    ],
    ids=range(9),
)
def test_a_faulty_file_is_refused_with_the_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_study(path)
