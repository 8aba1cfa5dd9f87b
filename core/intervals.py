"""95% intervals for a score, and for the gain of one model over another on the same rows.

The standard error comes from a jackknife that leaves out whole groups. Groups are dealt into a bounded
number of blocks, and Student's t pays for there being few, so a million rows need only 50 evaluations where
a percentile bootstrap needs thousands.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core.errors import InputError
from tunesemble.core.metrics import METRICS, Scorer

MOST_BLOCKS, FEWEST_BLOCKS = 400, 50
ROW_VISITS = 10_000_000  # between those limits, rows x blocks stays below this
ROUNDING = 1e-9  # scores that differ by less than this fraction are the same


@dataclass(frozen=True)
class Interval:
    score: float
    low: float
    high: float


def interval(
    metric: str, predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike | None = None
) -> Interval:
    units = group_codes(groups, np.size(labels))
    score, error, blocks = jackknife(METRICS[metric].scorer(predictions, labels), units)
    least, most = METRICS[metric].bounds
    if blocks == 1:
        return Interval(score, float(least), float(most))
    quantile = _t_quantile(blocks)
    if np.isinf(most):
        # A loss is skewed to the right, and nearer to normal on a log scale.
        stretch = float(np.exp(quantile * error / score)) if score else 1.0
        return Interval(score, score / stretch, score * stretch)
    # Wilson's interval, at the sample size that would give this error. It stays within the bounds, and does
    # not collapse to a point at a perfect score.
    span = most - least
    share = (score - least) / span
    variance = share * (1 - share)
    size = variance / (error / span) ** 2 if min(error, variance) > 1e-12 else units.max() + 1
    pull = quantile**2 / size
    centre = least + span * (share + pull / 2) / (1 + pull)
    reach = span * np.sqrt(pull * variance + pull**2 / 4) / (1 + pull)
    low, high = np.clip(centre - reach, least, score), np.clip(centre + reach, score, most)
    return Interval(score, float(low), float(high))


def paired_interval(
    metric: str,
    predictions: ArrayLike,
    baseline: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
) -> Interval:
    """The gain of `predictions` over `baseline`: positive is better, whichever way the metric runs."""
    gain, error, blocks = paired_jackknife(metric, predictions, baseline, labels, groups)
    reach = _t_quantile(blocks) * error
    if abs(gain) + reach < ROUNDING * abs(METRICS[metric].score(baseline, labels)):
        return Interval(0.0, 0.0, 0.0)
    return Interval(gain, gain - reach, gain + reach)


def paired_jackknife(
    metric: str, predictions: ArrayLike, baseline: ArrayLike, labels: ArrayLike, groups: ArrayLike | None
) -> tuple[float, float, int]:
    measure = METRICS[metric]
    ours, theirs = measure.scorer(predictions, labels), measure.scorer(baseline, labels)
    units = group_codes(groups, np.size(labels))
    return jackknife(lambda weights: measure.sign * (ours(weights) - theirs(weights)), units)


def jackknife(statistic: Scorer, units: np.ndarray) -> tuple[float, float, int]:
    """The statistic on all rows, its standard error, and the number of blocks behind that error."""
    rows, count = len(units), int(units.max()) + 1
    whole = statistic(np.ones(rows))
    blocks = min(count, int(np.clip(ROW_VISITS // rows, FEWEST_BLOCKS, MOST_BLOCKS)))
    if blocks == 1:
        return whole, np.inf, 1  # one group says nothing of how groups vary
    block_of_row = (np.random.default_rng(0).permutation(count) % blocks)[units]
    without = [statistic((block_of_row != block).astype(np.float64)) for block in range(blocks)]
    return whole, float(np.sqrt((blocks - 1) * np.var(without))), blocks


def group_codes(groups: ArrayLike | None, rows: int) -> np.ndarray:
    """Groups numbered from 0 in order of first appearance. Without groups, each row is its own."""
    if rows == 0:
        raise InputError("There are no rows to score.")
    if groups is None:
        return np.arange(rows)
    values: Any = groups.tolist() if hasattr(groups, "tolist") else groups
    numbers: dict[object, int] = {}
    try:
        codes = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    except TypeError:
        raise InputError("groups must be a flat list of names or numbers, one for each row.") from None
    if len(codes) != rows:
        raise InputError(f"groups must have one value for each of the {rows} rows, not {len(codes)}.")
    return codes


def _t_quantile(blocks: int) -> float:
    from scipy.special import stdtrit  # slow to import, and training needs no intervals

    return float(stdtrit(max(blocks - 1, 1), 0.975))
