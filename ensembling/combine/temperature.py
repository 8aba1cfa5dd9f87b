"""Temperature scaling (Guo et al., 2017): makes confidence match accuracy, and keeps the classes' order."""

import numpy as np

from tunesemble.ensembling.combine.answers import Calibration, label_logits, logarithms_of
from tunesemble.ensembling.combine.blend import label_log_loss

# Of a Gaussian prior on the shift and on the temperature's logarithm. It tells only on a few dozen rows.
PRIOR_PRECISION = 0.5
LOG_TEMPERATURES = np.arange(-9.0, 7.0)  # where the fit may start, and its limits
# Each label's sigmoid must not saturate, or its probabilities would tie with its threshold.
LABEL_LIMITS = [(-1.5, 3.0), (-8.0, 8.0)]  # of the temperature's logarithm, and of the shift
# One or two numbers need no more rows than make up this many probabilities, or else this many rows.
MOST_VALUES, FEWEST_ROWS = 500_000, 1000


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
    """
    from scipy.optimize import minimize  # slow to import, and serving does not need it

    rows = np.random.default_rng(0).permutation(len(labels))
    rows = rows[: max(MOST_VALUES // probabilities.shape[1], FEWEST_ROWS)]
    logarithms, labels = logarithms_of(probabilities[rows]), labels[rows]
    cells = np.arange(len(rows)), labels if every_class else logarithms.argmax(1)
    # As in Platt's method, a row counts as slightly unsure, so that a perfect dev set gives no certainty.
    doubt = 1 / (len(rows) + 2)
    targets = np.where(cells[1] == labels, 1 - doubt, doubt)

    def calibration(parameters: np.ndarray) -> Calibration:
        return Calibration(float(np.exp(parameters[0])), *parameters[1:].tolist())

    def loss(parameters: np.ndarray) -> float:
        logits = calibration(parameters).scale(logarithms)
        own = logits[cells]
        logits[cells] = -np.inf
        top = logits.max(1)
        margin = own - top - np.log(np.exp(logits - top[:, None]).sum(1))
        total = np.logaddexp(0, margin).sum() - targets @ margin
        return float(total + PRIOR_PRECISION * parameters @ parameters / 2)

    count = 2 if shifted else 1
    starts = [[np.log(start.temperature), start.shift]] if start else [[each, 0] for each in LOG_TEMPERATURES]
    bounds = [(LOG_TEMPERATURES[0], LOG_TEMPERATURES[-1]), (None, None)][:count]
    first = min(np.array(starts)[:, :count], key=loss)
    return calibration(minimize(loss, first, method="L-BFGS-B", bounds=bounds, tol=1e-7).x.round(4))


def fit_label_calibration(
    probabilities: np.ndarray, labels: np.ndarray, shifted: bool, start: Calibration | None
) -> Calibration:
    """Platt's method, with one temperature for all labels, and one shift if they are `shifted`."""
    from scipy.optimize import minimize

    rows = np.random.default_rng(0).permutation(len(labels))
    rows = rows[: max(MOST_VALUES // probabilities.shape[1], FEWEST_ROWS)]
    logits, truth = label_logits(probabilities[rows]).ravel(), labels[rows].ravel() > 0
    targets = np.where(truth, 1 - 1 / (truth.sum() + 2), 1 / ((~truth).sum() + 2))

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits * np.exp(-parameters[0])
        loss, error = label_log_loss(scaled + parameters[1], targets)
        gradient = PRIOR_PRECISION * parameters + [-error @ scaled, error.sum()]
        return (loss + PRIOR_PRECISION * parameters @ parameters / 2) / len(rows), gradient / len(rows)

    first = np.array([np.log(start.temperature), start.shift] if start else [0.0, 0.0])
    bounds = LABEL_LIMITS if shifted else [LABEL_LIMITS[0], (0.0, 0.0)]
    fitted = minimize(loss_and_gradient, first, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6)
    log_temperature, shift = fitted.x.round(4).tolist()
    return Calibration(float(np.exp(log_temperature)), shift)
