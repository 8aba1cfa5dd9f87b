"""Fits a combiner within a limit on the work for a row: as a cascade where that suits, or with fewer members.

A cascade is fitted to agree with the whole blend, and reads no label. So a small dev set cannot mislead it
into dropping a member that was merely unlucky there.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tunesemble.ensembling.combine.answers import Threshold, recentre
from tunesemble.ensembling.combine.blend import Blend, running_totals
from tunesemble.ensembling.combine.cascade import Stage, first_members, margins, run_cascade
from tunesemble.ensembling.combine.combiners import DEFAULT, fit_among
from tunesemble.ensembling.combine.greedy import select
from tunesemble.ensembling.combine.kinds import KINDS
from tunesemble.ensembling.combine.losses import Loss, priced, smooth_loss
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.ensembling.combine.work import Work

# Unless the limit forces it sooner, a row stops once the chance that later members would overturn its class
# is below 1 minus this: three standard deviations, and more where few rows measured them.
SURE = 0.99865
POWERS = 0.05, 20.0  # above zero, so that no class changes
NEGLIGIBLE = 1e-4  # in log odds
# The weight of a cheap model that joins only to answer the easy rows.
SCREENING_WEIGHT = 0.01


@dataclass(frozen=True)
class Plan:
    blend: Blend
    stages: list[Stage]
    reach: list[float]  # the share of rows that each member sees

    @classmethod
    def of(cls, blend: Blend) -> "Plan":
        return cls(blend, [], [1.0] * len(blend.members))

    def apply(self, predictions: np.ndarray, rows: np.ndarray, threshold: Threshold) -> np.ndarray:
        """To these rows of every model's predictions."""
        members = self.blend.members
        return run_cascade(
            self.blend, self.stages, threshold, lambda i, some: predictions[members[i], rows[some]]
        )


def can_cascade(sample: Sample, blend: Blend) -> bool:
    """The first members of a vote show no doubt, and a sum of negative weights has no first part."""
    return sample.cascades and blend.rule in ("sum", "logistic") and sum(blend.coefficients) > 0


class Cascade:
    """A blend's members in their order, measured once on some rows for any limit."""

    def __init__(self, blend: Blend, made: np.ndarray, work: Work, threshold: Threshold) -> None:
        """`made` has the members' predictions."""
        self.blend, self.costs = blend, work.in_turn(blend.members)
        *partial, whole = (recentre(each, threshold) for each in running_totals(blend, made))
        decisions, self.powers, self.spreads, leads = [], [], [], []
        for so_far in partial:
            decisions.append(so_far.argmax(1))
            # The whole blend's margin for the same class is a multiple of this one, plus noise.
            own, final = margins(so_far, decisions[-1]), margins(whole, decisions[-1])
            self.powers.append(float(np.clip(own @ final / max(own @ own, NEGLIGIBLE), *POWERS)))
            self.spreads.append(max(float(np.mean((final / self.powers[-1] - own) ** 2)) ** 0.5, NEGLIGIBLE))
            leads.append(own / self.spreads[-1])
        self.decisions = np.array([*decisions, whole.argmax(1)])  # [members, rows]
        # [stages, rows]: the widest margin so far, in spreads. One bar on it serves every stage.
        self.leads = np.maximum.accumulate(np.reshape(leads, (len(leads), len(whole))))

    @cached_property
    def safe_bar(self) -> float:
        from scipy.special import stdtrit  # slow to import

        return float(stdtrit(max(self.leads.shape[1] - 1, 1), SURE))

    def bar(self, budget: float) -> float:
        """The highest that the budget allows, midway between two rows' leads."""
        stages, rows = np.nonzero(self.leads < self.safe_bar)
        leads, costs = self.leads[stages, rows], self.costs[1:][stages] / self.leads.shape[1]
        order = np.argsort(leads)
        count = np.searchsorted(self.costs[0] + costs[order].cumsum(), budget, "right")
        if count == len(leads):
            return self.safe_bar
        return float(np.pad(leads[order], (1, 0))[count : count + 2].mean() * (1 - 1e-5))

    def decide(self, budget: float) -> np.ndarray:
        last = (self.leads < self.bar(budget)).sum(0)
        return self.decisions[last, np.arange(len(last))]

    def plan(self, budget: float) -> Plan:
        """A member that no row reached stays for rarer rows, unless the budget binds or it adds nothing."""
        bar = self.bar(budget)
        reach, stages = [1.0], []
        for leads, spread, power in zip(self.leads, self.spreads, self.powers, strict=True):
            share = float(np.mean(leads < bar))
            is_full = bar < self.safe_bar or np.dot(reach, self.costs[: len(reach)]) >= budget * (1 - 1e-6)
            if spread == NEGLIGIBLE or (is_full and not share):
                break
            reach.append(share)
            stages.append(Stage(float(bar * spread), power))
        return Plan(first_members(self.blend, len(reach)), stages, reach)


class Option(NamedTuple):
    pool: tuple[int, ...]  # what the combiner chooses from
    first: int | None = None  # a model to run before the rest


class Planner:
    """One combiner on one sample. What it fits for one budget is kept for the next."""

    def __init__(self, name: str, sample: Sample, limit: int) -> None:
        self.name, self.sample, self.limit = name, sample, limit
        self.everything = tuple(range(sample.models))
        self.blends: dict[tuple[int, ...], Blend] = {}
        self.cascades: dict[Option, Cascade] = {}

    def within(self, budget: float) -> Blend:
        """With its members in running order. Some model must cost no more than the budget."""
        whole, work = self._fit(self.everything), self.sample.work
        if work is None:
            return whole
        cascades = can_cascade(self.sample, whole)
        if work.together(whole.members) <= budget:
            return _ordered(whole, work) if cascades else whole
        if not cascades:
            loss = priced(self._loss, work, budget)
            best = min(
                (select(loss, pool, self.limit) for pool in _pools(work, budget)), key=lambda s: s.loss
            )
            return self._fit(tuple(sorted(set(best.picks))))

        options = [Option(self.everything)]
        for pool in _pools(work, budget):
            options.append(Option(tuple(pool.tolist())))
            best_alone = int(pool[self._loss([], pool).argmin()])
            if self.name == DEFAULT and self.limit > 1:
                options.append(Option(self.everything, best_alone))
        suited = (option for option in options if can_cascade(self.sample, self._fit(option.pool)))
        affordable = [each for option in suited if (each := self._cascade(option, work)).costs[0] <= budget]
        if not affordable:
            return self._fit((best_alone,))
        # The accuracy that each would have if the whole blend's probabilities were the truth.
        truth = recentre(whole.apply(self.sample.predictions), self._threshold)
        chosen = max(affordable, key=lambda each: truth[np.arange(len(truth)), each.decide(budget)].sum())
        return chosen.plan(budget).blend

    @cached_property
    def _loss(self) -> Loss:
        return smooth_loss(self.sample)

    @cached_property
    def _threshold(self) -> Threshold:
        sample, whole = self.sample, self._fit(self.everything)
        return KINDS[sample.metric.kind].fit_threshold(sample, whole.apply(sample.predictions), sample.labels)

    def _fit(self, pool: tuple[int, ...]) -> Blend:
        if pool not in self.blends:
            models = np.array(pool)
            self.blends[pool] = fit_among(self.name, self.sample.of_models(models), models, self.limit)
        return self.blends[pool]

    def _cascade(self, option: Option, work: Work) -> Cascade:
        if option not in self.cascades:
            blend = self._fit(option.pool)
            if option.first is not None and option.first not in blend.members:
                kept = first_members(blend, self.limit - 1)  # Greedy's are heaviest first.
                weights = [(1 - SCREENING_WEIGHT) * weight for weight in kept.coefficients]
                blend = Blend([option.first, *kept.members], [SCREENING_WEIGHT, *weights])
            blend = _ordered(blend, work, option.first)
            self.cascades[option] = Cascade(
                blend, self.sample.predictions[blend.members], work, self._threshold
            )
        return self.cascades[option]


def _ordered(blend: Blend, work: Work, first: int | None = None) -> Blend:
    """Next is always the member with the most weight for the work that it adds."""
    weights = dict(zip(blend.members, blend.coefficients, strict=True))
    order = [] if first is None else [first]
    while left := [member for member in weights if member not in order]:
        added = np.maximum(work.added(order)[left], 1e-12)
        order.append(left[np.argmax(np.array([weights[member] for member in left]) / added)])
    return replace(blend, members=order, coefficients=[weights[member] for member in order])


def _pools(work: Work, budget: float) -> list[np.ndarray]:
    """Several models that are cheap, or that share work, may beat the best one that the budget allows.

    So these are the models up to each level of cost, and each set that shares a part.
    """
    alone = work.added([])
    levels = np.round(3 * np.log2(alone / alone.min()))
    pools = np.vstack([levels <= np.unique(levels)[:, None], work.needs.T[work.needs.sum(0) > 1]])
    return [np.flatnonzero(pool) for pool in np.unique(pools & (alone <= budget), axis=0) if pool.any()]
