"""The frozen result of a fit: all that is needed to combine new predictions."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core.errors import InputError
from tunesemble.ensembling.combine.arrays import as_numbers, read_predictions
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.thresholds import recentre


@dataclass(frozen=True)
class Ensemble:
    combiner: str
    blend: Blend
    models: int  # how many were offered to the fit
    classes: int | None  # None for scores
    threshold: float | None = None
    contest: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def members(self) -> list[int]:
        return list(self.blend.members)

    @property
    def weights(self) -> list[float]:
        """Each member's share, for display. A stacker's own coefficients may be negative."""
        sizes = np.abs(self.blend.coefficients)
        return (sizes / (sizes.sum() or 1)).tolist()

    def predict(self, predictions: ArrayLike) -> np.ndarray:
        """Class indices or scores, from every model's predictions, laid out as they were for the fit."""
        return self.decide(self._combine_all(predictions))

    def predict_proba(self, predictions: ArrayLike) -> np.ndarray:
        if self.classes is None:
            raise InputError("This ensemble predicts scores, which have no probabilities. Use predict.")
        return self._combine_all(predictions)

    def combine(self, member_predictions: ArrayLike) -> np.ndarray:
        """Probabilities or scores, from only the members' predictions, in the order of `members`."""
        given = read_predictions(_of_models(member_predictions, len(self.members)), self.classes)
        for member, predictions in zip(self.members, given, strict=True):
            if not np.isfinite(predictions).all():
                raise InputError(f"Model {member}, a member of the ensemble, predicted NaN or infinity.")
        return self.blend.combine(given)

    def scorable(self, combined: np.ndarray) -> np.ndarray:
        """What to hand to a metric, so that it sees the same classes as `decide` gives."""
        return recentre(combined, self.threshold)

    def decide(self, combined: np.ndarray) -> np.ndarray:
        return combined if self.classes is None else self.scorable(combined).argmax(1)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, without the contest."""
        return {key: value for key, value in asdict(self).items() if key != "contest"}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Ensemble":
        return cls(**{**stored, "blend": Blend(**stored["blend"])})

    def _combine_all(self, predictions: ArrayLike) -> np.ndarray:
        return self.combine(_of_models(predictions, self.models)[self.members])


def _of_models(predictions: ArrayLike, models: int) -> np.ndarray:
    given = as_numbers(predictions, "predictions")
    if given.ndim < 2 or len(given) != models:
        raise InputError(f"predictions must be {models} models x rows, not of shape {given.shape}.")
    return given
