"""Puts scores on the labels' scale. A correlation is blind to that, so nothing else in a search does."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core.metrics import METRICS
from tunesemble.ensembling.ensemble import Ensemble


def in_label_units(ensemble: Ensemble, predictions: ArrayLike, labels: ArrayLike) -> Ensemble:
    """With the least-squares line folded into its blend. The slope is positive, so no score changes."""
    if not METRICS[ensemble.contest["metric"]].scale_blind:
        return ensemble
    scores, blend = ensemble.predict(predictions), ensemble.blend
    (variance, covariance), _ = np.cov(scores, np.asarray(labels))
    slope = float(covariance / variance) if covariance > 0 and np.ptp(scores) else 1.0
    (bias,) = blend.bias or [0.0]
    intercept = float(np.asarray(labels).mean() + slope * (bias - scores.mean()))
    coefficients = [slope * coefficient for coefficient in blend.coefficients]
    return replace(ensemble, blend=replace(blend, coefficients=coefficients, bias=[intercept]))
