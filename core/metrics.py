"""The metrics, on plain arrays.

Predictions are probabilities [rows, classes] or scores [rows]; labels are class indices or floats. The
index after the last class stands for any class that the model lacks, so such a row is always a mistake.
For a multi-label task, labels are 0 or 1 [rows, labels], and a label is predicted above one half. A further
column may count each row's labels that the model lacks.

Each metric is written once, as a function of row weights, so that a fold, a resample and the whole set share
one definition and the sorting or thresholding is done once for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core import measurable
from tunesemble.core.errors import RunError
from tunesemble.core.probabilities import SMALLEST_PROBABILITY
from tunesemble.core.registry import Registry

Scorer = Callable[[np.ndarray], float]  # row weights [rows] -> the score
RowLoss = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (predictions, labels) -> losses [rows]


@dataclass(frozen=True)
class Metric:
    """A score, and what the search and the combiners need to know about it.

    Attributes:
        name: What a task's `metric` says.
        kind: The kind of task that it scores.
        prepare: Takes predictions and labels, and returns a function from row weights to the score.
        bounds: The lowest and highest score; either may be infinite.
        sign: 1 if higher is better, else -1.
        loss: What greedy selection minimises in its place, being smoother: "log_loss", "squared_error",
            "correlation", "brier", or a function from predictions and labels to each row's loss, from 0 up.
            By default, log loss for classes, squared error for scores and brier for sets of labels.
        threshold: With two classes, whether to fit the probability above which class 1 is the answer.
            With sets of labels, whether to fit one for each label. If not, all are one half.
        two_classes_only: Refuse a task with more.
        ordered: The classes must be numbers, so that their indices are in order.
        scale_blind: Scaling or shifting scores changes nothing, as with a correlation.
        meaning: A sentence for the report, without its full stop.
        for_label_sets: What stands in for a metric of classes in a multi-label task.
    """

    name: str
    kind: Literal["classification", "regression", "multilabel"]
    prepare: Callable[[np.ndarray, np.ndarray], Scorer]
    bounds: tuple[float, float] = (-np.inf, np.inf)
    sign: int = 1
    loss: str | RowLoss | None = None
    threshold: bool = False
    two_classes_only: bool = False
    ordered: bool = False
    scale_blind: bool = False
    meaning: str = ""
    averages_classes: bool = False  # every class counts alike, so one without rows leaves a part unknown
    ranks_each_label: bool = False  # so no threshold changes it, and they are fitted only for `prediction`
    needs: measurable.Need = measurable.nothing
    # The score from (hits, predicted, support), each [..., classes]: a shortcut for many candidates or cuts.
    of_counts: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None = None
    for_label_sets: "Metric | None" = None

    @classmethod
    def of(cls, function: Callable[..., float], kind: Any, **traits: Any) -> "Metric":
        """From a function of predictions, labels and row weights. It has that function's name by default."""
        name = traits.pop("name", None) or function.__name__

        def prepare(predictions: np.ndarray, labels: np.ndarray) -> Scorer:
            # The same arrays go on to other models' scores, and to the export.
            predictions, labels = predictions.view(), labels.view()
            predictions.flags.writeable = labels.flags.writeable = False

            def score(weights: np.ndarray) -> float:
                if not np.isfinite(value := float(function(predictions, labels, weights))):
                    raise RunError(
                        f"The metric {name!r} gave {value}. Return a number where it is undefined."
                    )
                return value

            return score

        return cls(name, kind, prepare, **traits)

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind, "multilabel") if self.for_label_sets else (self.kind,)

    def suited_to(self, labels: ArrayLike) -> "Metric":
        return self.for_label_sets if self.for_label_sets and np.ndim(labels) == 2 else self

    def scorer(self, predictions: ArrayLike, labels: ArrayLike) -> Scorer:
        metric = self.suited_to(labels)
        label_type = {"classification": np.intp, "regression": np.float64, "multilabel": np.uint8}[
            metric.kind
        ]
        return metric.prepare(np.asarray(predictions, np.float64), np.asarray(labels, label_type))

    def score(self, predictions: ArrayLike, labels: ArrayLike) -> float:
        return self.scorer(predictions, labels)(np.ones(np.shape(labels)[:1]))


METRICS = Registry[Metric]("metric")


def register_metric(metric: Metric) -> Metric:
    """Lets a task name this metric."""
    return METRICS.add(metric.name, metric)


def _mean_of(values: np.ndarray) -> Scorer:
    return lambda weights: float(weights @ values / weights.sum())


def _accuracy(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    return _mean_of((probabilities.argmax(1) == labels).astype(np.float64))


def _log_loss(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    known = labels < probabilities.shape[1]
    of_truth = probabilities[np.arange(len(labels)), labels * known] * known
    return _mean_of(-np.log(of_truth.clip(SMALLEST_PROBABILITY, 1)))


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.inf)


# These take counts per class [..., classes], so that many candidates are scored in one call.
def macro_f1_of_counts(hits: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
    """As in scikit-learn, a class that is neither present nor predicted is left out of the mean."""
    seen = predicted + support
    return _ratio(2 * hits, seen).sum(-1) / np.maximum((seen > 0).sum(-1), 1)


def micro_f1_of_counts(hits: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
    return _ratio(2 * hits.sum(-1), predicted.sum(-1) + support.sum(-1))


def matthews_of_counts(hits: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
    rows = support.sum(-1)
    covariance = hits.sum(-1) * rows - (predicted * support).sum(-1)
    variances = (rows**2 - (predicted**2).sum(-1)) * (rows**2 - (support**2).sum(-1))
    return _ratio(covariance, np.sqrt(np.maximum(variances, 0)))


def _from_counts(
    formula: Callable[..., np.ndarray], spare: int = 0
) -> Callable[[np.ndarray, np.ndarray], Scorer]:
    """With a `spare` of 1, the classes that the model lacks are counted as one more."""

    def prepare(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
        classes = probabilities.shape[1] + spare
        decisions = probabilities.argmax(1)
        cells = 2 * decisions + (decisions == labels)

        def score(weights: np.ndarray) -> float:
            misses, hits = np.bincount(cells, weights, 2 * classes).reshape(classes, 2).T
            return float(formula(hits, hits + misses, np.bincount(labels, weights, classes)[:classes]))

        return score

    return prepare


def tie_levels(values: np.ndarray) -> np.ndarray:
    """Each value's position among the distinct values, so that ties share a level."""
    return np.unique(values, return_inverse=True)[1]


def _average_precision(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    levels = tie_levels(-probabilities[:, 1])

    def score(weights: np.ndarray) -> float:
        positives = np.bincount(levels, weights * (labels == 1))
        precision = _ratio(positives.cumsum(), np.bincount(levels, weights).cumsum())
        return float(_ratio(positives @ precision, positives.sum()))

    return score


def _correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    # Measuring from a row that counts makes a constant exactly zero, where its mean would leave rounding.
    anchor = weights.argmax()
    first, second = first - first[anchor], second - second[anchor]
    total = weights.sum()
    first -= weights @ first / total
    second -= weights @ second / total
    weighted = weights * first
    spread = np.sqrt(weighted @ first) * np.sqrt((weights * second) @ second)
    return 0.0 if spread == 0 else float(min(max(weighted @ second / spread, -1.0), 1.0))


def _pearson(scores: np.ndarray, labels: np.ndarray) -> Scorer:
    return lambda weights: _correlation(scores, labels, weights)


def mid_ranks(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    tied = np.bincount(levels, weights)
    return (tied.cumsum() - tied / 2)[levels]


def _spearman(scores: np.ndarray, labels: np.ndarray) -> Scorer:
    first, second = tie_levels(scores), tie_levels(labels)
    return lambda weights: _correlation(mid_ranks(first, weights), mid_ranks(second, weights), weights)


def _rmse(scores: np.ndarray, labels: np.ndarray) -> Scorer:
    squared_error = _mean_of((scores - labels) ** 2)
    return lambda weights: squared_error(weights) ** 0.5


def _absolute_errors(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return abs(scores - labels)


def _roc_auc(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    """Class 1 against every other row. A tie counts half."""
    levels = tie_levels(probabilities[:, 1])

    def score(weights: np.ndarray) -> float:
        positives, negatives = (np.bincount(levels, weights * rows) for rows in (labels == 1, labels != 1))
        pairs = positives.sum() * negatives.sum()
        return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else 0.5

    return score


def _quadratic_kappa(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    """From moments, which needs no classes x classes table. A class that the model lacks is the furthest."""
    last, decisions = probabilities.shape[1] - 1, probabilities.argmax(1) * 1.0
    known = labels <= last
    costs = np.where(known, (decisions - labels) ** 2, last**2)

    def score(weights: np.ndarray) -> float:
        shares = weights / weights.sum()
        mean = shares @ decisions
        # What each row's label would cost against a decision drawn at random from all of them.
        by_chance = shares @ np.where(known, shares @ (decisions - mean) ** 2 + (labels - mean) ** 2, last**2)
        return float(1 - shares @ costs / by_chance) if by_chance > 1e-12 else 0.0

    return score


def _from_label_counts(
    formula: Callable[..., np.ndarray], with_unknown: bool = False
) -> Callable[[np.ndarray, np.ndarray], Scorer]:
    """Only the few cells that are true or predicted are visited, however many labels there are."""

    def prepare(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
        truth = labels if with_unknown else labels[:, : probabilities.shape[1]]
        (true_rows, true), (rows, predicted) = truth.nonzero(), (probabilities > 0.5).nonzero()
        width, right, times = truth.shape[1], truth[rows, predicted], truth[true_rows, true]

        def score(weights: np.ndarray) -> float:
            hits, made = (np.bincount(predicted, weights[rows] * kept, width) for kept in (right, 1))
            return float(formula(hits, made, np.bincount(true, weights[true_rows] * times, width)))

        return score

    return prepare


def _mean_average_precision(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    """Over the labels that have rows. Precision matters only at a positive row's probability: a *level*."""
    from scipy.sparse import csc_array  # slow to import, and serving does not need it

    rows, width = probabilities.shape
    places, firsts = np.empty((width, rows), np.int32), np.zeros(width + 1, np.intp)
    for label, column in enumerate(-np.ascontiguousarray(probabilities.T)):
        levels = np.unique(column[labels[:, label] > 0])
        places[label] = firsts[label] + np.searchsorted(levels, column)
        firsts[label + 1] = firsts[label] + len(levels) + 1  # The last takes the rows below every level.
    entries = np.ones(places.size), places.T.ravel(), np.arange(rows + 1) * width
    reaching = csc_array(entries, (firsts[-1], rows))  # [levels, rows]: the first level that a row reaches
    true_rows, true = labels[:, :width].nonzero()
    true_places, sizes = places[true, true_rows], np.diff(firsts)

    def within_label(counts: np.ndarray) -> np.ndarray:
        running = counts.cumsum()
        return running - np.repeat((running - counts)[firsts[:-1]], sizes)

    def score(weights: np.ndarray) -> float:
        positives = np.bincount(true_places, weights[true_rows], firsts[-1])
        precision = _ratio(within_label(positives), within_label(reaching @ weights))
        areas, support = (np.add.reduceat(each, firsts[:-1]) for each in (positives * precision, positives))
        return float(_ratio(areas, support).sum() / max(np.count_nonzero(support), 1))

    return score


for _metric in (
    # No threshold: one half is already the best for calibrated probabilities, and stacking's bias competes
    # to mend those that are not.
    Metric(
        "accuracy",
        "classification",
        _accuracy,
        (0, 1),
        meaning="Accuracy is the share of rows that get the right class",
    ),
    Metric(
        "macro_f1",
        "classification",
        _from_counts(macro_f1_of_counts),
        (0, 1),
        threshold=True,
        meaning="Macro F1 runs from 0 to 1 and counts every class alike, however rare",
        averages_classes=True,
        needs=measurable.enough_classes,
        of_counts=macro_f1_of_counts,
        for_label_sets=Metric(
            "macro_f1",
            "multilabel",
            _from_label_counts(macro_f1_of_counts),
            (0, 1),
            threshold=True,
            averages_classes=True,
            needs=measurable.enough_classes,
            of_counts=macro_f1_of_counts,
        ),
    ),
    Metric(
        "micro_f1",
        "multilabel",
        _from_label_counts(micro_f1_of_counts, with_unknown=True),
        (0, 1),
        threshold=True,
        meaning="Micro F1 runs from 0 to 1 and pools all labels, so the common ones weigh most",
        needs=measurable.some_labels,
        of_counts=micro_f1_of_counts,
    ),
    Metric(
        "mean_average_precision",
        "multilabel",
        _mean_average_precision,
        (0, 1),
        meaning="Mean average precision is 1 if, for every label, the rows that have it are ranked first",
        averages_classes=True,
        ranks_each_label=True,
        needs=measurable.enough_classes,
    ),
    Metric(
        "matthews",
        "classification",
        _from_counts(matthews_of_counts, spare=1),
        (-1, 1),
        threshold=True,
        meaning="Matthews correlation is 1 if every class is right",
        needs=measurable.two_classes,
        of_counts=matthews_of_counts,
    ),
    Metric(
        "quadratic_kappa",
        "classification",
        _quadratic_kappa,
        (-1, 1),
        threshold=True,
        ordered=True,
        meaning="Quadratic weighted kappa is 1 if all is right and 0 for a guess; far misses cost most",
        needs=measurable.two_classes,
    ),
    Metric(
        "average_precision",
        "classification",
        _average_precision,
        (0, 1),
        two_classes_only=True,
        meaning="Average precision is 1 if every positive row is ranked above every negative",
        needs=measurable.two_classes,
    ),
    Metric(
        "roc_auc",
        "classification",
        _roc_auc,
        (0, 1),
        two_classes_only=True,
        meaning="ROC AUC is the chance that a positive row is ranked above a negative one; a guess has 0.5",
        needs=measurable.two_classes,
    ),
    Metric(
        "log_loss",
        "classification",
        _log_loss,
        (0, np.inf),
        sign=-1,
        meaning="Log loss punishes confident mistakes, and lower is better",
    ),
    Metric(
        "pearson",
        "regression",
        _pearson,
        (-1, 1),
        loss="correlation",
        scale_blind=True,
        meaning="Pearson correlation is 1 if predictions rise exactly in step with labels",
        needs=measurable.varied_labels,
    ),
    Metric(
        "spearman",
        "regression",
        _spearman,
        (-1, 1),
        loss="correlation",
        scale_blind=True,
        meaning="Spearman correlation is 1 if predictions put rows in the labels' order",
        needs=measurable.varied_labels,
    ),
    Metric(
        "rmse",
        "regression",
        _rmse,
        (0, np.inf),
        sign=-1,
        meaning="RMSE is the typical error in the label's own units, and lower is better",
    ),
    Metric(
        "mae",
        "regression",
        lambda scores, labels: _mean_of(_absolute_errors(scores, labels)),
        (0, np.inf),
        sign=-1,
        loss=_absolute_errors,
        meaning="Mean absolute error is in the label's own units, and lower is better",
    ),
):
    register_metric(_metric)


def class_report(predictions: ArrayLike, labels: ArrayLike) -> dict[str, Any]:
    """Lists indexed by class, and `confusion[true class][predicted class]`."""
    probabilities = np.asarray(predictions)
    classes = probabilities.shape[1]
    cells = np.asarray(labels, np.intp) * classes + probabilities.argmax(1)
    counts = np.bincount(cells, minlength=(classes + 1) * classes).reshape(-1, classes)
    confusion = counts[:classes]  # Rows of a class that the model lacks only lower precision.
    hits, predicted, support = confusion.diagonal(), counts.sum(0), confusion.sum(1)
    return _scores_by_class(hits, predicted, support) | {"confusion": confusion.tolist()}


def label_report(predictions: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """For a multi-label task, in which no label is taken for another."""
    decisions, truth = predictions > 0.5, labels[:, : predictions.shape[1]] > 0
    return _scores_by_class((decisions & truth).sum(0), decisions.sum(0), truth.sum(0))


def _scores_by_class(hits: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> dict[str, Any]:
    return {
        "precision": _ratio(hits, predicted).tolist(),
        "recall": _ratio(hits, support).tolist(),
        "f1": _ratio(2 * hits, predicted + support).tolist(),
        "support": support.tolist(),
    }
