"""The only code that reads the sealed rows. It takes a finished export, so no choice can depend on them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.folder import StudyFolder
from tunesemble.core.records import first_baseline, kept_checkpoints
from tunesemble.core.storage import file_name
from tunesemble.core.stored_model import StoredModel
from tunesemble.ensembling.prediction_files import open_text, write_csv
from tunesemble.ensembling.serving import Export, compared, scored
from tunesemble.ensembling.thresholds import recentre

# (the holdout, the export's members' predictions for it by name) -> a baseline's predictions
Predictor = Callable[[pd.DataFrame, dict[str, np.ndarray]], np.ndarray]
# task -> baseline's name -> its predictor
Baselines = dict[str, dict[str, Predictor]]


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
        task, ensemble = export.tasks[name], export.ensembles[name]
        outputs = export.member_predictions(name, holdout)
        predictions = ensemble.scorable(ensemble.combine(outputs))
        made = dict(zip(export.manifest["tasks"][name]["members"], outputs, strict=True))
        scores[name] = {
            "holdout": scored(task, predictions, holdout),
            **{
                baseline: compared(task, predictions, predict(holdout, made), holdout)
                for baseline, predict in baselines[name].items()
            },
        }
    folder.storage.write_json(file, opening | {"tasks": scores})
    return scores


def search_baselines(folder: StudyFolder, selection: dict[str, Any]) -> Baselines:
    """The best single checkpoint and the first trial, as far as their weights are still there."""
    trials = folder.trials()
    kept = {checkpoint.name: checkpoint for checkpoint in kept_checkpoints(trials)}

    def predictor(name: str, task: str, threshold: float | None) -> Predictor:
        def predict(examples: pd.DataFrame, made: dict[str, np.ndarray]) -> np.ndarray:
            if name not in made:
                made[name] = StoredModel.of_checkpoint(folder, kept[name]).predict(task, examples)
            return recentre(made[name], threshold)

        return predict

    baselines: Baselines = {}
    for task, entry in selection["tasks"].items():
        single, first = entry["contest"]["best_single"], first_baseline(trials, folder.tasks[task])
        wanted = {
            "best_single": (single["name"], single["threshold"]),
            "first_trial": (first.name if first else "", None),
        }
        baselines[task] = {
            role: predictor(name, task, threshold)
            for role, (name, threshold) in wanted.items()
            if name in kept
        }
    return baselines


def predict_tests(folder: StudyFolder, export: Export) -> None:
    """No file of an earlier ensemble is left. Any other in the directory is the user's."""
    files = {name: f"predictions/{file_name(name)}.csv" for name in folder.tasks}
    for file in files.values():
        folder.storage.remove(file)
    for name in export.tasks:
        if (test := _sealed(folder, name, "test")) is not None:
            chunks = (test[start : start + 20_000] for start in range(0, len(test), 20_000))
            with folder.storage.creating(files[name]) as draft, open_text(draft) as opened:
                write_csv((export.predict_examples(name, chunk) for chunk in chunks), opened)
