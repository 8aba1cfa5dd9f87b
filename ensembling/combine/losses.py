"""What greedy selection minimises, computed for every candidate at once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tunesemble.core.metrics import RowLoss, mid_ranks, tie_levels
from tunesemble.ensembling.combine.kinds import KINDS
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.ensembling.combine.work import Work

# (models picked so far, with repeats; candidates) -> the loss of the mean after adding each candidate
Loss = Callable[[list[int], np.ndarray], np.ndarray]

CHUNK_VALUES = 65_536  # candidates go through in chunks that stay in the processor's cache
RARE_ROWS = 5  # added to each label's, so that one with a row or two does not decide the loss
# Twice the work must lower the smooth loss by this times ln 2.
PRICE = 0.002
FEW_CLASSES = 8  # up to here a running maximum is several times faster than argmax


def smooth_loss(sample: Sample, row_weights: np.ndarray | None = None) -> Loss:
    """The smooth loss nearest the metric. It is never negative, and zero only for perfect predictions."""
    weights = np.ones(len(sample.labels)) if row_weights is None else row_weights
    loss = sample.metric.loss or KINDS[sample.metric.kind].smooth_loss
    build = SMOOTH_LOSSES[loss] if isinstance(loss, str) else partial(_mean_of_rows, loss)
    return build(sample, weights / weights.sum())


def priced(loss: Loss, work: Work, budget: float = np.inf) -> Loss:
    """Raised a little by the members' work, so that each must earn its place; infinite beyond the budget."""

    def with_price(picks: list[int], candidates: np.ndarray) -> np.ndarray:
        totals = work.together(picks) + work.added(picks)[candidates]
        fits = (totals <= budget) | np.isin(candidates, picks)
        return np.where(fits, loss(picks, candidates) * totals**PRICE, np.inf)

    return with_price


def metric_loss(sample: Sample) -> Loss:
    """A loss that orders candidates exactly as the metric does."""
    if sample.metric.of_counts and sample.metric.kind == "classification":
        return _of_counts(sample, sample.metric.of_counts)
    return SHORTCUTS.get(sample.metric.name, _one_by_one)(sample)


def _in_chunks(outputs: np.ndarray, loss_of_sums: Callable[[np.ndarray, int], np.ndarray]) -> Loss:
    """`loss_of_sums` takes each candidate's outputs plus those picked, and the number of terms."""
    step = max(1, CHUNK_VALUES // outputs.shape[1])
    summed: list[int] = []
    picked = np.zeros_like(outputs[0])

    def loss(picks: list[int], candidates: np.ndarray) -> np.ndarray:
        if picks[: len(summed)] != summed:  # mostly a round extends the picks of the one before
            summed.clear()
            picked.fill(0)
        for model in picks[len(summed) :]:
            summed.append(model)
            np.add(picked, outputs[model], out=picked)
        losses = np.empty(len(candidates))
        for start in range(0, len(candidates), step):
            sums = outputs[candidates[start : start + step]]
            sums += picked
            losses[start : start + step] = loss_of_sums(sums, len(picks) + 1)
        return losses

    return loss


def _mean_of_rows(row_loss: RowLoss, sample: Sample, weights: np.ndarray) -> Loss:
    return _in_chunks(
        sample.predictions,
        lambda sums, terms: np.array([weights @ row_loss(each / terms, sample.labels) for each in sums]),
    )


def _log_loss(sample: Sample, weights: np.ndarray) -> Loss:
    narrow_weights = weights.astype(np.float32)

    def of_sums(sums: np.ndarray, terms: int) -> np.ndarray:
        sums /= terms
        np.log(sums, out=sums)
        sums *= narrow_weights
        return -sums.sum(1)  # a pairwise sum: a float32 dot product would be too rough to rank by

    return _in_chunks(sample.true_class_probability, of_sums)


def _squared_norms(vectors: np.ndarray) -> Loss:
    """|picked + candidate|^2, from only those rows of the Gram matrix that belong to picked models."""
    own = np.einsum("mr,mr->m", vectors, vectors)
    gram: dict[int, np.ndarray] = {}

    def norms(picks: list[int], candidates: np.ndarray) -> np.ndarray:
        for model in set(picks) - gram.keys():
            gram[model] = vectors @ vectors[model]
        with_picked = sum((gram[model] for model in picks), np.zeros(len(vectors)))
        return np.maximum(with_picked[picks].sum() + 2 * with_picked[candidates] + own[candidates], 0)

    return norms


def _squared_error(sample: Sample, weights: np.ndarray) -> Loss:
    norms = _squared_norms((sample.predictions - sample.labels) * np.sqrt(weights))
    return lambda picks, candidates: norms(picks, candidates) / (len(picks) + 1) ** 2


def _brier(sample: Sample, weights: np.ndarray) -> Loss:
    """Squared error, for sets of labels. One Gram matrix serves every round, however many labels there are.

    Where labels count alike, each one's error is measured against that of guessing its share.
    """
    labels, gram = sample.labels, np.zeros((sample.models, sample.models))
    shares = (labels.sum(0) + RARE_ROWS) / (len(labels) + 2 * RARE_ROWS)
    scales = (shares * (1 - shares)) ** -0.5 if sample.metric.averages_classes else np.ones(len(shares))
    step = max(1, CHUNK_VALUES // (8 * len(shares)))  # Short float32 sums lose few digits.
    for start in range(0, len(labels), step):
        rows = slice(start, start + step)
        errors = np.subtract(sample.predictions[:, rows], labels[rows], dtype=np.float32)
        errors *= np.outer(np.sqrt(weights[rows]), scales).astype(np.float32)
        errors = errors.reshape(sample.models, -1)
        gram += errors @ errors.T

    def loss(picks: list[int], candidates: np.ndarray) -> np.ndarray:
        with_picked = gram[picks].sum(0)
        norms = with_picked[picks].sum() + 2 * with_picked[candidates] + gram.diagonal()[candidates]
        return np.maximum(norms, 0) / (len(picks) + 1) ** 2

    return loss


def _standardised(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # As in the metric, measuring from a row that counts makes a constant exactly zero.
    centred = np.subtract(values, values[..., weights.argmax(), None], dtype=np.float64)
    centred -= (centred @ weights)[..., None]
    centred *= np.sqrt(weights)
    return centred


def _one_minus_ratio(covariance: np.ndarray, variances: np.ndarray) -> np.ndarray:
    correlation = covariance / np.sqrt(np.where(variances > 0, variances, np.inf))
    return np.maximum(1 - correlation, 1e-9)  # below this lies only rounding, which must not pick members


def _pearson(sample: Sample, weights: np.ndarray) -> Loss:
    scores, labels = _standardised(sample.predictions, weights), _standardised(sample.labels, weights)
    norms, covariance, label_norm = _squared_norms(scores), scores @ labels, labels @ labels
    return lambda picks, candidates: _one_minus_ratio(
        covariance[picks].sum() + covariance[candidates], norms(picks, candidates) * label_norm
    )


def _of_decisions(sample: Sample, signed_score: Callable[[np.ndarray], np.ndarray]) -> Loss:
    """`signed_score` scores the predicted classes [candidates, rows]."""

    def of_sums(sums: np.ndarray, terms: int) -> np.ndarray:
        if sums.shape[2] > FEW_CLASSES:
            return 1 - signed_score(sums.argmax(2))
        best, decisions = sums[:, :, 0].copy(), np.zeros(sums.shape[:2], np.int32)
        for index in range(1, sums.shape[2]):
            column = sums[:, :, index].copy()
            np.maximum(decisions, (column > best) * np.int32(index), out=decisions)
            np.maximum(best, column, out=best)
        return 1 - signed_score(decisions)

    return _in_chunks(sample.predictions, of_sums)


def _accuracy(sample: Sample) -> Loss:
    labels = sample.labels.astype(np.int32)
    return _of_decisions(sample, lambda decisions: (decisions == labels).sum(1, np.int32) / len(labels))


def _of_counts(sample: Sample, formula: Callable[..., np.ndarray]) -> Loss:
    classes = sample.predictions.shape[2]
    support = np.bincount(sample.labels, minlength=classes) * 1.0

    def signed_score(decisions: np.ndarray) -> np.ndarray:
        cells = 2 * decisions + (decisions == sample.labels)
        counts = np.array([np.bincount(row, minlength=2 * classes) for row in cells], np.float64)
        hits, misses = counts[:, 1::2], counts[:, ::2]
        return formula(hits, hits + misses, support)

    return _of_decisions(sample, signed_score)


def _one_by_one(sample: Sample) -> Loss:
    return _in_chunks(
        sample.predictions,
        lambda sums, terms: -np.array([sample.signed_score(each / terms) for each in sums]),
    )


def _mean_average_precision(sample: Sample) -> Loss:
    """Without row weights, a sort that keeps no indices is enough."""
    present = [
        (label, rows) for label, column in enumerate(sample.labels.T) if len(rows := column.nonzero()[0])
    ]

    def score(summed: np.ndarray) -> float:
        columns, total = np.sort(np.ascontiguousarray(-summed.T)), 0.0
        for label, rows in present:
            positives = np.sort(-summed[rows, label])
            found, reached = (each.searchsorted(positives, "right") for each in (positives, columns[label]))
            total += (found / reached).sum() / len(rows)
        return total / max(len(present), 1)

    return _in_chunks(sample.predictions, lambda sums, terms: -np.array([score(each) for each in sums]))


def _spearman(sample: Sample) -> Loss:
    rows = len(sample.labels)
    label_ranks = mid_ranks(tie_levels(sample.labels), np.ones(rows)) - rows / 2
    positions = np.arange(rows) - (rows - 1) / 2
    variances = (label_ranks @ label_ranks) * (positions @ positions)

    def of_sums(sums: np.ndarray, terms: int) -> np.ndarray:
        # Without ties, a candidate's ranks are just its positions once sorted. With them, the metric decides.
        losses = _one_minus_ratio(label_ranks.take(sums.argsort(1)) @ positions, variances)
        ordered = np.sort(sums, 1)
        for tied in np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).any(1)):
            losses[tied] = 1 - sample.signed_score(sums[tied])
        return losses

    return _in_chunks(sample.predictions, of_sums)


# What `Metric.loss` may name.
SMOOTH_LOSSES = {
    "log_loss": _log_loss,
    "squared_error": _squared_error,
    "correlation": _pearson,
    "brier": _brier,
}

# By metric: the order that `_one_by_one` gives, but faster.
SHORTCUTS: dict[str, Callable[[Sample], Loss]] = {
    "accuracy": _accuracy,
    "spearman": _spearman,
    "mean_average_precision": _mean_average_precision,
    "log_loss": smooth_loss,
    "pearson": smooth_loss,
    "rmse": smooth_loss,
}
