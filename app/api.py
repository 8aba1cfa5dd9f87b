"""The verbs, for Python and the command line. Each imports only what it needs, so that all start quickly."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from tunesemble.reports.notebook import shown_as
from tunesemble.systems import refuses_windows

if TYPE_CHECKING:
    import pandas as pd

    from tunesemble.core.config.study_file import Changes, StudySource
    from tunesemble.core.data.tables import Source
    from tunesemble.ensembling.export.serving import Data, Export
    from tunesemble.reports.tables import Tables

__all__ = [
    "check",
    "convert",
    "demo",
    "distill",
    "ensemble",
    "evaluate",
    "export",
    "init",
    "load",
    "predict",
    "refit",
    "report",
    "run",
    "search",
    "status",
    "tables",
    "train",
    "ui",
]

Location = str | os.PathLike[str]


@refuses_windows
def init(
    data: Location,
    *,
    out: Location = "study.yaml",
    encoding: str = "utf-8",
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> str:
    """Propose a commented study file for a folder of tables.

    Args:
        data: A folder with a labelled table for each task.
        out: The study file to write. It must not exist yet.
        encoding: The encoding of a text file.
        header: Whether the first row names the columns. If not, they are `column_1`, `column_2` and so on.
            By default the reader decides.
        quotes: Whether double quotes enclose cells. If not, they are ordinary characters. By default the
            reader decides.
        sheet: The name of the sheet to read, in a workbook.

    Returns:
        The study file's path.

    Example:
        >>> path = tunesemble.init("data", out="proposed.yaml")
    """
    from tunesemble.core.config.sources import ReadOptions
    from tunesemble.starter import write_starter

    return write_starter(data, out, ReadOptions(encoding, header, quotes, sheet))


@refuses_windows
@shown_as("check")
def check(
    study: StudySource, *, out: Location | None = None, set: Changes = (), from_: Location | None = None
) -> dict[str, Any]:
    """Validate a study and describe its data. Nothing is written.

    Args:
        study: A study file, or a mapping with the same keys in which DataFrames may stand for files.
        out: The study folder: a path or a bucket's URL. The default is `runs/NAME`.
        set: Changes to the study, as `{"search.trials": 8}` or `["search.trials=8"]`.
        from_: An earlier study's folder. Its best recipes are tried first, and the rows that it used stay
            out of dev and the holdout.

    Returns:
        Each task's rows and warnings under `tasks`, and the searched keys under `space`.

    Example:
        >>> tunesemble.check("study.yaml")["space"]
    """
    from tunesemble.inheritance import inheritance_notes
    from tunesemble.pipeline import Plan
    from tunesemble.reports.preflight import preflight
    from tunesemble.search.shortlist import describe_shortlist

    plan = Plan(study, out, set, from_)
    space = plan.space
    result = preflight(
        plan.study,
        plan.dataset,
        space.sample_specs,
        space.planned_trials(),
        space.find,
        describe_shortlist(plan.shortlist),
    )
    result["notes"] += inheritance_notes(space)
    return result | {"space": list(plan.space.dimensions)}


@refuses_windows
@shown_as("training")
def train(study: StudySource, *, out: Location | None = None, set: Changes = ()) -> dict[str, Any]:
    """Train the fixed recipe in this process, without Ray. It is a trial outside the budget.

    Args:
        study: A study file, or a mapping with the same keys in which DataFrames may stand for files.
        out: The study folder: a path or a bucket's URL. The default is `runs/NAME`.
        set: Changes to the study, as `{"search.trials": 8}` or `["search.trials=8"]`.

    Returns:
        The best `dev` score of each task, the `trial`'s number, and its `curve` of checkpoints.

    Example:
        >>> tunesemble.train("study.yaml", out="runs/first", set={"recipe.epochs": 2})["dev"]
    """
    from tunesemble.pipeline import Plan, train_one

    return train_one(Plan(study, out, set))


@refuses_windows
@shown_as("status")
def search(
    study: StudySource, *, out: Location | None = None, set: Changes = (), from_: Location | None = None
) -> dict[str, Any]:
    """Run trials until the budget is spent. Called again, it resumes or extends.

    Args:
        study: A study file, or a mapping with the same keys in which DataFrames may stand for files.
        out: The study folder: a path or a bucket's URL. The default is `runs/NAME`.
        set: Changes to the study, as `{"search.trials": 8}` or `["search.trials=8"]`.
        from_: An earlier study's folder. Its best recipes are tried first, and the rows that it used stay
            out of dev and the holdout.

    Returns:
        The study's `status`.

    Example:
        >>> tunesemble.search("study.yaml", out="runs/first", set={"search.trials": 2})["trials"]
    """
    from tunesemble.pipeline import Plan, search_only

    return search_only(Plan(study, out, set, from_))


@refuses_windows
@shown_as("summary")
def run(
    study: StudySource,
    *,
    out: Location | None = None,
    set: Changes = (),
    from_: Location | None = None,
    holdout: bool = True,
) -> dict[str, Any]:
    """Search, choose an ensemble, export it and score it. Called again, it resumes or extends.

    Args:
        study: A study file, or a mapping with the same keys in which DataFrames may stand for files.
        out: The study folder: a path or a bucket's URL. The default is `runs/NAME`.
        set: Changes to the study, as `{"search.trials": 8}` or `["search.trials=8"]`.
        from_: An earlier study's folder. Its best recipes are tried first, and the rows that it used stay
            out of dev and the holdout.
        holdout: Whether to score on the sealed holdout, which counts as an opening.

    Returns:
        The summary, as in `summary.json`. `tasks` holds each task's `dev` and `holdout` scores.

    Example:
        >>> summary = tunesemble.run("study.yaml", out="runs/first", set={"search.trials": 2})
        >>> summary["tasks"]["topic"]["holdout"]["score"]
    """
    from tunesemble.pipeline import Plan, run_all

    return run_all(Plan(study, out, set, from_), holdout)


@refuses_windows
def demo(*, out: Location | None = None, set: Changes = ()) -> dict[str, Any]:
    """Call `run` on a small synthetic sample with a tiny encoder.

    Args:
        out: The study folder: a path or a bucket's URL. The default is `runs/NAME`.
        set: Changes to the study, as `{"search.trials": 8}` or `["search.trials=8"]`.

    Returns:
        The summary, as in `summary.json`. `tasks` holds each task's `dev` and `holdout` scores.

    Example:
        >>> summary = tunesemble.demo(out="runs/demo", set={"search.trials": 1})
    """
    from pathlib import Path

    return run(Path(__file__).parent / "sample" / "demo.yaml", out=out, set=set)


@refuses_windows
@shown_as("selection")
def ensemble(
    folder: Location,
    *,
    combiner: str | None = None,
    max_members: int | None = None,
    max_total: int | None = None,
    max_cost: float | None = None,
    cascade: bool | None = None,
    folds: int | None = None,
) -> dict[str, Any]:
    """Choose each task's ensemble from the stored dev predictions, without training.

    A setting that is not given is the study's. `export` then exports the choice.

    Args:
        folder: The study folder: a path or a bucket's URL.
        combiner: A name from `tunesemble.ensembling.COMBINERS`, or "auto" or "all" to choose on dev.
        max_members: The most checkpoints for one task.
        max_total: The most checkpoints for all tasks together.
        max_cost: The most work for a row, on average, as a multiple of the best single checkpoint's.
        cascade: For classes, whether later members see only the rows still in doubt.
        folds: The number of cross-validation folds of dev.

    Returns:
        The choice, as in `ensemble.json`. `tasks` holds each task's `members` and `combiner`.

    Example:
        >>> tunesemble.ensemble("runs/first", max_members=3)["tasks"]["topic"]["members"]
    """
    from tunesemble.stages import ensemble_only

    given = {"combiner": combiner, "max_members": max_members, "max_total": max_total, "folds": folds}
    costs = {"max_cost": max_cost, "cascade": cascade}
    return ensemble_only(folder, {key: value for key, value in (given | costs).items() if value is not None})


@refuses_windows
@shown_as("summary")
def export(folder: Location, *, holdout: bool = True) -> dict[str, Any]:
    """Export the chosen ensemble, score it, predict the test files and write the report.

    Args:
        folder: The study folder: a path or a bucket's URL.
        holdout: Whether to score on the sealed holdout, which counts as an opening.

    Returns:
        The summary, as in `summary.json`. `tasks` holds each task's `dev` and `holdout` scores.

    Example:
        >>> summary = tunesemble.export("runs/first", holdout=False)
    """
    from tunesemble.stages import export_only

    return export_only(folder, holdout)


@refuses_windows
@shown_as("distillation")
def distill(
    folder: Location,
    *,
    set: Changes = (),
    unlabelled: Source | list[Source] | None = None,
    student: bool | None = None,
    holdout: bool = True,
    encoding: str = "utf-8",
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> dict[str, Any]:
    """Export the best one model to `distilled/`: a checkpoint, an average of checkpoints, or a student.

    Args:
        folder: The study folder: a path or a bucket's URL.
        set: Changes to the student's recipe, as `{"recipe.epochs": 5}`. Keys that shape a model, such as
            `recipe.encoder` and `recipe.pooling`, hold for every candidate.
        unlabelled: More text for the student: a file or a DataFrame, or a list of them. Each serves the
            tasks whose text columns it has.
        student: True for the student even if dev prefers another, or False to train none.
        holdout: Whether to score on the sealed holdout, which counts as an opening.
        encoding: The encoding of a text file.
        header: Whether the first row names the columns. If not, they are `column_1`, `column_2` and so on.
            By default the reader decides.
        quotes: Whether double quotes enclose cells. If not, they are ordinary characters. By default the
            reader decides.
        sheet: The name of the sheet to read, in a workbook.

    Returns:
        The model's location as `export`, its `method`, the candidates that were `tried`, and under `tasks`
        its scores beside the ensemble's and its `speed_up`.

    Example:
        >>> model = tunesemble.distill("runs/first", student=False)["export"]
    """
    from tunesemble.core.config.sources import ReadOptions
    from tunesemble.stages import distill_export

    sources = [] if unlabelled is None else unlabelled if isinstance(unlabelled, list) else [unlabelled]
    return distill_export(
        folder, set, student, sources, ReadOptions(encoding, header, quotes, sheet), holdout
    )


@refuses_windows
def refit(folder: Location) -> dict[str, Any]:
    """Train the chosen ensemble again on every labelled row, the holdout's too, and export it to `refit/`.

    No unseen row is left, so it has no score of its own. Expect the export's holdout score or a little more.

    Args:
        folder: The study folder: a path or a bucket's URL.

    Returns:
        The new model's location as `export`, and its number of `members`.

    Example:
        >>> model = tunesemble.load(tunesemble.refit("runs/first")["export"])
    """
    from tunesemble.stages import refit_export

    return refit_export(folder)


@refuses_windows
@shown_as("conversion")
def convert(
    export: Location,
    to: str,
    *,
    out: Location,
    int8: bool = False,
    max_loss: float | None = None,
    task: str | None = None,
    study: Location | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Write an export in a form that needs neither tunesemble nor, for ONNX, torch.

    The folder appears only once it has given the export's predictions.

    Args:
        export: An export's folder, or a study folder, which stands for its export.
        to: "onnx" for any export, or "transformers" for a single model with a plain head.
        out: The folder to write. It must be new or empty.
        int8: Whether to quantise the ONNX encoders, if dev shows that little is lost.
        max_loss: The most dev score that int8 may lose, by default 0.01. For an error such as RMSE it is
            in standard deviations of the label.
        task: For transformers: the task's name. It may be left out if there is only one.
        study: The study folder with the dev rows, if the export no longer lies in it.
        trust_code: Whether to run the plugins that the export carries, if it needs any.

    Returns:
        The new `folder`, its `bytes`, any `notes`, and under `tasks` the `checked_rows` and int8's `loss`.

    Example:
        >>> folder = tunesemble.convert("runs/first", "onnx", out="onnx-model")["folder"]
    """
    from tunesemble.ensembling.convert import conversion

    return conversion.convert(export, to, out, int8, max_loss, task, study, trust_code)


@refuses_windows
def report(folder: Location) -> str:
    """Write report.html and its tables for a study, finished or not.

    Args:
        folder: The study folder: a path or a bucket's URL.

    Returns:
        The page's location.

    Example:
        >>> page = tunesemble.report("runs/first")
    """
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.reports.html.page import write_report

    return write_report(StudyFolder(folder).with_plugins())


@refuses_windows
@shown_as("status")
def status(folder: Location) -> dict[str, Any]:
    """Describe a study's progress. It may be running.

    Args:
        folder: The study folder: a path or a bucket's URL.

    Returns:
        The count of `trials` in each state, and each task's leading checkpoint.

    Example:
        >>> tunesemble.status("runs/first")["trials"]["complete"]
    """
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.reports.status import study_status

    return study_status(StudyFolder(folder).with_plugins())


@refuses_windows
def tables(folder: Location) -> Tables:
    """Read a study's results as DataFrames. It may be running.

    Args:
        folder: The study folder: a path or a bucket's URL.

    Returns:
        An object with `trials`, `contest` and `scores`.

    Example:
        >>> tunesemble.tables("runs/first").trials.nlargest(3, "dev.topic")
    """
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.reports.tables import study_tables

    return study_tables(StudyFolder(folder).with_plugins())


@refuses_windows
def ui(folder: Location, *, port: int = 5000, browser: bool = False) -> None:
    """Serve the MLflow UI on a study, on loopback, until interrupted.

    Args:
        folder: The study folder: a path or a bucket's URL.
        port: The port to listen on.
        browser: Whether to open the page in a browser.

    Example:
        >>> tunesemble.ui("runs/first", port=5001)
    """
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.reports.tracking.ui import serve_ui

    serve_ui(StudyFolder(folder).with_plugins(), port, browser)


@refuses_windows
def load(export: Location, *, trust_code: bool = False) -> Export:
    """Open an exported ensemble. It keeps working when the study is exported again.

    Each member is read into memory at its first use. An export in a bucket is downloaded now.

    Args:
        export: An export's folder, or a study folder, which stands for its export.
        trust_code: Whether to run the plugins that the export carries, if it needs any.

    Returns:
        An `Export`, with `predict`, `stream` and `evaluate`.

    Example:
        >>> model = tunesemble.load("runs/first/export")
        >>> model.predict(["A fine film."], task="topic")
    """
    from tunesemble.ensembling.export.serving import Export

    return Export(export, download=True, trust_code=trust_code)


@refuses_windows
def predict(
    export: Location,
    data: Data,
    task: str | None = None,
    *,
    out: Location | None = None,
    submission: str | None = None,
    abstain_below: float = 0.0,
    trust_code: bool = False,
    encoding: str = "utf-8",
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> pd.DataFrame | None:
    """Predict every row with an export.

    Args:
        export: An export's folder, or a study folder, which stands for its export.
        data: A list or Series of texts or of pairs of texts, a DataFrame, or a file. A string names a file,
            so put a single text in a list.
        task: The task's name. It may be left out if there is only one.
        out: A file to stream the predictions to, or "-" for standard output. `.parquet` and `.jsonl` files
            hold every text exactly. Any other is a CSV, in which cells that a spreadsheet would evaluate
            get a leading apostrophe.
        submission: "sst", "para" or "sts", to write the CS224N format instead.
        abstain_below: For classes: `prediction` is blank where the predicted class's probability is lower.
        trust_code: Whether to run the plugins that the export carries, if it needs any.
        encoding: The encoding of a text file.
        header: Whether the first row names the columns. If not, they are `column_1`, `column_2` and so on.
            By default the reader decides.
        quotes: Whether double quotes enclose cells. If not, they are ordinary characters. By default the
            reader decides.
        sheet: The name of the sheet to read, in a workbook.

    Returns:
        None with `out` or `submission`. Otherwise a DataFrame, as from `Export.predict`.

    Example:
        >>> table = tunesemble.predict("runs/first", ["A fine film."], "topic")
        >>> tunesemble.predict("runs/first", "new.csv", "topic", out="predictions.parquet")
    """
    from tunesemble.core.config.sources import ReadOptions
    from tunesemble.ensembling.export.serving import Export
    from tunesemble.predicting import predict_to_file

    model = Export(export, trust_code=trust_code)
    if out is None and submission is None:
        return model.predict(
            data, task, encoding, abstain_below=abstain_below, header=header, quotes=quotes, sheet=sheet
        )
    predict_to_file(
        model,
        data,
        task,
        out or "-",
        submission,
        ReadOptions(encoding, header, quotes, sheet),
        abstain_below,
    )
    return None


@refuses_windows
@shown_as("evaluation")
def evaluate(
    export: Location,
    data: Source,
    task: str | None = None,
    *,
    against: Location | None = None,
    trust_code: bool = False,
    encoding: str = "utf-8",
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> dict[str, Any]:
    """Score an export on labelled data.

    Args:
        export: An export's folder, or a study folder, which stands for its export.
        data: A file or a DataFrame with the task's text and label columns.
        task: The task's name. It may be left out if there is only one.
        against: Another export, to compare with row by row.
        trust_code: Whether to run the plugins that either export carries, if it needs any.
        encoding: The encoding of a text file.
        header: Whether the first row names the columns. If not, they are `column_1`, `column_2` and so on.
            By default the reader decides.
        quotes: Whether double quotes enclose cells. If not, they are ordinary characters. By default the
            reader decides.
        sheet: The name of the sheet to read, in a workbook.

    Returns:
        The `metric`, its `score` with the 95% interval from `low` to `high`, and the count of `rows`. With
        `against`, also that export's score and the paired `gain` over it.

    Example:
        >>> tunesemble.evaluate("runs/first", "labelled.csv", "topic")["score"]
    """
    from tunesemble.ensembling.export.serving import Export

    model, rival = (
        Export(export, trust_code=trust_code),
        Export(against, trust_code=trust_code) if against else None,
    )
    return model.evaluate(data, task, rival, encoding, header=header, quotes=quotes, sheet=sheet)
