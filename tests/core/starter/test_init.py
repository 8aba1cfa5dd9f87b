import json
import random
from pathlib import Path

import pandas as pd
import pytest
from support.studies import command, make_tables

import tunesemble
from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.dataset import prepare
from tunesemble.core.data.tables import read_header
from tunesemble.core.errors import InputError
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.store.storage import Storage
from tunesemble.search.shortlist import shortlist

ROWS = 120


def texts(words="the food was not what you want for that price", length=8, rows=ROWS, seed=0, space=" "):
    generator = random.Random(seed)
    return [space.join(generator.choices(words.split(), k=length)) for _ in range(rows)]


def cycle(*values):
    return [values[row % len(values)] for row in range(ROWS)]


def reviews(seed=0):
    return pd.DataFrame({"text": texts(seed=seed), "label": cycle("good", "bad")})


def save(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(table).to_csv(path, **{"index": False} | options)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def proposed(data, **options):
    """The study that `init` writes, having shown that its data can be read and split."""
    study, _ = load_study(tunesemble.init(data, out=data.parent / "study.yaml", **options))
    prepare(study.tasks, study.split)
    return study


def only_task(data, **options):
    (task,) = proposed(data, **options).tasks.values()
    return task


def files(task, data):
    given = {role: getattr(task, role) for role in ("train", "dev", "holdout", "test")}
    return {role: Path(path).relative_to(data).as_posix() for role, path in given.items() if path}


def test_the_command_writes_a_study_that_passes_check(data, encoder):
    for name, table in make_tables(ROWS).items():
        save(data / f"{name}.csv", table)
    (data / "notes.pdf").write_bytes(b"%PDF")
    done = command("init", "data", cwd=data.parent)
    assert done.stdout == "study.yaml\n"
    assert "Skipped data/notes.pdf: not named as a table" in done.stderr
    checked = tunesemble.check(
        data.parent / "study.yaml", out=data / "out", set={"recipe.encoder": str(encoder)}
    )
    assert {name: (task["kind"], task["classes"]) for name, task in checked["tasks"].items()} == {
        "match": ("classification", ["0", "1"]),
        "score": ("regression", []),
        "topic": ("classification", ["food", "sport", "weather"]),
    }


def test_it_proposes_the_demo_from_the_demos_files(tmp_path):
    sample = Path(tunesemble.__file__).parent / "sample"
    study, _ = load_study(tunesemble.init(sample, out=tmp_path / "study.yaml"))
    demo, _ = load_study(sample / "demo.yaml")
    for name, task in demo.tasks.items():
        keys = {"kind", "text", "label", "id"}
        assert study.tasks[name].model_dump(include=keys) == task.model_dump(include=keys)
        assert Path(study.tasks[name].test).samefile(task.test)


@pytest.mark.slow
def test_the_course_files(data):
    def course(stem, seed, label, values, columns, length=8):
        for split in ("train", "dev", "test-student"):
            seed += 10
            table = {"id": [f"{seed:02x}f{row:04x}" for row in range(ROWS)]}
            table |= {name: texts(length=length, seed=f"{seed}{name}") for name in columns}
            table |= {} if "test" in split else {label: cycle(*values)}
            save(data / f"{stem}-{split}.csv", table, sep="\t", index=True)

    pair = ["sentence1", "sentence2"]
    course("ids-sst", 0, "sentiment", range(5), ["sentence"])
    course("quora", 1, "is_duplicate", [0.0, 1.0], pair)
    course("sts", 2, "similarity", [0.0, 1.0, 2.0, 5.0], pair)
    recipe = proposed(data).recipe
    assert recipe == {"encoder": "auto"}

    (data.parent / "study.yaml").unlink()
    course("ids-cfimdb", 3, "sentiment", [0, 1], ["sentence"], length=300)
    study = proposed(data)
    assert {name: (task.kind, len(task.text), task.label, task.id) for name, task in study.tasks.items()} == {
        "cfimdb": ("classification", 1, "sentiment", "id"),
        "quora": ("classification", 2, "is_duplicate", "id"),
        "sst": ("classification", 1, "sentiment", "id"),
        "sts": ("regression", 2, "similarity", "id"),
    }
    assert files(study.tasks["sst"], data)["test"] == "ids-sst-test-student.csv"
    assert study.recipe["max_length"] == 512


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("label", {"train": "train.csv", "dev": "validation.csv", "test": "test.csv"}),
        ("Mail", {"train": "Mail_Train.CSV", "dev": "mail val.txt", "holdout": "mail.holdout.csv.gz"}),
        ("mail", {"train": "mail/train.csv", "dev": "mail/dev.csv"}),
        ("mail", {"train": "train/mail.csv", "test": "test/mail.csv"}),
        ("mail", {"train": "mail.csv", "test": "test.csv"}),
        ("mail", {"train": "mailTrain.csv", "dev": "mail/data/valid-00000-of-00001.csv"}),
        ("contest-devices", {"train": "contest devices.csv"}),
    ],
)
@pytest.mark.slow
def test_roles_come_from_names(data, name, layout):
    for seed, path in enumerate(layout.values()):
        save(data / path, reviews(seed))
    assert {name: files(task, data) for name, task in proposed(data).tasks.items()} == {name: layout}


def test_a_file_without_a_header(data):
    save(data / "a.csv", reviews(), header=False)
    task = only_task(data)
    assert (task.text, task.label, task.header) == (("column_1",), "column_2", False)


def test_a_single_file(data):
    save(data / "mail.csv", reviews())
    save(data / "other.csv", reviews(1))
    study, _ = load_study(tunesemble.init(data / "mail.csv", out=data / "study.yaml"))
    assert (study.name, list(study.tasks)) == ("mail", ["mail"])


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("stars", cycle(1, 2, 3, 4, 5), "classification"),
        ("x", cycle("0.0", "1.0", "2.0"), "classification"),
        ("label", cycle(*range(40)), "classification"),
        ("x", cycle(*(f"card not working {n}" for n in range(22))), "classification"),
        ("price", cycle(*range(5, 400, 9)), "regression"),
        ("score", cycle(1, 2, 3, 4, 5), "regression"),
        ("x", cycle("0,5", "1,25", "NA", "4"), "regression"),
        ("x", [row / 7 for row in range(ROWS)], "regression"),
    ],
)
@pytest.mark.slow
def test_kinds(data, name, values, kind):
    save(data / "a.csv", {"text": texts(), name: values})
    task = only_task(data)
    assert (task.kind, task.text, task.label) == (kind, ("text",), name)


def test_columns_that_are_neither_text_nor_label(data):
    table = {
        "Ticket No": range(1000, 1000 + ROWS),
        "Category": cycle("billing", "login", "other"),
        "Created": [f"2024-03-{1 + row % 9:02d}" for row in range(ROWS)],
        "Customer": [f"Ann Lee{row}" for row in range(ROWS)],
        "What happened": texts(),
        "Notes": [text if row % 10 == 0 else "" for row, text in enumerate(texts(seed=1))],
        "Link": [f"https://shop.example/{row}" for row in range(ROWS)],
        "Channel": cycle("mail", "phone"),
        "Year": 2024,
    }
    save(data / "a.csv", table)
    task = only_task(data)
    assert (task.text, task.label, task.id) == (("What happened",), "Category", "Ticket No")
    assert '# or perhaps "Channel"' in (data.parent / "study.yaml").read_text()


@pytest.mark.parametrize(
    ("labels", "missing"),
    [
        (["good", "bad"] * 5 + ["-"], ("-",)),
        ([0, 1, 2] * 5 + [-1], ("-1",)),
        (["None", 1, 2, 3], ()),
        ([-1, 0, 1], None),
    ],
)
def test_it_settles_a_mark_that_may_mean_no_label(data, labels, missing):
    save(data / "a.csv", {"text": texts(), "label": cycle(*labels)})
    assert only_task(data).missing == missing


@pytest.mark.parametrize("labels", [["1,2", "3,0"], ["a", "b", "a|b"]])
def test_it_proposes_a_multilabel_task_for_joined_classes(data, labels):
    save(data / "a.csv", {"text": texts(), "label": cycle(*labels)})
    assert only_task(data).kind == "multilabel"


def twins(seed=0):
    stems = texts(" ".join(f"w{n}" for n in range(300)), rows=ROWS // 2, seed=seed)
    edited = [f"{stem} {ending}" for stem in stems for ending in ("so very fine", "not any good")]
    return pd.DataFrame({"text": edited, "label": cycle("good", "bad")})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values", "group"),
    [
        ("Herkunft", [row // 2 for row in range(ROWS)], "Herkunft"),
        ("author", cycle(*range(29)), "author"),
        ("store", cycle(*range(29)), None),
        ("user_age", cycle(*range(29)), None),
    ],
)
def test_a_group_is_known_by_its_texts_or_its_name(data, name, values, group):
    save(data / "a.csv", twins().assign(**{name: values}))
    assert only_task(data).group == group


@pytest.mark.slow
@pytest.mark.parametrize(("first", "group"), [(1000, "batch"), (50, None)])
def test_a_group_must_not_cost_training_rows(data, first, group):
    save(data / "train.csv", twins().assign(batch=[row // 2 for row in range(ROWS)]))
    save(data / "dev.csv", twins(1).assign(batch=[first + row // 2 for row in range(ROWS)]))
    assert only_task(data).group == group


def test_many_uneven_classes_in_a_sorted_file(data):
    labels = [f"class {n}" for n in range(60) for _ in range(2 + 400 // (n + 1))]
    save(data / "a.csv", {"what": labels, "words": texts(rows=len(labels))})
    task = only_task(data)
    assert (task.kind, task.label, task.metric) == ("classification", "what", "macro_f1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "space", "multilingual"),
    [
        ("das Essen ist nicht gut und der Preis zu hoch", " ", True),
        ("еда была не очень вкусной за такую цену", " ", True),
        ("这 家 店 的 菜 很 好 吃 但 是 贵", "", True),
        ("the café was not what you want for that price", " ", False),
        ("steel kettle red large cordless pack blue", " ", False),
    ],
)
def test_the_encoder_follows_the_language(data, words, space, multilingual):
    save(data / "a.csv", {"列": cycle("да", "нет"), "Spalte ü": texts(words, length=12, space=space)})
    study = proposed(data)
    assert (study.tasks["a"].text, study.tasks["a"].metric) == (("Spalte ü",), "accuracy")
    (tried, *_) = shortlist(
        study, prepare(study.tasks, study.split), Storage(data / "out"), find_pretrained, on_cluster=True
    )
    assert ("multilingual" in tried) is multilingual


SAVED = {
    "title": lambda table: "Reviews, March\n\n" + table.to_csv(index=False),
    "excel": lambda table: (
        "\ufeffExport;;\r\n;;\r\n" + table.to_csv(index=False, sep=";", lineterminator="\r\n")
    ),
    "index": lambda table: table.to_csv(sep="\t"),
    "lines": lambda table: table.to_json(orient="records", lines=True),
    "breaks": lambda table: table.replace(" was ", ',\nwas, "so",\n', regex=True).to_csv(index=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("header", [["id", "text", "label"], ["Lfd", "Aussage", "Urteil"]])
def test_files_as_people_save_them(data, form, header):
    columns = [range(ROWS), [f"well, {text}" for text in texts()], cycle("good", "bad")]
    (data / "a.csv").write_bytes(SAVED[form](pd.DataFrame(dict(zip(header, columns, strict=True)))).encode())
    task = only_task(data)
    assert [task.id, *task.text, task.label] == header


def test_nested_and_repeated_columns_are_passed_over(data):
    table = reviews().assign(tags=[[{"a": 1}]] * ROWS, meta=[{"b": 2}] * ROWS)
    table.to_parquet(data / "a.parquet")
    table.to_json(data / "b.jsonl", orient="records", lines=True)
    (data / "c.csv").write_text("x,text,X,label,\n1,a,2,b,3\n")
    assert [read_header(str(path)) for path in sorted(data.iterdir())] == [["text", "label"]] * 3


def test_an_encoding_is_passed_on(data):
    save(data / "a.csv", reviews().replace("food", "café", regex=True), encoding="cp1252")
    with pytest.raises(InputError, match="not utf-8 text"):
        proposed(data)
    with pytest.raises(InputError, match="unknown encoding 'ansi1'"):
        proposed(data, encoding="ansi1")
    assert only_task(data, encoding="cp1252").encoding == "cp1252"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["null", "1e3", 'a: "b" #c\\', "[x], {y}", "é\u2028\x7f😀"])
def test_names_stay_text(data, name):
    save(data / "no #1.csv", {name: texts(), "true": cycle("a\nrecipe: 1", "b\x85")}, quoting=1)
    study = proposed(data)
    assert (study.tasks["no-#1"].text, study.tasks["no-#1"].label) == ((name,), "true")


def test_paths_are_relative_to_the_study_file(data, tmp_path):
    save(data / "a.csv", reviews())
    (tmp_path / "deep" / "er").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep" / "er")
    path = Path(tunesemble.init(data, out=tmp_path / "link" / "new" / "study.yaml"))
    assert 'train: "../../../data/a.csv"' in path.read_text()
    assert Path(load_study(path)[0].tasks["a"].train).samefile(data / "a.csv")


def test_what_is_skipped_is_explained(data, capsys):
    save(data / "good-train.csv", reviews())
    save(data / "good.csv", reviews(1))
    save(data / "good-dev.csv", reviews(2).drop(columns="label"))
    save(data / "stray-test.csv", reviews(3))
    save(data / "tiny.csv", reviews(4).head(8))
    save(data / "numbers.csv", {"a": range(ROWS), "b": cycle(1, 2)})
    save(data / "plain.csv", {"id": range(ROWS), "text": texts()})
    save(data / "runs" / "old" / "predictions.csv", reviews(6))
    (data / "runs" / "old" / "study.json").write_text(json.dumps({}))
    (data / "book.xlsx").write_bytes(b"PK\x03\x04")
    (data / "empty.csv").touch()
    assert {name: files(task, data) for name, task in proposed(data).tasks.items()} == {
        "good": {"train": "good-train.csv"}
    }
    lines = capsys.readouterr().err.splitlines()
    for file, reason in {
        "good.csv": "good-train.csv is the train file",
        "good-dev.csv": "no column 'label'",
        "stray-test.csv": "no training file",
        "tiny.csv": "too few rows",
        "numbers.csv": "no column looks like text",
        "plain.csv": "no column looks like labels",
        "book.xlsx": "cannot be read as a workbook",
        "empty.csv": "the file is empty",
    }.items():
        assert any(line.startswith("Skipped") and file in line and reason in line for line in lines), file


def test_an_id_that_the_test_file_lacks_is_left_out(data):
    save(data / "train.csv", reviews().assign(id=range(ROWS)))
    save(data / "test.csv", reviews(1)[["text"]])
    task = only_task(data)
    assert (task.id, Path(task.test).name) == (None, "test.csv")


def test_nothing_to_propose(data):
    for place, message in ((data / "absent", "no such folder"), (data, "no table of labelled texts")):
        with pytest.raises(InputError, match=message):
            tunesemble.init(place, out=data / "study.yaml")
    assert list(data.iterdir()) == []


def test_no_file_is_overwritten(data):
    save(data / "a.csv", reviews())
    (data.parent / "study.yaml").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        proposed(data)
    assert (data.parent / "study.yaml").read_text() == "mine"


def test_the_glue_example_is_a_valid_study():
    study, _ = load_study(Path(__file__).parents[3] / "examples" / "glue.yaml")
    assert study.tasks["stsb"].train == "hf://datasets/nyu-mll/glue/stsb/train-00000-of-00001.parquet"


def test_scores_with_decimal_commas_are_not_taken_for_lists(data):
    save(data / "wine.csv", {"text": texts(), "rating": cycle("1,2", "3,4", "2,8", "4,2", "3", "2")}, sep=";")
    assert [task.kind for task in proposed(data).tasks.values()] == ["regression"]


@pytest.mark.parametrize("classes", [("+", "-"), ("none", "hate")])
def test_a_mark_can_be_one_of_two_classes(data, classes):
    save(data / "posts.csv", {"text": texts(), "label": cycle(*classes)})
    assert [(task.label, task.missing) for task in proposed(data).tasks.values()] == [("label", None)]
