"""From blended predictions to answers: calibrating, deciding and naming. It needs NumPy alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from tunesemble.core.errors import InputError
from tunesemble.core.probabilities import confidences, log_odds, shift_odds, sigmoid, softmax
from tunesemble.core.texts import joined_names

Threshold = float | list[float] | None  # A multi-label task has one for each label.

# Added before the logarithm. Unlike clipping, it keeps the order of the smallest probabilities.
FLOOR = 1e-30
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Calibration:
    temperature: float  # above 1 makes probabilities less extreme
    # Added to the log odds of class 1, or of every label. Only with thresholds, which can move with it.
    shift: float = 0.0

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        return softmax(self.scale(logarithms_of(probabilities)))

    def apply_to_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return sigmoid(label_logits(probabilities) / self.temperature + self.shift)

    def scale(self, logarithms: np.ndarray) -> np.ndarray:
        logits = logarithms / self.temperature
        logits[:, 1] += self.shift
        return logits

    def move(self, threshold: float | list[float]) -> float | list[float]:
        """The threshold that gives the same classes after calibration."""
        if isinstance(threshold, list):
            return self.apply_to_labels(np.array(threshold)).clip(None, 1 - 1e-12).tolist()
        return float(self.apply(np.array([[1 - threshold, threshold]]))[0, 1])


def label_logits(probabilities: np.ndarray) -> np.ndarray:
    """Clipped so late that even a vote's tie-breaks keep their order, which average precision reads."""
    return log_odds(probabilities.astype(np.float64, copy=False), edge=1e-14)


def logarithms_of(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, 0, dtype=np.float64) + FLOOR)


def recentre(probabilities: np.ndarray, threshold: Threshold) -> np.ndarray:
    """Scale the odds so that `threshold` lands on one half, where argmax and every metric expect it."""
    if threshold is None:
        return probabilities
    if isinstance(threshold, list):
        return shift_odds(probabilities, threshold)
    positive = probabilities[:, 1].clip(0, 1)
    scaled = np.stack([(1 - positive) * threshold, positive * (1 - threshold)], axis=1)
    return scaled / np.maximum(scaled.sum(1, keepdims=True), np.finfo(float).tiny)


class ScoreAnswers:
    """Regression, which has least to do. `scorable` predictions have any threshold applied."""

    def calibrate(self, calibration: Calibration, combined: np.ndarray) -> np.ndarray:
        raise NotImplementedError("Scores have no probabilities.")

    def decide(self, scorable: np.ndarray) -> np.ndarray:
        return scorable

    def values(self, classes: Sequence[str]) -> np.ndarray:
        """The classes as the user sees them."""
        return np.array(classes, dtype=object)

    def name(
        self, classes: Sequence[str], decisions: np.ndarray, combined: np.ndarray, abstain_below: float
    ) -> list[Any]:
        """Each row's prediction as the user sees it, or None where it abstains."""
        return decisions.tolist()


class ClassAnswers(ScoreAnswers):
    def calibrate(self, calibration: Calibration, combined: np.ndarray) -> np.ndarray:
        return calibration.apply(combined)

    def decide(self, scorable: np.ndarray) -> np.ndarray:
        return scorable.argmax(1)

    def values(self, classes: Sequence[str]) -> np.ndarray:
        """Whole numbers where every class is one, so that predictions compare equal to the user's labels."""
        if all(map(_WHOLE_NUMBER.fullmatch, classes)):
            return np.array([int(name) for name in classes])
        return super().values(classes)

    def name(
        self, classes: Sequence[str], decisions: np.ndarray, combined: np.ndarray, abstain_below: float
    ) -> list[Any]:
        names = self.values(classes)[decisions].astype(object)
        names[confidences(combined, decisions) < abstain_below] = None
        return names.tolist()


class LabelSetAnswers(ScoreAnswers):
    def calibrate(self, calibration: Calibration, combined: np.ndarray) -> np.ndarray:
        return calibration.apply_to_labels(combined)

    def decide(self, scorable: np.ndarray) -> np.ndarray:
        return scorable > 0.5

    def name(
        self, classes: Sequence[str], decisions: np.ndarray, combined: np.ndarray, abstain_below: float
    ) -> list[Any]:
        """Empty for a row with none of the labels, and None for one that lost them all to the cutoff."""
        kept = decisions & (combined >= abstain_below)
        lost = (decisions.any(1) & ~kept.any(1)).tolist()
        return [
            None if gone else names for names, gone in zip(joined_names(classes, kept), lost, strict=True)
        ]


ANSWERS: dict[str, ScoreAnswers] = {
    "regression": ScoreAnswers(),
    "classification": ClassAnswers(),
    "multilabel": LabelSetAnswers(),
}


def check_cutoff(abstain_below: float, task: str, classes: Sequence[str]) -> None:
    if not (isinstance(abstain_below, Real) and 0 <= abstain_below <= 1):
        raise InputError(f"abstain_below must be a probability from 0 to 1, not {abstain_below!r}.")
    if abstain_below and not classes:
        raise InputError(f"{task!r} predicts scores, which have no confidence. Leave out abstain_below.")
