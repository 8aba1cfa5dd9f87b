"""Compares single models on dev. None of them may have learnt from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np
from torch import Tensor

from tunesemble.core.data.kinds import label_array
from tunesemble.core.hardware import best_device
from tunesemble.core.intervals import group_codes, paired_interval
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.spec import AnySpec, ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.store.token_store import read_encoded
from tunesemble.ensembling.combine.answers import Calibration
from tunesemble.ensembling.combine.kinds import KINDS
from tunesemble.ensembling.combine.losses import smooth_loss
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.ensembling.combine.thresholds import recentre

# The share by which a model must lower the loss to unseat a simpler one.
LEAST_LEAD = 0.005

type Predictions = Mapping[str, np.ndarray]  # on dev, by task
type Shares = Sequence[tuple[Checkpoint, float]]


@dataclass(frozen=True)
class Candidate:
    method: Literal["checkpoint", "soup", "student"]
    spec: AnySpec
    # The checkpoints whose weights it averages. A student started from that average.
    shares: Shares
    predictions: Predictions
    loss: float
    # A student's weights, and how far they are along the way that its training took.
    weights: dict[str, Tensor] | None = None
    reach: float = 1.0


class Judge:
    def __init__(self, folder: StudyFolder, tasks: Sequence[str]) -> None:
        self.folder = folder
        self.dev = {name: folder.examples(name, "dev") for name in tasks}
        self._samples = {}
        for name, rows in self.dev.items():
            labels = label_array(rows, folder.tasks[name])
            metric = METRICS[folder.tasks[name].metric].suited_to(labels)
            groups = group_codes(rows["group"].to_numpy(), len(rows))
            self._samples[name] = Sample(np.empty(0), labels, metric, groups)

    def sample(self, task: str, models: Sequence[Predictions]) -> Sample:
        return replace(self._samples[task], predictions=np.stack([model[task] for model in models]))

    def stored(self, checkpoint: Checkpoint) -> Predictions:
        return {
            name: read_predictions(self.folder, checkpoint, name, rows["key"])
            for name, rows in self.dev.items()
        }

    def predict(self, spec: ModelSpec, weights: Mapping[str, Tensor]) -> Predictions:
        model = load_model(spec, weights, best_device())
        splits = zip(spec.tasks, read_encoded(self.folder, spec, "dev"), strict=True)
        return {
            task.name: predict_pooled(model, place, pool_all(model, place, split.sides))
            for place, (task, split) in enumerate(splits)
            if task.name in self.dev
        }

    def ranked(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Best first by the metric, as the contest ranks them; with several tasks, by the sum of ranks."""
        made = [self.stored(checkpoint) for checkpoint in checkpoints]
        ranks = np.sum([self.sample(task, made).ranking.argsort() for task in self.dev], 0) if made else []
        return [checkpoints[index] for index in np.argsort(ranks, kind="stable")]

    def loss(self, predictions: Predictions) -> float:
        """The mean logarithm of the tasks' smooth losses, so that a tenth less counts alike in each.

        It is far less noisy than accuracy, and it is taken after calibration, which the result will get.
        """
        if not all(np.isfinite(values).all() for values in predictions.values()):
            return np.inf
        return fmean(np.log(max(self._loss(task, predictions), 1e-12)) for task in self.dev)

    def _loss(self, task: str, predictions: Predictions) -> float:
        sample, row_weights = self.sample(task, [predictions]), None
        if sample.classes:
            kind, made = KINDS[sample.metric.kind], sample.predictions[0]
            calibration = kind.fit_calibration(sample, made, sample.labels, Calibration(1.0))
            sample = replace(sample, predictions=kind.calibrate(calibration, made)[None])
            # With two classes a threshold makes up for neglecting the rarer one. With more, nothing does.
            if sample.metric.averages_classes and sample.labels.ndim == 1 and made.shape[1] > 2:
                row_weights = 1 / np.bincount(sample.labels)[sample.labels]
        return float(smooth_loss(sample, row_weights)([], np.array([0]))[0])

    def scorable(self, task: str, predictions: Predictions) -> np.ndarray:
        """With the thresholds that suit them."""
        sample, made = self.sample(task, [predictions]), predictions[task]
        return recentre(made, KINDS[sample.metric.kind].fit_threshold(sample, made, sample.labels))

    def choose(self, candidates: Sequence[Candidate]) -> Candidate:
        """The first stays, unless a later one has a lower loss and is clearly worse by no task's metric."""
        best = candidates[0]
        for rival in candidates[1:]:
            if rival.loss < best.loss - LEAST_LEAD and not self._is_worse(rival, candidates[0]):
                best = rival
        return best

    def _is_worse(self, rival: Candidate, first: Candidate) -> bool:
        for task, sample in self._samples.items():
            ours, theirs = (self.scorable(task, each.predictions) for each in (rival, first))
            if paired_interval(sample.metric.name, ours, theirs, sample.labels, sample.groups).high < 0:
                return True
        return False
