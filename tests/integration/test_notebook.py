"""examples/notebook.ipynb in a real kernel, and what it relies on: tables, views and Datasets."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.cli import ONE_CORE
from support.studies import make_tables

import tunesemble
from tunesemble.core.config.hugging_face import as_frame
from tunesemble.core.models.pretrained import ENCODER_PATHS
from tunesemble.reports.notebook import Result

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def datasets():
    import datasets

    return datasets


@pytest.fixture(scope="module")
def executed(tmp_path_factory, encoder):
    """The study folder, and the messages that each code cell sent to the notebook."""
    from jupyter_client import KernelManager

    folder = tmp_path_factory.mktemp("notebook")
    encoders = {ENCODER_PATHS: json.dumps({"google/bert_uncased_L-2_H-128_A-2": str(encoder)})}
    kernel = KernelManager(ip="127.0.0.1")
    kernel.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.start_kernel(cwd=folder, env=os.environ | ONE_CORE | encoders | {"IPYTHONDIR": str(folder)})
    client, outputs = kernel.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(300)
        for cell in json.loads(NOTEBOOK.read_text())["cells"]:
            if cell["cell_type"] == "code":
                outputs.append([])
                reply = client.execute_interactive("".join(cell["source"]), output_hook=outputs[-1].append)
                assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    return folder / "runs" / "notebook", outputs


def of_kind(messages, kind):
    return [message["content"] for message in messages if message["msg_type"] == kind]


def test_a_run_has_one_progress_display_which_is_updated_in_place(executed):
    messages = executed[1][1]
    (shown,), updates = of_kind(messages, "display_data"), of_kind(messages, "update_display_data")
    assert {update["transient"]["display_id"] for update in updates} == {shown["transient"]["display_id"]}
    assert shown["data"]["text/plain"].startswith("0/2 trials ended")
    assert updates[-1]["data"]["text/plain"].startswith("2/2 trials ended")
    printed = "".join(stream["text"] for stream in of_kind(messages, "stream"))
    assert "trials ended" not in printed and "\x1b" not in printed


def test_each_cells_result_is_shown_as_html(executed):
    folder, outputs = executed
    check, summary, *frames, evaluation = (of_kind(each, "execute_result")[0]["data"] for each in outputs)
    holdout = json.loads((folder / "summary.json").read_text())["tasks"]["reviews"]["holdout"]
    assert "<table>" in summary["text/html"]
    assert all(f"{holdout['score']:.3f} ({holdout['low']:.3f} to" in form for form in summary.values())
    assert "negative (" in check["text/html"]  # The Dataset has 0 and 1.
    assert all('class="dataframe"' in frame["text/html"] for frame in frames)
    assert "on 100 rows" in evaluation["text/html"]


def test_the_tables_hold_what_the_study_folder_does(executed):
    folder = executed[0]
    tables, status = tunesemble.tables(folder), tunesemble.status(folder)
    assert type(status) is dict  # This is no kernel.
    assert tables.trials["dev.reviews"].tolist() == [row["dev"]["reviews"] for row in status["history"]]
    assert tables.trials["learning_rate"].isna().tolist() == (tables.trials["origin"] == "baseline").tolist()
    task = json.loads((folder / "summary.json").read_text())["tasks"]["reviews"]
    contest, scores = tables.contest.loc["reviews"], tables.scores.loc["reviews"]
    assert contest.index[contest["winner"]].tolist() == [task["combiner"]]
    assert scores.index.tolist() == ["ensemble", *task["baselines"]]
    assert scores.loc["ensemble", ["dev", "holdout_low"]].tolist() == [task["dev"], task["holdout"]["low"]]
    assert scores.loc["tfidf", "gain"] == task["tfidf"]["holdout_gain"]["score"]
    assert tables._repr_html_().count("<table") == 3


def test_a_users_text_stays_text_in_a_view_and_later_stages_tables_are_empty(tmp_path, encoder):
    name = "<b>$x$</b>"
    task = {"kind": "classification", "text": "text", "label": "label", "train": make_tables(60)["topic"]}
    study = {"tasks": {name: task}, "recipe": {"encoder": str(encoder), "epochs": 1}}
    html = Result(tunesemble.train(study, out=tmp_path), "training")._repr_html_()
    tables = tunesemble.tables(tmp_path)
    for page in html, tables._repr_html_():
        assert "&lt;b&gt;$x$" in page and "<b>" not in page and "mathjax_ignore" in page
    assert (len(tables.trials), len(tables.contest), len(tables.scores)) == (1, 0, 0)


def test_a_dataset_gives_its_own_rows_with_names_for_classes(datasets):
    classes = datasets.ClassLabel(names=["no", "yes"])
    features = {"id": datasets.Value("int64"), "label": classes, "tags": datasets.List(classes)}
    columns = {"id": [7, None, 9, 10], "label": [1, -1, 0, None], "tags": [[0, 1], [], [1], None]}
    dataset = datasets.Dataset.from_dict(columns, features=datasets.Features(features))
    frame = as_frame(dataset.select([2, 1, 0, 3]).with_format("numpy"))
    assert frame.astype(object).replace({np.nan: None}).to_dict("list") == {
        "id": [9, None, 7, 10],
        "label": ["no", None, "yes", None],
        "tags": [["yes"], [], ["no", "yes"], None],
    }
    assert str(frame["id"][0]) == "9"
    assert as_frame(given := pd.DataFrame()) is given


def test_a_dataset_that_is_not_one_table_is_refused(datasets, tmp_path):
    dataset = datasets.Dataset.from_dict({"text": ["a"], "label": [0]})
    task = {"kind": "classification", "text": "text", "label": "label"}
    for train, message in (
        (datasets.DatasetDict(train=dataset, test=dataset), r"several splits \(train, test\)"),
        (dataset.to_iterable_dataset(), "without streaming"),
    ):
        with pytest.raises(tunesemble.InputError, match=rf"tasks\.topic\.train: .*{message}"):
            tunesemble.check({"tasks": {"topic": task | {"train": train}}}, out=tmp_path)
