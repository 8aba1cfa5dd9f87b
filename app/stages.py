"""The stages that follow a search: choosing the ensemble, exporting it, and distilling it."""

import os
from typing import Any

from tunesemble.core.config.schema import parse
from tunesemble.core.config.study import Ensembling
from tunesemble.core.config.study_file import Changes
from tunesemble.core.errors import InputError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.lease import Lease
from tunesemble.ensembling.selection import SELECTION, check_settings, choose
from tunesemble.reports.progress import StatusLine
from tunesemble.reports.summary import SUMMARY, summarise
from tunesemble.reports.terminal import say
from tunesemble.reports.tracking.tracker import Tracker

Location = str | os.PathLike[str]


def freeze_ensemble(folder: StudyFolder, settings: Ensembling) -> dict[str, Any]:
    selection = choose(folder, settings)
    folder.storage.write_json(SELECTION, selection)
    return selection


def ensemble_only(location: Location, changes: dict[str, Any]) -> dict[str, Any]:
    folder = StudyFolder(location)
    settings = parse(Ensembling, folder.study.ensemble.model_dump() | changes)
    check_settings(settings)
    with Lease(folder.storage):
        return freeze_ensemble(folder, settings)


def export_and_score(folder: StudyFolder, selection: dict[str, Any], holdout: bool) -> dict[str, Any]:
    from tunesemble.ensembling.export.scoring import (
        known_scores,
        open_holdout,
        predict_tests,
        search_baselines,
    )
    from tunesemble.ensembling.export.writing import export_selection
    from tunesemble.reports.html.page import write_report
    from tunesemble.reports.mlflow_model import add_mlflow_model

    say("Exporting the ensemble and checking it against dev.", stderr=True)
    export = export_selection(folder, selection, add_mlflow_model)
    # From here on an older summary would describe another model.
    folder.storage.remove(SUMMARY)
    predict_tests(folder, export)
    if holdout:
        scores = open_holdout(folder, export, search_baselines(folder, selection))
    else:
        scores = known_scores(folder, selection["digest"]) or {}
    summary = summarise(folder, selection, scores)
    folder.storage.write_json(SUMMARY, summary)
    write_report(folder)
    say(f"The export, predictions, summary and report.html are in {folder.storage.url()}", stderr=True)
    return summary


def export_only(location: Location, holdout: bool) -> dict[str, Any]:
    folder = StudyFolder(location)
    with Lease(folder.storage), Tracker(folder):
        return export_and_score(folder, _current_selection(folder), holdout)


def _current_selection(folder: StudyFolder) -> dict[str, Any]:
    if not folder.storage.exists(SELECTION):
        return freeze_ensemble(folder, folder.study.ensemble)
    selection = folder.storage.read_json(SELECTION)
    if selection["checkpoints"] == len(folder.checkpoints()):
        return selection
    say("The checkpoints have changed since the ensemble was chosen, so it is chosen again.", stderr=True)
    return freeze_ensemble(folder, parse(Ensembling, selection["settings"]))


def distill_export(location: Location, changes: Changes, holdout: bool) -> dict[str, Any]:
    from tunesemble.ensembling.export.distill import DISTILLED, distill, student_spec
    from tunesemble.ensembling.export.serving import Export
    from tunesemble.reports.mlflow_model import add_mlflow_model

    folder = StudyFolder(location)
    if not folder.storage.exists(SUMMARY):
        raise InputError(f"{location} has no export to learn from. Run `export` first.")
    with Lease(folder.storage), StatusLine() as line:
        teacher = Export(folder.storage.url("export"))
        spec = student_spec(folder, teacher, changes)
        result = distill(
            folder, teacher, spec, holdout, add_mlflow_model, lambda done: line.show(f"distilled {done:.0%}")
        )
        folder.storage.write_json(f"{DISTILLED}.json", result)
        return result
