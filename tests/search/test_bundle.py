import pandas as pd
from support.tables import workbook

from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.tables import Columns, read_chunks
from tunesemble.search.jobs.bundle import pack
from tunesemble.search.jobs.entry import STUDY

ROWS = [["the van is late", "a"], ["the bill is wrong", "b"]]


def test_files_are_read_the_same_under_the_names_that_a_cluster_gives_them(tmp_path):
    header = ["text", "label"]
    (tmp_path / "book.xlsx").write_bytes(workbook(old=[header, ROWS[0]], new=[header, *ROWS]))
    pd.DataFrame(ROWS, columns=header).to_json(tmp_path / "array.json.gz", orient="records")
    pd.DataFrame(ROWS).to_csv(tmp_path / "bare.csv", header=False, index=False)
    named = {"kind": "classification", "text": "text", "label": "label"}
    bare = {"kind": "classification", "text": "column_1", "label": "column_2"}
    tasks = {
        "book": named | {"train": tmp_path / "book.xlsx", "sheet": "new"},
        "array": named | {"train": tmp_path / "array.json.gz"},
        "bare": bare | {"train": tmp_path / "bare.csv", "header": False},
        "frame": bare | {"train": pd.DataFrame(ROWS)},
    }
    pack(*load_study({"tasks": tasks}), [], tmp_path)
    sent, _ = load_study(tmp_path / "contents" / STUDY)
    assert list(sent.tasks) == list(tasks)
    for task in sent.tasks.values():
        chunks = read_chunks(task.train, Columns([*task.text, task.label]), task.reading)
        assert pd.concat(chunks).values.tolist() == ROWS
