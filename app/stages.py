"""The stages that follow a search: choosing the ensemble, exporting it, and distilling it."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tunesemble.core.config.schema import parse
from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.config.study import Ensembling
from tunesemble.core.config.study_file import Changes
from tunesemble.core.errors import InputError
from tunesemble.core.store.cache import CACHE
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.lease import Lease
from tunesemble.core.store.openings import secure_count
from tunesemble.core.store.records import kept_checkpoints
from tunesemble.ensembling.export.baselines import find_baselines
from tunesemble.ensembling.export.distillation import DISTILLATION
from tunesemble.ensembling.records import Selection
from tunesemble.ensembling.selection import check_settings, freeze_ensemble, read_selection
from tunesemble.reports.progress import StatusLine
from tunesemble.reports.summary import SUMMARY, read_summary, summarise
from tunesemble.reports.terminal import say
from tunesemble.reports.tracking.tracker import Tracker
from tunesemble.search.tune.launch import with_a_gpu

if TYPE_CHECKING:
    from tunesemble.ensembling.export.serving import Export

Location = str | os.PathLike[str]


def ensemble_only(location: Location, changes: dict[str, Any]) -> dict[str, Any]:
    folder = StudyFolder(location).with_plugins()
    settings = parse(Ensembling, folder.study.ensemble.model_dump() | changes)
    check_settings(settings)
    with Lease(folder.storage):
        return freeze_ensemble(folder, settings).to_dict()


def export_and_score(folder: StudyFolder, selection: Selection, holdout: bool) -> dict[str, Any]:
    """`selection` is the one in the folder."""
    from tunesemble.reports.html.page import write_report

    secure_count(folder.storage)
    if selection.with_dev:
        say(f"Training {len(selection.with_dev)} of the members again, now with the dev rows.", stderr=True)
    say("Exporting the ensemble and checking it against dev.", stderr=True)
    summary = with_a_gpu(_export_and_score, folder, holdout)
    write_report(folder)
    say(f"The export, predictions, summary and report.html are in {folder.storage.url()}", stderr=True)
    return summary


def _export_and_score(folder: StudyFolder, holdout: bool) -> dict[str, Any]:
    from tunesemble.ensembling.export.scoring import holdout_scores, predict_tests
    from tunesemble.ensembling.export.writing import export_selection
    from tunesemble.reports.mlflow_model import add_mlflow_model

    selection = _frozen_selection(folder)
    export = export_selection(folder, selection, add_mlflow_model, to_score=holdout)
    # From here on an older summary would describe another model.
    folder.storage.remove(SUMMARY)
    predict_tests(folder, export)
    baselines = find_baselines(folder, selection)
    summary = summarise(
        folder,
        selection,
        baselines,
        holdout_scores(folder, export, baselines, may_open=holdout),
        export.manifest["with_dev"],
    )
    folder.storage.write_json(SUMMARY, summary.to_dict())
    return summary.to_dict()


def _frozen_selection(folder: StudyFolder) -> Selection:
    selection = read_selection(folder)
    assert selection is not None
    return selection


def export_only(location: Location, holdout: bool) -> dict[str, Any]:
    folder = StudyFolder(location).with_plugins()
    with Lease(folder.storage), Tracker(folder):
        return export_and_score(folder, _current_selection(folder), holdout)


def _current_selection(folder: StudyFolder) -> Selection:
    selection = read_selection(folder)
    if selection is None:
        return freeze_ensemble(folder, folder.study.ensemble)
    kept = {checkpoint.name for checkpoint in kept_checkpoints(folder.trials())}
    if selection.is_current(folder.checkpoints()) and kept.issuperset(selection.members):
        return selection
    say("The checkpoints have changed since the ensemble was chosen, so it is chosen again.", stderr=True)
    return freeze_ensemble(folder, selection.settings)


def distill_export(
    location: Location,
    changes: Changes,
    student: bool | None,
    unlabelled: Sequence[Any],
    reading: ReadOptions,
    holdout: bool,
) -> dict[str, Any]:
    from tunesemble.ensembling.export.distilling.distiller import recipe_changes
    from tunesemble.ensembling.export.distilling.texts import read_unlabelled

    if unlabelled and student is False:
        raise InputError("Only a student learns from unlabelled text. Leave out --no-student.")
    folder = StudyFolder(location).with_plugins()
    with Lease(folder.storage), ExitStack() as cleanup:
        recipe = recipe_changes(folder, _scored_export(folder)[0], changes)
        files = {}  # A worker sees only the study folder.
        tasks = [folder.tasks[name] for name in recipe["tasks"]]
        for name, rows in read_unlabelled(unlabelled, tasks, reading).items():
            files[name] = f"{CACHE}/unlabelled-{folder.place(name)}.parquet"
            cleanup.callback(folder.storage.remove, files[name])
            folder.storage.write_table(files[name], rows)
        secure_count(folder.storage)
        arguments = folder, recipe, student, files, holdout
        if "encoder" in recipe:  # Workers are given only the trials' encoders.
            return _distill(*arguments)
        return with_a_gpu(_distill, *arguments)


def _scored_export(folder: StudyFolder) -> tuple["Export", dict[str, float | None]]:
    """With its dev scores."""
    from tunesemble.ensembling.export.serving import Export

    location = folder.storage.url()
    if (summary := read_summary(folder)) is None:
        raise InputError(f"{location} has no export to learn from. Run `export` first.")
    export = Export(folder.storage.url("export"), trust_code=[p.sha256 for p in folder.plugins])
    if export.manifest["digest"] != summary.digest:
        raise InputError(
            f"The export in {location} is not the one that {SUMMARY} describes. Run `export` first."
        )
    return export, {name: task.dev for name, task in summary.tasks.items()}


def _distill(
    folder: StudyFolder, recipe: dict[str, Any], student: bool | None, files: dict[str, str], holdout: bool
) -> dict[str, Any]:
    from tunesemble.ensembling.export.distilling.distill import distill
    from tunesemble.ensembling.export.distilling.distiller import Request
    from tunesemble.reports.mlflow_model import add_mlflow_model

    unlabelled = {name: folder.storage.read_table(file) for name, file in files.items()}
    request = Request(recipe, student, unlabelled, holdout)
    with StatusLine() as line:
        result = distill(folder, *_scored_export(folder), request, add_mlflow_model, line.show).to_dict()
    folder.storage.write_json(DISTILLATION, result)
    return result


def refit_export(location: Location) -> dict[str, Any]:
    folder = StudyFolder(location).with_plugins()
    with Lease(folder.storage):
        count = len(_current_selection(folder).members)
        say("Training the members again, on every labelled row.", stderr=True)
        return {"export": with_a_gpu(_refit, folder), "members": count}


def _refit(folder: StudyFolder) -> str:
    from tunesemble.ensembling.export.refit import REFIT, refit
    from tunesemble.reports.mlflow_model import add_mlflow_model

    selection = _frozen_selection(folder)
    with StatusLine() as line:
        refit(
            folder,
            selection,
            add_mlflow_model,
            lambda done: line.show(f"{done} of {len(selection.members)} members trained", done),
        )
    return folder.storage.url(REFIT)
