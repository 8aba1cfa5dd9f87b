"""A task's predictions against its labelled examples, as records."""

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.data.kinds import label_array
from tunesemble.core.intervals import interval, paired_interval, why_not_measured
from tunesemble.core.label_thresholds import fit_thresholds
from tunesemble.core.metrics import METRICS
from tunesemble.core.scores import UNMEASURED, ClassScores, Comparison, Estimate, Score
from tunesemble.ensembling.combine.kinds import KINDS

MOST_CLASSES_NAMED = 3
# No one of these tells the whole story, so each is given beside the others.
LABEL_METRICS = ("macro_f1", "micro_f1", "mean_average_precision")


def scored(
    task: Task, predictions: np.ndarray, examples: pd.DataFrame, probabilities: np.ndarray | None = None
) -> Score:
    """`predictions` have any threshold applied. `probabilities` are what the user gets, if those differ."""
    labels, groups = label_array(examples, task), examples["group"].to_numpy()
    found = estimate(task, predictions, examples)
    reason = why_not_measured(task.metric, labels, groups, len(task.classes))
    kind, note, classes, others = KINDS[task.kind], None, None, None
    reliable = kind.reliability(predictions if probabilities is None else probabilities, predictions, labels)
    if task.kind == "multilabel":
        others = {
            name: Estimate(**interval(name, predictions, labels, groups).to_dict())
            for name in LABEL_METRICS
            if name != task.metric
        }
    if report := kind.report(predictions, labels):
        classes = ClassScores(names=list(task.classes), **report)
        absent = [name for name, rows in zip(task.classes, classes.support, strict=True) if not rows]
        if absent and reason:
            reason += f", and there is no row of {_named(absent)}"
        elif absent:
            note = f"no row has {_named(absent)}, so the score says nothing of how well that is found"
            if METRICS[task.metric].averages_classes:
                note += "; the interval allows for any F1 there"
    return Score(
        **dict(found),
        rows=len(labels),
        not_measured=reason,
        note=note,
        classes=classes,
        reliability=reliable,
        others=others,
    )


def compared(task: Task, predictions: np.ndarray, baseline: np.ndarray, examples: pd.DataFrame) -> Comparison:
    labels, groups = label_array(examples, task), examples["group"].to_numpy()
    gain = paired_interval(task.metric, predictions, baseline, labels, groups)
    return Comparison(**dict(estimate(task, baseline, examples)), gain=Estimate(**gain.to_dict()))


def estimate(task: Task, predictions: np.ndarray, examples: pd.DataFrame) -> Estimate:
    labels, groups = label_array(examples, task), examples["group"].to_numpy()
    return Estimate(**interval(task.metric, predictions, labels, groups).to_dict())


def own_thresholds(task: Task, predictions: np.ndarray, dev: pd.DataFrame) -> list[float] | None:
    """For a model outside any contest. Only sets of labels cannot be fairly scored without thresholds."""
    if task.kind != "multilabel":
        return None
    return fit_thresholds(METRICS[task.metric], predictions, label_array(dev, task))


def not_measured_by_counts(metric: str, classes: ClassScores | None) -> str | None:
    """Format 1 stored a score whatever its rows, but it also stored how many each class had."""
    if classes is None or classes.confusion is None or not any(classes.support):
        return None
    count = len(classes.support)
    return why_not_measured(metric, np.repeat(np.arange(count), classes.support), classes=count)


def rechecked(metric: str, score: Score) -> Score:
    """A stored score, without its figures if its rows could not support them."""
    reason = score.not_measured or not_measured_by_counts(metric, score.classes)
    return score.model_copy(update=dict(UNMEASURED) | {"not_measured": reason}) if reason else score


def _named(classes: list[str]) -> str:
    if len(classes) > MOST_CLASSES_NAMED:
        return f"{len(classes):,} of the classes"
    return "the class " + " or ".join(repr(name[:60]) for name in classes)
