"""A task's predictions against its labelled examples, as records."""

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.intervals import interval, paired_interval
from tunesemble.core.metrics import class_report
from tunesemble.core.scores import ClassScores, Comparison, Estimate, Score


def scored(task: Task, predictions: np.ndarray, examples: pd.DataFrame) -> Score:
    labels, groups = examples["label"].to_numpy(), examples["group"].to_numpy()
    found = interval(task.metric, predictions, labels, groups)
    classes = (
        ClassScores(names=list(task.classes), **class_report(predictions, labels)) if task.classes else None
    )
    return Score(score=found.score, low=found.low, high=found.high, rows=len(labels), classes=classes)


def compared(task: Task, predictions: np.ndarray, baseline: np.ndarray, examples: pd.DataFrame) -> Comparison:
    labels, groups = examples["label"].to_numpy(), examples["group"].to_numpy()
    found = interval(task.metric, baseline, labels, groups)
    gain = Estimate.model_validate(paired_interval(task.metric, predictions, baseline, labels, groups))
    return Comparison(score=found.score, low=found.low, high=found.high, gain=gain)
