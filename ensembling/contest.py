"""The combiners compete out of fold: each one's whole selection is refitted without the rows it predicts."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tunesemble.core.intervals import interval, paired_interval, why_not_measured
from tunesemble.core.metrics import METRICS, Metric
from tunesemble.ensembling.budget import Cascade, Plan, Planner, can_cascade
from tunesemble.ensembling.combine.answers import Calibration, Threshold, recentre
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.combiners import COMBINERS, CONTENDERS, CONTESTS
from tunesemble.ensembling.combine.kinds import KINDS
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.optimism import selection_bias
from tunesemble.ensembling.verdict import judge, judged_out_of_fold

ALL_ROWS = -1  # stands for the final fit among the folds: no row is in it, so none is left out
EVERY_SIZE_UP_TO = 10  # beyond this, the limits in `by_size` double
FRONTIER = (0.05, 0.2, 0.5, 1.0, 1.5, 2.0, 3.0)  # the limits on cost that `frontier` tries


@dataclass(frozen=True)
class Dev:
    sample: Sample
    folds: np.ndarray  # [rows]
    usable: np.ndarray  # the models without NaN or infinity
    pools: dict[int, np.ndarray] | None = None  # under a limit on the total, the models that each fit may use

    @property
    def fits(self) -> list[int]:
        return [*np.unique(self.folds).tolist(), ALL_ROWS]

    @property
    def least_cost(self) -> float:
        """The lowest limit on cost that every fit can meet."""
        work, pools = self.sample.work, self.pools.values() if self.pools else [self.usable]
        return max(float(work.added([])[pool].min()) for pool in pools) if work else 0.0

    def pool(self, fold: int) -> np.ndarray:
        return self.usable if self.pools is None else self.pools[fold]

    def without(self, fold: int) -> Sample:
        rows = np.flatnonzero(self.folds != fold)
        sample = self.sample if len(rows) == len(self.folds) else self.sample.of_rows(rows)
        return sample.of_models(self.pool(fold))


class Setting(NamedTuple):
    combiner: str
    max_members: int
    max_cost: float | None = None


def budget_of(max_cost: float | None) -> float:
    """With room for rounding, so that two models which cost 1 each fit in 2."""
    return np.inf if max_cost is None else max_cost * (1 + 1e-9)


@dataclass(frozen=True)
class Entry:
    """One setting, fitted on all of dev."""

    plan: Plan
    threshold: Threshold
    in_sample: float
    out_of_fold: float
    predictions: np.ndarray  # out of fold, with each fold's threshold applied
    combined: np.ndarray  # the same without it


def hold_contest(dev: Dev, asked: Setting, calibrate: bool) -> Ensemble:
    sample, kind, combiner = dev.sample, KINDS[dev.sample.metric.kind], asked.combiner
    asked = asked._replace(max_members=min(asked.max_members, len(dev.usable)))
    names = [
        name
        for name, each in COMBINERS.items()
        if (name in CONTENDERS or combiner in (name, "all")) and (sample.classes or not each.classes_only)
    ]
    entries = dict(
        zip(names, _cross_fit(dev, [asked._replace(combiner=name) for name in names]), strict=True)
    )

    if combiner in CONTESTS:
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

    # The baseline is the best of all models, whether or not the limits leave room for it.
    expert = entries["expert"]
    if dev.pools or asked.max_cost:
        (expert,) = _cross_fit(replace(dev, pools=None), [Setting("expert", 1)])
    gain = paired_interval(sample.metric.name, predictions, expert.predictions, sample.labels, sample.groups)
    reliable = kind.reliability(probabilities, winner.predictions, sample.labels)
    contest = {
        "metric": sample.metric.name,
        "table": [{"name": name, **_row(dev, entry)} for name, entry in entries.items()],
        "winner": name,
        "reason": reason,
        "dev": score,
        "not_measured": why_not_measured(
            sample.metric.name, sample.labels, sample.groups, sample.classes or 0
        ),
        "best_single": _best_single(dev, expert),
        "gain": gain.to_dict(),
        "optimism": None
        if score["score"] is None
        else round(optimism, 12),  # Sums differ in their last bits.
        "by_size": _by_size(dev, asked._replace(combiner=name), winner),
        "frontier": _frontier(dev, asked._replace(combiner=name), winner),
        "classes": kind.report(predictions, sample.labels),
        "reliability": reliable and reliable.to_dict(),
        "excluded": np.setdiff1d(np.arange(sample.models), dev.usable).tolist(),
    }
    blend, stages = winner.plan.blend, winner.plan.stages or None
    return Ensemble(
        name, blend, sample.models, sample.classes, winner.threshold, calibration, contest, stages
    )


def _may_read_probabilities(metric: Metric) -> bool:
    """Then calibration moves its score. Of a user's metric we know only whether it reads decisions."""
    return metric.name == "log_loss" if METRICS.is_ours(metric.name) else not metric.threshold


def _cross_fit(dev: Dev, settings: list[Setting]) -> list[Entry]:
    """An entry for each setting. Folds are the outer loop, so one copy of the rows is in memory."""
    blends: dict[Setting, dict[int, Blend]] = defaultdict(dict)
    for fold in dev.fits if settings else []:
        sample, planners = dev.without(fold), dict[tuple[str, int], Planner]()
        for setting in settings:
            name, limit, max_cost = setting
            blend = planners.setdefault((name, limit), Planner(name, sample, limit)).within(
                budget_of(max_cost)
            )
            blends[setting][fold] = replace(blend, members=dev.pool(fold)[blend.members].tolist())
    cascades: dict[str, Cascade] = {}  # Settings often share a blend.
    return [_entry(dev, blends[setting], budget_of(setting.max_cost), cascades) for setting in settings]


def _entry(dev: Dev, blends: dict[int, Blend], budget: float, cascades: dict[str, Cascade]) -> Entry:
    sample, metric, kind = dev.sample, dev.sample.metric, KINDS[dev.sample.metric.kind]
    held_out = {fold: dev.folds == fold for fold in blends if fold != ALL_ROWS}
    combined = np.empty(sample.predictions.shape[1:])
    for fold, rows in held_out.items():
        if metric.scale_blind:
            combined[rows] = _standardised(blends[fold].apply(sample.predictions))[rows]
        else:
            combined[rows] = blends[fold].combine(sample.predictions[np.ix_(blends[fold].members, rows)])

    from_all_rows = kind.fit_threshold(sample, combined, sample.labels)
    thresholds: dict[int, Threshold] = dict.fromkeys(blends, from_all_rows)
    # A metric of ranks is blind to one threshold, but a different one in each fold would mix its order.
    if from_all_rows is not None and metric.threshold:
        for fold, rows in held_out.items():
            thresholds[fold] = kind.fit_threshold(sample, combined[~rows], sample.labels[~rows])

    # A row's doubt is its distance from the threshold, so the cascade is fitted after that.
    plans = {fold: Plan.of(blend) for fold, blend in blends.items()}
    for fold, blend in blends.items():
        if sample.work and can_cascade(sample, blend):
            if (key := repr((fold, blend, thresholds[fold]))) not in cascades:
                made = sample.predictions[blend.members][:, dev.folds != fold]
                cascades[key] = Cascade(blend, made, sample.work, thresholds[fold])
            plans[fold] = cascades[key].plan(budget)
    scorable = np.empty_like(combined)
    for fold, rows in held_out.items():
        if sample.cascades:
            combined[rows] = plans[fold].apply(sample.predictions, np.flatnonzero(rows), thresholds[fold])
        scorable[rows] = recentre(combined[rows], thresholds[fold])

    final, threshold = plans[ALL_ROWS], thresholds[ALL_ROWS]
    fitted = final.apply(sample.predictions, np.arange(len(combined)), threshold)
    in_sample = metric.score(recentre(fitted, threshold), sample.labels)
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


def _row(dev: Dev, entry: Entry) -> dict[str, Any]:
    members, reach = entry.plan.blend.members, entry.plan.reach
    row = {"in_sample": entry.in_sample, "out_of_fold": entry.out_of_fold, "members": members}
    if work := dev.sample.work:
        return row | {"reach": reach, "cost": round(float(work.in_turn(members) @ reach), 6)}
    return row


def _interval(sample: Sample, predictions: np.ndarray) -> dict[str, float | None]:
    return interval(sample.metric.name, predictions, sample.labels, sample.groups).to_dict()


def _best_single(dev: Dev, expert: Entry) -> dict[str, Any]:
    (index,) = expert.plan.blend.members
    models = (dev.sample.predictions[model] for model in dev.usable)
    return {
        "index": index,
        "in_sample": expert.in_sample,
        **_interval(dev.sample, expert.predictions),
        "threshold": expert.threshold,
        "optimism": selection_bias(dev.sample, models, dev.usable.tolist().index(index)),
    }


def _by_size(dev: Dev, won: Setting, winner: Entry) -> list[dict[str, Any]]:
    limit = won.max_members
    doubling = (EVERY_SIZE_UP_TO << power for power in range(limit.bit_length()))
    sizes = [size for size in (*range(1, EVERY_SIZE_UP_TO), *doubling) if size < limit]
    entries = [*_cross_fit(dev, [won._replace(max_members=size) for size in sizes]), winner]
    return [{"limit": size, **_row(dev, entry)} for size, entry in zip([*sizes, limit], entries, strict=True)]


def _frontier(dev: Dev, won: Setting, winner: Entry) -> list[dict[str, Any]]:
    """What the winner gives under other limits on cost, cheapest first. Each cost is listed once."""
    if not dev.sample.work:
        return []
    entries = {won.max_cost: winner}
    if won.max_cost is not None:
        (entries[None],) = _cross_fit(dev, [won._replace(max_cost=None)])
    least, most = dev.least_cost, _row(dev, entries[None])["cost"]
    limits = [each for each in FRONTIER if least <= budget_of(each) and each < most and each not in entries]
    entries |= zip(limits, _cross_fit(dev, [won._replace(max_cost=each) for each in limits]), strict=True)
    rows: dict[float, dict[str, Any]] = {}
    for limit, entry in entries.items():
        row = {"max_cost": limit, "chosen": entry is winner, **_row(dev, entry)}
        rows.setdefault(row["cost"], row)
    return [rows[cost] for cost in sorted(rows)]
