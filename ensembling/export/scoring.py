"""The only code that reads the sealed rows. It takes a finished export, so no choice can depend on them."""

import time

import pandas as pd

from tunesemble.core.data.kinds import READERS
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.openings import Opening, TaskScores, read_openings, record_opening
from tunesemble.core.store.ownership import rewriting
from tunesemble.core.store.storage import file_name
from tunesemble.ensembling.export.baselines import Baseline, Baselines
from tunesemble.ensembling.export.committee import chunks, predict_together
from tunesemble.ensembling.export.prediction_files import open_text, write_csv
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.records import digest_of
from tunesemble.ensembling.scores import compared, scored


def _sealed(folder: StudyFolder, task: str, split: str) -> pd.DataFrame | None:
    return folder.read_split(task, split) if folder.row_counts(split)[task] else None


def labelled_besides_train(folder: StudyFolder, task: str) -> pd.DataFrame:
    """Dev and the holdout, for a refit to learn from. A class that train lacks has no output to learn."""
    rows = pd.concat([folder.examples(task, "dev"), _sealed(folder, task, "holdout")], ignore_index=True)
    known = folder.tasks[task]
    rows["label"] = READERS[known.kind].without_unknown(rows["label"], known)
    return rows[~READERS[known.kind].has_unknown(rows["label"], known)]


def predictor_digest(export: Export, task: str) -> str:
    """Of all that decides an export's predictions for one task."""
    retrained = [export.members[name].sha256 for name in export.manifest.get("with_dev", ())]
    return digest_of(
        [export.manifest["digest"], task, export.ensembles[task].to_dict()["calibration"], *retrained]
    )


def holdout_scores(
    folder: StudyFolder, export: Export, baselines: Baselines, may_open: bool
) -> dict[str, TaskScores]:
    """The export and its baselines in one counted opening. The same ensemble never costs a second.

    A stored score is used only for the very model that it measured. Without `may_open`, only those are given.
    """
    digest = export.manifest["digest"]
    earlier = next((each for each in read_openings(folder.storage) if each.digest == digest), None)
    opening = earlier or Opening(digest=digest, created=time.time())
    scores = {
        name: known
        for name, stored in (opening.tasks or {}).items()
        if name in export.tasks
        and (known := _still_valid(stored, predictor_digest(export, name), baselines[name]))
    }

    def is_lacking(task: str) -> bool:
        wanted = {name for name, baseline in baselines[task].items() if baseline.load}
        return task not in scores or not wanted <= scores[task].baselines.keys()

    lacking = [name for name in export.tasks if may_open and is_lacking(name)]
    holdouts = {name: rows for name in lacking if (rows := _sealed(folder, name, "holdout")) is not None}
    if holdouts:
        record_opening(folder.storage, opening)  # It counts before any row is scored.
        for name, holdout in holdouts.items():
            scores[name] = _score(export, name, holdout, baselines[name], scores.get(name))
        record_opening(folder.storage, opening.model_copy(update={"tasks": scores}))
    return scores


def _still_valid(stored: TaskScores, digest: str, baselines: dict[str, Baseline]) -> TaskScores | None:
    if stored.digests.get("holdout") != digest:
        return None
    same = [name for name, baseline in baselines.items() if stored.digests.get(name) == baseline.digest]
    return stored.model_copy(update={"baselines": {n: c for n, c in stored.baselines.items() if n in same}})


def _score(
    export: Export, name: str, holdout: pd.DataFrame, baselines: dict[str, Baseline], known: TaskScores | None
) -> TaskScores:
    task, comparisons = export.tasks[name], dict(known.baselines) if known else {}
    rivals = {key: each.load() for key, each in baselines.items() if each.load and key not in comparisons}
    combined, *theirs = predict_together([export.committee(name), *rivals.values()], holdout)
    ours = export.ensembles[name].scorable(combined)
    comparisons |= {
        key: compared(task, ours, each, holdout) for key, each in zip(rivals, theirs, strict=True)
    }
    digests = {"holdout": predictor_digest(export, name)} | {
        key: baselines[key].digest for key in comparisons
    }
    return TaskScores(holdout=scored(task, ours, holdout, combined), baselines=comparisons, digests=digests)


def predict_tests(folder: StudyFolder, export: Export) -> None:
    """No file of an earlier ensemble is left. Any other in the directory is the user's."""
    with rewriting(folder.storage, "predictions") as draft:
        for name in export.tasks:
            if (test := _sealed(folder, name, "test")) is not None:
                with open_text(draft / f"{file_name(name)}.csv") as file:
                    write_csv((export.predict_examples(name, chunk) for chunk in chunks(test)), file)
