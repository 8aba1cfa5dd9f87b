import io
import json

import pandas as pd
import pytest
from support.studies import make_tables
from typer.testing import CliRunner

import tunesemble
from tunesemble import InputError, cli
from tunesemble.reports.tracking.tracker import import_mlflow

FRESH = make_tables(60, seed=7)


def expected(export, task):
    """A cutoff that blanks some rows, those rows, and the table without abstaining."""
    table = tunesemble.predict(export, FRESH[task], task)
    confidence = table.filter(like="probability_").max(axis=1)
    cutoff = float(confidence.nlargest(20).iloc[-2:].mean())
    assert (confidence < cutoff).any() and not (confidence < cutoff).all()
    return cutoff, confidence < cutoff, table


@pytest.mark.parametrize("task", ["topic", "match"])  # Classes that are words, and whole numbers.
def test_abstaining_blanks_only_the_unsure_predictions_in_every_form(finished, tmp_path, monkeypatch, task):
    cutoff, unsure, whole = expected(finished, task)
    wanted = [None if blank else value for blank, value in zip(unsure, whole["prediction"], strict=True)]
    table = tunesemble.load(finished).predict(FRESH[task], task, abstain_below=cutoff)
    assert [None if pd.isna(value) else value for value in table["prediction"]] == wanted
    pd.testing.assert_frame_equal(table.drop(columns="prediction"), whole.drop(columns="prediction"))

    FRESH[task].to_csv(rows := tmp_path / "rows.csv", index=False)
    tunesemble.predict(finished, rows, task, out=tmp_path / "none.parquet", abstain_below=1)
    assert pd.read_parquet(tmp_path / "none.parquet")["prediction"].isna().all()

    monkeypatch.syspath_prepend(tmp_path)  # Only so that MLflow's own change to the path is undone.
    model = import_mlflow().pyfunc.load_model(finished / "export")
    served = model.predict(
        FRESH[task].drop(columns=["id", "label"]), params={"task": task, "abstain_below": cutoff}
    )
    records = json.loads(json.dumps(served.to_dict("records"), allow_nan=False))
    assert [row["prediction"] for row in records] == wanted

    arguments = ["predict", str(finished), str(rows), "--task", task, "--abstain-below", str(cutoff)]
    printed = pd.read_csv(
        io.StringIO(CliRunner().invoke(cli.app, arguments).stdout), dtype=str, na_filter=False
    )
    assert printed["prediction"].tolist() == ["" if value is None else str(value) for value in wanted]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("topic", {"abstain_below": 80}, "from 0 to 1"),
        ("topic", {"abstain_below": float("nan")}, "from 0 to 1"),
        ("score", {"abstain_below": 0.5}, "predicts scores"),
        ("match", {"abstain_below": 0.5, "submission": "para"}, "every row"),
    ],
)
def test_a_cutoff_that_cannot_apply_is_refused(finished, task, options, message):
    with pytest.raises(InputError, match=message):
        tunesemble.predict(finished, FRESH[task], task, **options)
