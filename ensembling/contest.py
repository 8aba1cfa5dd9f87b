"""The combiners compete out of fold: each one's whole selection is refitted without the rows it predicts."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tunesemble.core.intervals import interval, paired_interval, why_not_measured
from tunesemble.core.metrics import METRICS, Metric
from tunesemble.ensembling.combine.answers import Calibration, Threshold, recentre
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.combiners import COMBINERS, fit_among
from tunesemble.ensembling.combine.kinds import KINDS
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.optimism import selection_bias
from tunesemble.ensembling.verdict import judge, judged_out_of_fold

ALL_ROWS = -1  # stands for the final fit among the folds: no row is in it, so none is left out
EVERY_SIZE_UP_TO = 10  # beyond this, the limits in `by_size` double


@dataclass(frozen=True)
class Dev:
    sample: Sample
    folds: np.ndarray  # [rows]
    usable: np.ndarray  # the models without NaN or infinity
    pools: dict[int, np.ndarray] | None = None  # under a limit on the total, the models that each fit may use

    @property
    def fits(self) -> list[int]:
        return [*np.unique(self.folds).tolist(), ALL_ROWS]

    def pool(self, fold: int) -> np.ndarray:
        return self.usable if self.pools is None else self.pools[fold]

    def without(self, fold: int) -> Sample:
        rows = np.flatnonzero(self.folds != fold)
        sample = self.sample if len(rows) == len(self.folds) else self.sample.of_rows(rows)
        return sample.of_models(self.pool(fold))


@dataclass(frozen=True)
class Entry:
    """One combiner under one limit on members, fitted on all of dev."""

    blend: Blend
    threshold: Threshold
    in_sample: float
    out_of_fold: float
    predictions: np.ndarray  # out of fold, with each fold's threshold applied
    combined: np.ndarray  # the same without it


def hold_contest(dev: Dev, combiner: str, max_members: int, calibrate: bool) -> Ensemble:
    sample, kind = dev.sample, KINDS[dev.sample.metric.kind]
    limit = min(max_members, len(dev.usable))
    names = [name for name, each in COMBINERS.items() if sample.classes or not each.classes_only]
    entries = dict(zip(names, _cross_fit(dev, [(name, limit) for name in names]), strict=True))

    if combiner == "auto":
        contenders = {name: entry.predictions for name, entry in entries.items()}
        name, reason = judge(sample, contenders)
        predictions = judged_out_of_fold(sample, contenders, dev.folds)
    else:
        name, reason, predictions = combiner, f"{combiner} was asked for.", entries[combiner].predictions
    winner = entries[name]
    optimism = sample.metric.sign * (winner.in_sample - sample.metric.score(predictions, sample.labels))
    calibration, probabilities = None, winner.combined
    if calibrate and sample.classes:
        calibration, probabilities = _calibrate(dev, winner.combined)
        if _may_read_probabilities(sample.metric):
            predictions = _calibrate(dev, predictions)[1]
    score = _interval(sample, predictions)

    # The baseline is the best of all models, whether or not a limit on the total leaves room for it.
    expert = _cross_fit(replace(dev, pools=None), [("expert", 1)])[0] if dev.pools else entries["expert"]
    gain = paired_interval(sample.metric.name, predictions, expert.predictions, sample.labels, sample.groups)
    reliable = kind.reliability(probabilities, winner.predictions, sample.labels)
    contest = {
        "metric": sample.metric.name,
        "table": [{"name": name, **_row(entry)} for name, entry in entries.items()],
        "winner": name,
        "reason": reason,
        "dev": score,
        "not_measured": why_not_measured(
            sample.metric.name, sample.labels, sample.groups, sample.classes or 0
        ),
        "best_single": _best_single(dev, expert),
        "gain": gain.to_dict(),
        "optimism": None if score["score"] is None else optimism,
        "by_size": _by_size(dev, name, winner, limit),
        "classes": kind.report(predictions, sample.labels),
        "reliability": reliable and reliable.to_dict(),
        "excluded": np.setdiff1d(np.arange(sample.models), dev.usable).tolist(),
    }
    return Ensemble(name, winner.blend, sample.models, sample.classes, winner.threshold, calibration, contest)


def _may_read_probabilities(metric: Metric) -> bool:
    """Then calibration moves its score. Of a user's metric we know only whether it reads decisions."""
    return metric.name == "log_loss" if METRICS.is_ours(metric.name) else not metric.threshold


def _cross_fit(dev: Dev, settings: list[tuple[str, int]]) -> list[Entry]:
    """An entry for each (combiner, limit). Folds are the outer loop, so one copy of the rows is in memory."""
    blends: dict[tuple[str, int], dict[int, Blend]] = defaultdict(dict)
    for fold in dev.fits if settings else []:
        sample = dev.without(fold)
        for name, limit in settings:
            blends[name, limit][fold] = fit_among(name, sample, dev.pool(fold), limit)
    return [_entry(dev, blends[setting]) for setting in settings]


def _entry(dev: Dev, blends: dict[int, Blend]) -> Entry:
    sample, metric = dev.sample, dev.sample.metric
    held_out = {fold: dev.folds == fold for fold in blends if fold != ALL_ROWS}
    combined = np.empty(sample.predictions.shape[1:])
    for fold, rows in held_out.items():
        if metric.scale_blind:
            combined[rows] = _standardised(blends[fold].apply(sample.predictions))[rows]
        else:
            combined[rows] = blends[fold].combine(sample.predictions[np.ix_(blends[fold].members, rows)])

    kind = KINDS[metric.kind]
    threshold = kind.fit_threshold(sample, combined, sample.labels)
    scorable = recentre(combined, threshold)
    # A metric of ranks is blind to one threshold, but a different one in each fold would mix its order.
    if threshold is not None and metric.threshold:
        for rows in held_out.values():
            from_other_folds = kind.fit_threshold(sample, combined[~rows], sample.labels[~rows])
            scorable[rows] = recentre(combined[rows], from_other_folds)

    final = blends[ALL_ROWS]
    in_sample = metric.score(recentre(final.apply(sample.predictions), threshold), sample.labels)
    return Entry(final, threshold, in_sample, metric.score(scorable, sample.labels), scorable, combined)


def _calibrate(dev: Dev, out_of_fold: np.ndarray) -> tuple[Calibration, np.ndarray]:
    """The fit to every row, and each fold's probabilities under the fit to the other folds."""
    sample, kind = dev.sample, KINDS[dev.sample.metric.kind]
    final, calibrated = kind.fit_calibration(sample, out_of_fold, sample.labels), np.empty_like(out_of_fold)
    for fold in np.unique(dev.folds):
        rows = dev.folds == fold
        from_other_folds = kind.fit_calibration(sample, out_of_fold[~rows], sample.labels[~rows], final)
        calibrated[rows] = kind.calibrate(from_other_folds, out_of_fold[rows])
    return final, calibrated


def _standardised(scores: np.ndarray) -> np.ndarray:
    """A correlation lets each fold's blend have a scale of its own, which would spoil the pooled score."""
    return (scores - scores.mean()) / scores.std() if np.ptp(scores) else np.zeros_like(scores)


def _row(entry: Entry) -> dict[str, Any]:
    return {"in_sample": entry.in_sample, "out_of_fold": entry.out_of_fold, "members": entry.blend.members}


def _interval(sample: Sample, predictions: np.ndarray) -> dict[str, float | None]:
    return interval(sample.metric.name, predictions, sample.labels, sample.groups).to_dict()


def _best_single(dev: Dev, expert: Entry) -> dict[str, Any]:
    (index,) = expert.blend.members
    models = (dev.sample.predictions[model] for model in dev.usable)
    return {
        "index": index,
        "in_sample": expert.in_sample,
        **_interval(dev.sample, expert.predictions),
        "threshold": expert.threshold,
        "optimism": selection_bias(dev.sample, models, dev.usable.tolist().index(index)),
    }


def _by_size(dev: Dev, name: str, winner: Entry, limit: int) -> list[dict[str, Any]]:
    doubling = (EVERY_SIZE_UP_TO << power for power in range(limit.bit_length()))
    sizes = [size for size in (*range(1, EVERY_SIZE_UP_TO), *doubling) if size < limit]
    entries = [*_cross_fit(dev, [(name, size) for size in sizes]), winner]
    return [{"limit": size, **_row(entry)} for size, entry in zip([*sizes, limit], entries, strict=True)]
