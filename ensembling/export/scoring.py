"""The only code that reads the sealed rows. It takes a finished export, so no choice can depend on them."""

import time
from typing import Any

import pandas as pd

from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import first_baseline, kept_checkpoints
from tunesemble.core.store.storage import file_name
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.ensembling.combine.thresholds import recentre
from tunesemble.ensembling.export.committee import Committee, chunks, predict_together
from tunesemble.ensembling.export.prediction_files import open_text, write_csv
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.scores import compared, scored

# task -> baseline's name -> what predicts for it
Baselines = dict[str, dict[str, Committee]]


def _sealed(folder: StudyFolder, task: str, split: str) -> pd.DataFrame | None:
    has_rows = folder.manifest["data"][task]["rows"][split]
    return folder.storage.read_table(f"sealed/{folder.place(task)}-{split}.parquet") if has_rows else None


def known_scores(folder: StudyFolder, digest: str) -> dict[str, Any] | None:
    """The holdout scores of this very ensemble, if it has been scored."""
    return next((o["tasks"] for o in folder.openings() if o["digest"] == digest and "tasks" in o), None)


def open_holdout(folder: StudyFolder, export: Export, baselines: Baselines) -> dict[str, Any]:
    """Scores the export and its baselines in one counted opening. The same ensemble never costs a second."""
    digest = export.manifest["digest"]
    holdouts = {name: rows for name in export.tasks if (rows := _sealed(folder, name, "holdout")) is not None}
    if (known := known_scores(folder, digest)) or not holdouts:
        return known or {}
    # Counted before any row is scored. An opening that was interrupted is taken up again.
    digests = [opening["digest"] for opening in folder.openings()]
    file = f"openings/{[*digests, digest].index(digest):04d}.json"
    opening = {"digest": digest, "created": time.time()}
    folder.storage.write_json(file, opening)
    scores = {}
    for name, holdout in holdouts.items():
        committees = [export.scorable_committee(name), *baselines[name].values()]
        predictions, *rivals = predict_together(committees, holdout)
        scores[name] = {"holdout": scored(export.tasks[name], predictions, holdout).to_dict()} | {
            baseline: compared(export.tasks[name], predictions, rival, holdout).to_dict()
            for baseline, rival in zip(baselines[name], rivals, strict=True)
        }
    folder.storage.write_json(file, opening | {"tasks": scores})
    return scores


def search_baselines(folder: StudyFolder, selection: dict[str, Any]) -> Baselines:
    """The best single checkpoint and the first trial, as far as their weights are still there."""
    trials = folder.trials()
    kept = {checkpoint.name: checkpoint for checkpoint in kept_checkpoints(trials)}

    def alone(name: str, task: str, threshold: float | None) -> Committee:
        model = StoredModel.of_checkpoint(folder, kept[name])
        return Committee(task, [model], lambda made: recentre(made[0], threshold))

    baselines: Baselines = {}
    for task, entry in selection["tasks"].items():
        single, first = entry["contest"]["best_single"], first_baseline(trials, folder.tasks[task])
        wanted = {
            "best_single": (single["name"], single["threshold"]),
            "first_trial": (first.name if first else "", None),
        }
        baselines[task] = {
            role: alone(name, task, threshold) for role, (name, threshold) in wanted.items() if name in kept
        }
    return baselines


def predict_tests(folder: StudyFolder, export: Export) -> None:
    """No file of an earlier ensemble is left. Any other in the directory is the user's."""
    files = {name: f"predictions/{file_name(name)}.csv" for name in folder.tasks}
    for file in files.values():
        folder.storage.remove(file)
    for name in export.tasks:
        if (test := _sealed(folder, name, "test")) is not None:
            with folder.storage.creating(files[name]) as draft, open_text(draft) as opened:
                write_csv((export.predict_examples(name, chunk) for chunk in chunks(test)), opened)
