"""Temperature scaling (Guo et al., 2017): makes confidence match accuracy, and keeps the classes' order."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from tunesemble.ensembling.combine.blend import softmax

# One is added before the logarithm; unlike clipping, that keeps the order. Votes and members that are all but
# certain give probabilities near zero whose size says nothing, and a larger floor evens those out.
FLOORS = (1e-30, 1e-3, 0.1)
FLOOR_PENALTY = 2.0  # the log likelihood that a larger floor must gain
# Of a Gaussian prior on the shift and on the temperature's logarithm. It tells only on a few dozen rows.
PRIOR_PRECISION = 0.5
LOG_TEMPERATURES = np.arange(-9.0, 7.0)  # where the fit may start, and its limits
# One or two numbers need no more rows than make up this many probabilities, or else this many rows.
MOST_VALUES, FEWEST_ROWS = 500_000, 1000


@dataclass(frozen=True)
class Calibration:
    temperature: float  # above 1 makes probabilities less extreme
    # Added to the log odds of class 1. Only a task with a threshold has one, since that can move with it.
    shift: float = 0.0
    floor: float = FLOORS[0]

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        return softmax(self.scale(_logarithms(probabilities, self.floor)))

    def scale(self, logarithms: np.ndarray) -> np.ndarray:
        logits = logarithms / self.temperature
        logits[:, 1] += self.shift
        return logits

    def move(self, threshold: float) -> float:
        """The threshold that gives the same classes after calibration."""
        return float(self.apply(np.array([[1 - threshold, threshold]]))[0, 1])


def fit_calibration(
    probabilities: np.ndarray,
    labels: np.ndarray,
    *,
    shifted: bool = False,
    every_class: bool = False,
    start: Calibration | None = None,
) -> Calibration:
    """Minimises the log loss of "the likeliest class is right", or with `every_class` that of the label.

    With many classes the two differ, and it is the first that makes a confidence mean what it says.
    Given a `start`, it keeps that floor.
    """
    from scipy.optimize import minimize  # slow to import, and serving does not need it

    rows = np.random.default_rng(0).permutation(len(labels))
    rows = rows[: max(MOST_VALUES // probabilities.shape[1], FEWEST_ROWS)]
    probabilities, labels = probabilities[rows], labels[rows]
    cells = np.arange(len(rows)), labels if every_class else probabilities.argmax(1)
    # As in Platt's method, a row counts as slightly unsure, so that a perfect dev set gives no certainty.
    doubt = 1 / (len(rows) + 2)
    targets = np.where(cells[1] == labels, 1 - doubt, doubt)

    def loss(parameters: np.ndarray, logarithms: np.ndarray) -> float:
        logits = Calibration(np.exp(parameters[0]), *parameters[1:]).scale(logarithms)
        own = logits[cells]
        logits[cells] = -np.inf
        top = logits.max(1)
        log_odds = own - top - np.log(np.exp(logits - top[:, None]).sum(1))
        total = np.logaddexp(0, log_odds).sum() - targets @ log_odds
        return float(total + PRIOR_PRECISION * parameters @ parameters / 2)

    count = 2 if shifted else 1
    starts = [[np.log(start.temperature), start.shift]] if start else [[each, 0] for each in LOG_TEMPERATURES]
    bounds = [(LOG_TEMPERATURES[0], LOG_TEMPERATURES[-1]), (None, None)][:count]
    fits = {}
    for floor in [start.floor] if start else FLOORS:
        objective = partial(loss, logarithms=_logarithms(probabilities, floor))
        first = min(np.array(starts)[:, :count], key=objective)
        best = minimize(objective, first, method="L-BFGS-B", bounds=bounds, tol=1e-7)
        log_temperature, shift, *_ = *best.x.round(4).tolist(), 0.0
        fits[Calibration(math.exp(log_temperature), shift, floor)] = best.fun + FLOOR_PENALTY * (
            floor != FLOORS[0]
        )
    return min(fits, key=fits.__getitem__)


def _logarithms(probabilities: np.ndarray, floor: float) -> np.ndarray:
    return np.log(np.maximum(probabilities, 0, dtype=np.float64) + floor)
