"""The verbs, for Python and for the command line. Each imports only what it needs, so that all start quickly.

`study` is a study file, or a mapping with the same keys in which DataFrames may stand for files.
`set` changes it, as {"search.trials": 8} or ["search.trials=8"]. `out` is the study folder (runs/NAME).
`encoding`, `header`, `quotes` and `sheet` say how to read a file, like the task keys of those names.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from tunesemble.core.config.study_file import Changes, StudySource
    from tunesemble.core.data.tables import Source
    from tunesemble.ensembling.export.serving import Data, Export

__all__ = [
    "check",
    "demo",
    "distill",
    "ensemble",
    "evaluate",
    "export",
    "init",
    "load",
    "predict",
    "report",
    "run",
    "search",
    "status",
    "train",
    "ui",
]

Location = str | os.PathLike[str]


def init(
    data: Location,
    *,
    out: Location = "study.yaml",
    encoding: str = "utf-8",
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> str:
    """Write a commented study file for a folder of tables, and return its path."""
    from tunesemble.core.config.sources import ReadOptions
    from tunesemble.starter import write_starter

    return write_starter(data, out, ReadOptions(encoding, header, quotes, sheet))


def check(study: StudySource, *, out: Location | None = None, set: Changes = ()) -> dict[str, Any]:
    """Validate the study and describe its data. Writes nothing."""
    from tunesemble.pipeline import Plan
    from tunesemble.reports.preflight import preflight

    plan = Plan(study, out, set)
    result = preflight(
        plan.study, plan.dataset, plan.space.sample_specs, plan.space.planned_trials(), plan.space.find
    )
    return result | {"space": list(plan.space.dimensions)}


def train(study: StudySource, *, out: Location | None = None, set: Changes = ()) -> dict[str, Any]:
    """Train the fixed recipe in this process, without Ray. It is a trial outside the budget."""
    from tunesemble.pipeline import Plan, train_one

    return train_one(Plan(study, out, set))


def search(study: StudySource, *, out: Location | None = None, set: Changes = ()) -> dict[str, Any]:
    """Run trials until the budget is spent, and return the study's `status`."""
    from tunesemble.pipeline import Plan, search_only

    return search_only(Plan(study, out, set))


def run(
    study: StudySource, *, out: Location | None = None, set: Changes = (), holdout: bool = True
) -> dict[str, Any]:
    """Search, ensemble and export, and return the summary. Run again, it resumes or extends."""
    from tunesemble.pipeline import Plan, run_all

    return run_all(Plan(study, out, set), holdout)


def demo(*, out: Location | None = None, set: Changes = ()) -> dict[str, Any]:
    """`run` on a small synthetic sample with a tiny encoder."""
    from pathlib import Path

    return run(Path(__file__).parent / "sample" / "demo.yaml", out=out, set=set)


def ensemble(
    folder: Location,
    *,
    combiner: str | None = None,
    max_members: int | None = None,
    max_total: int | None = None,
    folds: int | None = None,
) -> dict[str, Any]:
    """Choose each task's ensemble from the stored dev predictions. A setting not given is the study's."""
    from tunesemble.stages import ensemble_only

    given = {"combiner": combiner, "max_members": max_members, "max_total": max_total, "folds": folds}
    return ensemble_only(folder, {key: value for key, value in given.items() if value is not None})


def export(folder: Location, *, holdout: bool = True) -> dict[str, Any]:
    """Export the chosen ensemble, score it on the holdout, predict the test files, and return the summary."""
    from tunesemble.stages import export_only

    return export_only(folder, holdout)


def distill(folder: Location, *, set: Changes = (), holdout: bool = True) -> dict[str, Any]:
    """Train one multitask model from the export. `set` changes its recipe, as {"recipe.epochs": 5}."""
    from tunesemble.stages import distill_export

    return distill_export(folder, set, holdout)


def report(folder: Location) -> str:
    """Write report.html and its tables for a study, finished or not, and return the page's location."""
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.reports.html.page import write_report

    return write_report(StudyFolder(folder))


def status(folder: Location) -> dict[str, Any]:
    """The trials so far and each task's leader."""
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.reports.status import study_status

    return study_status(StudyFolder(folder))


def ui(folder: Location, *, port: int = 5000, browser: bool = False) -> None:
    """Serve the MLflow UI on this study, on loopback, until interrupted."""
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.reports.tracking.ui import serve_ui

    serve_ui(StudyFolder(folder), port, browser)


def load(export: Location) -> Export:
    """An exported ensemble, with `predict` and `evaluate`."""
    from tunesemble.ensembling.export.serving import Export

    return Export(export)


def predict(
    export: Location,
    data: Data,
    task: str | None = None,
    *,
    out: Location | None = None,
    submission: str | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> pd.DataFrame | None:
    """The predictions as a DataFrame; or with `out`, streamed to that file ("-" is standard output)."""
    from tunesemble.core.config.sources import ReadOptions
    from tunesemble.predicting import predict_to_file

    if out is None and submission is None:
        return load(export).predict(data, task, encoding, header=header, quotes=quotes, sheet=sheet)
    predict_to_file(
        load(export), data, task, out or "-", submission, ReadOptions(encoding, header, quotes, sheet)
    )
    return None


def evaluate(
    export: Location,
    data: Source,
    task: str | None = None,
    *,
    against: Location | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> dict[str, Any]:
    """The score on labelled data, with a 95% interval; with `against`, the paired gain over that export."""
    return load(export).evaluate(
        data, task, load(against) if against else None, encoding, header=header, quotes=quotes, sheet=sheet
    )
