"""Predictions with a known structure, for the tests of metrics and ensembles."""

import numpy as np
from scipy.special import expit, softmax

from tunesemble.core.metrics import METRICS
from tunesemble.ensembling.combine.sample import Sample


def simulate(metric, models=8, rows=150, classes=3, seed=0, multilabel=False):
    """Calibrated labels, and models that see their signal through more and more noise of their own."""
    random = np.random.default_rng(seed)
    regression = METRICS[metric].kind == "regression"
    shape = (rows,) if regression else (rows, 2 if METRICS[metric].two_classes_only else classes)
    signal = 1.5 * random.normal(size=shape)
    seen = np.array([signal + noise * random.normal(size=shape) for noise in np.linspace(1, 1.6, models)])
    if regression:
        return seen, signal + random.normal(size=rows)
    if multilabel or METRICS[metric].kind == "multilabel":
        rarity = np.linspace(0, 2, classes)
        return expit(seen - rarity), (signal - rarity + random.logistic(size=shape) > 0).astype(np.uint8)
    return softmax(seen, axis=-1), (signal + random.gumbel(size=shape)).argmax(1)


def sample_of(predictions, labels, metric):
    return Sample(
        np.asarray(predictions), np.asarray(labels), METRICS[metric].suited_to(labels), np.arange(len(labels))
    )
