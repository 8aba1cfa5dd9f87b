"""95% intervals for a score, and for the gain of one model over another on the same rows.

The standard error comes from a jackknife that leaves out whole groups. Groups are dealt into a bounded
number of blocks, and Student's t pays for there being few, so a million rows need only 50 evaluations where
a percentile bootstrap needs thousands.

A jackknife sees only the mistakes that happened. Two rows of a class that are both found show no variation,
so for classes an interval also reaches the score that a few more unlucky or lucky rows would have given.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core.errors import InputError
from tunesemble.core.measurable import groups_of_each_class, occurrences
from tunesemble.core.metrics import METRICS, Metric, Scorer

MOST_BLOCKS, FEWEST_BLOCKS = 400, 50
ROW_VISITS = 10_000_000  # between those limits, blocks x the labels' size stays below this
ROUNDING = 1e-9  # scores that differ by less than this fraction are the same
# Wilson's interval for a perfect score ends where this many more rows (1.96 squared), all wrong, bring it.
UNSEEN_GROUPS = 3.8415
MOST_RARE_CLASSES = 200  # among which those rows are shared


@dataclass(frozen=True)
class Interval:
    """A score or a gain with the ends of its 95% interval. If the rows cannot measure it, `score` is NaN."""

    score: float
    low: float
    high: float

    def to_dict(self) -> dict[str, float | None]:
        """For JSON: an unbounded end is None, and so are all three if there is no score."""
        return {
            key: value if np.isfinite([value, self.score]).all() else None
            for key, value in asdict(self).items()
        }


def why_not_measured(
    metric: str, labels: ArrayLike, groups: ArrayLike | None = None, classes: int = 0
) -> str | None:
    """Why these rows cannot measure the metric for any model, or None if they can.

    Args:
        metric: A name in `tunesemble.core.metrics.METRICS`.
        labels: Class indices or scores, one for each row; or for a multi-label task, 0 or 1 [rows, labels].
        groups: A name or number for each row. Rows that share one count as a single observation.
        classes: How many classes the model has; 0 for scores.

    Example:
        >>> why_not_measured("macro_f1", [0, 0, 0, 0], classes=2)
        'macro_f1 needs rows of every class'
    """
    lack = METRICS[metric].needs(np.asarray(labels), _units(groups, labels), classes)
    return lack and f"{metric} needs {lack}"


def interval(
    metric: str, predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike | None = None
) -> Interval:
    """A model's score with its 95% interval.

    Args:
        metric: A name in `tunesemble.core.metrics.METRICS`, such as "accuracy" or "pearson".
        predictions: Probabilities [rows, classes], or scores [rows].
        labels: Class indices or scores, one for each row; or for a multi-label task, 0 or 1 [rows, labels].
        groups: A name or number for each row. Rows that share one count as a single observation.

    Returns:
        The score and its ends. Where `why_not_measured` has a reason, NaN and the metric's whole range.

    Example:
        >>> found = interval("accuracy", [[0.2, 0.8]] * 100, [1] * 90 + [0] * 10)
        >>> print(f"{found.score:.2f} ({found.low:.2f} to {found.high:.2f})")
        0.90 (0.82 to 0.95)
    """
    measure, units = METRICS[metric].suited_to(labels), _units(groups, labels)
    given, truth = np.asarray(predictions), np.asarray(labels)
    least, most = map(float, measure.bounds)
    if why_not_measured(metric, truth, units, _classes(given)):
        return Interval(np.nan, least, most)
    score, error, blocks = jackknife(measure.scorer(given, truth), units, truth.size)
    if blocks == 1:
        return Interval(score, least, most)
    if least == 0 and np.isinf(most):
        # A loss is skewed to the right, and nearer to normal on a log scale.
        stretch = float(np.exp(_t_quantile(blocks) * error / score)) if score else 1.0
        ends = [score, score / stretch, score * stretch]
    elif np.isinf(most - least):
        ends = [score - _t_quantile(blocks) * error, score + _t_quantile(blocks) * error]
    else:
        ends = [score, *_wilson(score, error, _t_quantile(blocks), units.max() + 1, least, most)]
    if measure.kind != "regression":
        ends += _with_unseen_rows(measure, given, truth, units)
    low, high = max(min(ends), least), min(max(ends), most)
    if measure.averages_classes:
        # The score is a mean over the classes present or predicted. One without rows may have any F1.
        classes = _classes(given)
        present = np.flatnonzero(groups_of_each_class(truth, units, classes))
        predicted = given.argmax(1) if truth.ndim == 1 else (given > 0.5).nonzero()[1]
        averaged = len(np.union1d(present, predicted) if measure.of_counts or truth.ndim == 1 else present)
        low, high = low * averaged / classes, min((high * averaged + classes - len(present)) / classes, 1)
    return Interval(score, float(low), float(high))


def paired_interval(
    metric: str,
    predictions: ArrayLike,
    baseline: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
) -> Interval:
    """The gain of one model over another on the same rows, with its 95% interval.

    Args:
        metric: A name in `tunesemble.core.metrics.METRICS`.
        predictions: Probabilities [rows, classes], or scores [rows].
        baseline: The other model's, in the same form.
        labels: Class indices or scores, one for each row; or for a multi-label task, 0 or 1 [rows, labels].
        groups: A name or number for each row. Rows that share one count as a single observation.

    Returns:
        The gain, which is positive if `predictions` are better, whichever way the metric runs. Where
        `why_not_measured` has a reason, NaN and infinite ends.

    Example:
        >>> labels = [1.0, 2.0, 3.0, 4.0]
        >>> gain = paired_interval("rmse", [1.1, 2.0, 2.9, 4.2], [2.0, 3.0, 2.0, 3.0], labels)
        >>> print(f"{gain.score:.2f}", gain.low > 0)
        0.88 True
    """
    measure, units = METRICS[metric].suited_to(labels), _units(groups, labels)
    ours, theirs, truth = np.asarray(predictions), np.asarray(baseline), np.asarray(labels)
    if why_not_measured(metric, truth, units, _classes(ours)):
        return Interval(np.nan, -np.inf, np.inf)
    gain, error, blocks = paired_jackknife(metric, ours, theirs, truth, units)
    reach = _t_quantile(blocks) * error
    ends = [gain - reach, gain + reach]
    is_bounded_on_classes = measure.kind != "regression" and np.isfinite(measure.bounds).all()
    if is_bounded_on_classes and not np.allclose(ours, theirs):  # A model has no luck against itself.
        (our_worst, our_best), (their_worst, their_best) = (
            _with_unseen_rows(measure, each, truth, units) for each in (ours, theirs)
        )
        ends += [measure.sign * (our_worst - their_best), measure.sign * (our_best - their_worst)]
    if max(map(abs, ends)) < ROUNDING * abs(measure.score(theirs, truth)):
        return Interval(0.0, 0.0, 0.0)
    return Interval(gain, min(ends), max(ends))


def _units(groups: ArrayLike | None, labels: ArrayLike) -> np.ndarray:
    return group_codes(groups, len(np.atleast_1d(labels)))


def _classes(predictions: np.ndarray) -> int:
    return predictions.shape[1] if predictions.ndim == 2 else 0


def _wilson(
    score: float, error: float, quantile: float, groups: int, least: float, most: float
) -> list[float]:
    """At the sample size that would give this error. It does not collapse to a point at a perfect score."""
    span = most - least
    share = (score - least) / span
    variance = share * (1 - share)
    size = variance / (error / span) ** 2 if min(error, variance) > 1e-12 else groups
    pull = quantile**2 / size
    centre = least + span * (share + pull / 2) / (1 + pull)
    reach = span * np.sqrt(pull * variance + pull**2 / 4) / (1 + pull)
    return [centre - reach, centre + reach]


def _with_unseen_rows(
    measure: Metric, probabilities: np.ndarray, labels: np.ndarray, units: np.ndarray
) -> list[float]:
    """The score with a few more groups of the rarest classes: if all were missed, and if all were found."""
    classes = _classes(probabilities)
    rows = np.bincount(occurrences(labels)[1], minlength=classes)[:classes]
    groups = groups_of_each_class(labels, units, classes)
    candidates = np.flatnonzero(groups) if measure.averages_classes else np.arange(classes)
    rare = candidates[np.argsort(groups[candidates], kind="stable")[:MOST_RARE_CLASSES]]
    shares = 1 / np.maximum(groups[rare], 1) ** 2
    added = UNSEEN_GROUPS * shares / shares.sum() * np.maximum(rows[rare], 1) / np.maximum(groups[rare], 1)
    found, missed = np.zeros((2, len(rare), classes))
    found[np.arange(len(rare)), rare] = 1
    if np.isinf(measure.bounds).any():
        missed[:] = probabilities.mean(0)  # A guess, since a loss has no worst case.
    elif labels.ndim == 1:  # A set of labels is missed by predicting nothing, but a class by another.
        second, commonest = np.argsort(rows)[-2:]
        missed[np.arange(len(rare)), np.where(rare == commonest, second, commonest)] = 1
    weights = np.append(np.ones(len(labels)), added)
    more_labels = rare if labels.ndim == 1 else rare[:, None] == np.arange(labels.shape[1])
    all_labels = np.concatenate([labels, more_labels])
    return [measure.scorer(np.vstack([probabilities, more]), all_labels)(weights) for more in (missed, found)]


def paired_jackknife(
    metric: str, predictions: ArrayLike, baseline: ArrayLike, labels: ArrayLike, groups: ArrayLike | None
) -> tuple[float, float, int]:
    measure = METRICS[metric]
    ours, theirs = measure.scorer(predictions, labels), measure.scorer(baseline, labels)
    units = _units(groups, labels)
    return jackknife(lambda weights: measure.sign * (ours(weights) - theirs(weights)), units, np.size(labels))


def jackknife(statistic: Scorer, units: np.ndarray, values: int = 0) -> tuple[float, float, int]:
    """The statistic on all rows, its standard error, and the number of blocks behind that error.

    `values` is how many the statistic reads, if that is more than one a row.
    """
    rows, count = len(units), int(units.max()) + 1
    whole = statistic(np.ones(rows))
    blocks = min(count, int(np.clip(ROW_VISITS // max(rows, values), FEWEST_BLOCKS, MOST_BLOCKS)))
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
