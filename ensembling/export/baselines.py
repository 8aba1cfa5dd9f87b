"""The models that an ensemble is measured against. A new one is a function and an entry in `BASELINES`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tunesemble.core.models.spec import ModelSpec, Spec, TfidfSpec
from tunesemble.core.scores import Estimate
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint, first_baseline, kept_checkpoints, leader
from tunesemble.ensembling.combine.answers import Threshold, recentre
from tunesemble.ensembling.records import Selection, digest_of
from tunesemble.ensembling.scores import own_thresholds

if TYPE_CHECKING:
    from tunesemble.ensembling.export.committee import Committee


@dataclass(frozen=True)
class Baseline:
    # Of all that decides its predictions. A stored holdout score is used again only under the same digest.
    digest: str
    # Loads what predicts for it, which a report never asks for. None once its weights are gone.
    load: "Callable[[], Committee] | None"
    dev: float | None = None
    # The ensemble's paired gain over it, where both are scored on dev rows that they were not chosen on.
    dev_gain: Estimate | None = None
    checkpoint: str | None = None


@dataclass(frozen=True)
class BaselineKind:
    title: str  # reads well after "the"
    find: Callable[[StudyFolder, Selection, str], Baseline | None]  # for the task so named
    dev_in_sample: bool = False  # its dev score is the best of several, and so overestimates


def best_single(folder: StudyFolder, selection: Selection, task: str) -> Baseline:
    contest = selection.tasks[task].contest
    single = contest.best_single
    checkpoint = selection.checkpoint(single.name, folder.checkpoints())
    source = selection.sources.get(single.name) or checkpoint
    digest = digest_of([source and source.weights_sha256, single.threshold])
    load = _loader(folder, checkpoint, task, single.threshold)
    return Baseline(digest, load, single.score, contest.gain, single.name)


def first_trial(folder: StudyFolder, selection: Selection, task: str) -> Baseline | None:
    if (first := first_baseline(folder.trials(), folder.tasks[task])) is None:
        return None
    dev = None if selection.tasks[task].contest.not_measured else first.scores[task]
    load = _loader(folder, first, task, None)
    return Baseline(digest_of([first.weights_sha256, None]), load, dev, checkpoint=first.name)


def linear_baseline(
    folder: StudyFolder, selection: Selection, task: str, *, kind: type[Spec]
) -> Baseline | None:
    """The best of that kind. If members learn from dev, so does it, or the comparison would be unfair."""
    trials = [trial for trial in folder.trials() if trial.is_baseline and isinstance(trial.spec, kind)]
    if (best := leader(trials, folder.tasks[task])) is None:
        return None
    dev = None if selection.tasks[task].contest.not_measured else best.scores[task]
    learns_dev = bool(set(selection.with_dev) & set(selection.tasks[task].members))
    load = _loader(folder, best, task, None, learns_dev)
    return Baseline(digest_of([best.weights_sha256, learns_dev]), load, dev, checkpoint=best.name)


def _loader(
    folder: StudyFolder,
    checkpoint: Checkpoint | None,
    task: str,
    threshold: Threshold,
    learns_dev: bool = False,
) -> "Callable[[], Committee] | None":
    if checkpoint is None or checkpoint not in kept_checkpoints(folder.trials()):
        return None
    return partial(_alone, folder, checkpoint, task, threshold, learns_dev)


def _alone(
    folder: StudyFolder, checkpoint: Checkpoint, task: str, threshold: Threshold, learns_dev: bool
) -> "Committee":
    # These import torch.
    from tunesemble.core.store.stored_model import StoredModel
    from tunesemble.core.training.retraining import with_dev
    from tunesemble.ensembling.export.committee import Committee

    if threshold is None:
        dev = folder.examples(task, "dev")
        threshold = own_thresholds(
            folder.tasks[task], read_predictions(folder, checkpoint, task, dev["key"]), dev
        )
    if learns_dev:
        checkpoint = with_dev(folder, [checkpoint]).get(checkpoint.name, checkpoint)
    model = StoredModel.of_checkpoint(folder, checkpoint)
    return Committee(task, [model], lambda ask: recentre(ask(0, slice(None)), threshold))


# In the order in which they are shown. A name is also the baseline's key in summary.json.
BASELINES: dict[str, BaselineKind] = {
    "best_single": BaselineKind("best single", best_single),
    "first_trial": BaselineKind("first trial", first_trial, dev_in_sample=True),
    "frozen_encoder": BaselineKind(
        "linear model on a frozen encoder", partial(linear_baseline, kind=ModelSpec)
    ),
    "tfidf": BaselineKind("linear model on TF-IDF", partial(linear_baseline, kind=TfidfSpec)),
}

# task -> baseline's name -> baseline
Baselines = dict[str, dict[str, Baseline]]


def find_baselines(folder: StudyFolder, selection: Selection) -> Baselines:
    return {
        task: {
            name: found for name, kind in BASELINES.items() if (found := kind.find(folder, selection, task))
        }
        for task in selection.tasks
    }


def title_of(name: str) -> str:
    """A summary may hold a baseline that this release does not know."""
    return BASELINES[name].title if name in BASELINES else name.replace("_", " ")
