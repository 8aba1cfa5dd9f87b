"""The frozen result of a fit: all that is needed to combine new predictions."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core.errors import InputError
from tunesemble.ensembling.combine.answers import ANSWERS, Calibration, Threshold, recentre
from tunesemble.ensembling.combine.arrays import as_numbers, read_label_predictions, read_predictions
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.cascade import Ask, Stage, run_cascade


@dataclass(frozen=True)
class Ensemble:
    """What `fit` returns: the chosen models, and how to combine their predictions.

    Attributes:
        combiner: The winning combiner's name.
        members: The chosen models' indices; `weights` has each one's share.
        threshold: With two classes, under macro F1 or Matthews: the uncalibrated probability of class 1
            above which that class is predicted. With sets of labels, always: a list with one for each label.
        calibration: What is applied to the combined probabilities. It changes no predicted class.
        contest: Every combiner's scores, and why this one won. docs/ensembling.md lists the keys.
        cascade: If members run in turn: after each but the last, the margin at which a row stops.

    Example:
        Store it as JSON, and serve it by running only its members.

        >>> from tunesemble.ensembling import Ensemble, fit
        >>> fitted = fit([[0.6, 0.4, 0.5, 0.5], [0.1, 0.9, 0.2, 0.8]], [0, 1, 0, 1])
        >>> ensemble = Ensemble.from_dict(fitted.to_dict())
        >>> ensemble.members
        [1]
        >>> ensemble.decide(ensemble.combine([[0.7, 0.3]])).tolist()
        [1, 0]
    """

    combiner: str
    blend: Blend
    models: int  # how many were offered to the fit
    classes: int | None  # None for scores
    threshold: Threshold = None
    calibration: Calibration | None = None
    contest: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    cascade: list[Stage] | None = None

    @property
    def kind(self) -> str:
        if isinstance(self.threshold, list):
            return "multilabel"
        return "classification" if self.classes else "regression"

    @property
    def final_threshold(self) -> Threshold:
        """`threshold` on the scale of the probabilities that `combine` gives."""
        if self.calibration and self.threshold is not None:
            return self.calibration.move(self.threshold)
        return self.threshold

    @property
    def members(self) -> list[int]:
        return list(self.blend.members)

    @property
    def weights(self) -> list[float]:
        """Each member's share, for display. A stacker's own coefficients may be negative."""
        sizes = np.abs(self.blend.coefficients)
        return (sizes / (sizes.sum() or 1)).tolist()

    def predict(self, predictions: ArrayLike) -> np.ndarray:
        """What `decide` gives, from every model's predictions, laid out as they were for the fit."""
        return self.decide(self._combine_all(predictions))

    def predict_proba(self, predictions: ArrayLike) -> np.ndarray:
        """Probabilities [rows, classes], from the same input as `predict`."""
        if self.classes is None:
            raise InputError("This ensemble predicts scores, which have no probabilities. Use predict.")
        return self._combine_all(predictions)

    def combine(self, member_predictions: ArrayLike) -> np.ndarray:
        """Probabilities or scores, from only the members' predictions, in the order of `members`."""
        given = _of_models(member_predictions, len(self.members))
        return self.run(lambda place, rows: given[place, rows])

    def run(self, ask: Ask) -> np.ndarray:
        """What `combine` gives, where `ask(place in members, rows)` predicts just those rows."""

        def checked(place: int, rows: np.ndarray | slice) -> np.ndarray:
            given = as_numbers(ask(place, rows), "predictions")[None]
            if not np.isfinite(given).all():
                member = self.members[place]
                raise InputError(f"Model {member}, a member of the ensemble, predicted NaN or infinity.")
            if isinstance(self.threshold, list):
                return read_label_predictions(given, len(self.threshold))[0]
            return read_predictions(given, self.classes)[0]

        combined = run_cascade(self.blend, self.cascade or (), self.threshold, checked)
        return ANSWERS[self.kind].calibrate(self.calibration, combined) if self.calibration else combined

    def scorable(self, combined: np.ndarray) -> np.ndarray:
        """What to hand to a metric, so that it sees the same classes as `decide` gives."""
        return recentre(combined, self.final_threshold)

    def decide(self, combined: np.ndarray) -> np.ndarray:
        """Class indices, scores, or True and False [rows, labels], from the output of `combine`."""
        return ANSWERS[self.kind].decide(self.scorable(combined))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, without the contest."""
        return {key: value for key, value in asdict(self).items() if key != "contest"}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Ensemble":
        """The inverse of `to_dict`. One that was stored without a calibration predicts without one."""
        calibration = stored.get("calibration") and Calibration(**stored["calibration"])
        cascade = stored.get("cascade") and [Stage(**stage) for stage in stored["cascade"]]
        blend = Blend(**stored["blend"])
        return cls(**{**stored, "blend": blend, "calibration": calibration, "cascade": cascade})

    def _combine_all(self, predictions: ArrayLike) -> np.ndarray:
        return self.combine(_of_models(predictions, self.models)[self.members])


def _of_models(predictions: ArrayLike, models: int) -> np.ndarray:
    given = as_numbers(predictions, "predictions")
    if given.ndim < 2 or len(given) != models:
        raise InputError(f"predictions must be {models} models x rows, not of shape {given.shape}.")
    return given
