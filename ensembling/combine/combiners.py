"""Every way to choose and weight members. Each takes a sample and a limit on members, and gives a blend."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.greedy import Selection, select
from tunesemble.ensembling.combine.kinds import KINDS
from tunesemble.ensembling.combine.losses import metric_loss, priced, smooth_loss
from tunesemble.ensembling.combine.sample import Sample

DEFAULT = "greedy"
# Those that compete under `auto`. The rest double a contest's time, and seldom help on unseen rows.
CONTENDERS = (DEFAULT, "expert", "average", "expert_mean_50", "stacking")
CONTESTS = ("auto", "all")
BAGS = 10
SORTED_START = 3


@dataclass(frozen=True)
class Combiner:
    fit: Callable[[Sample, int], Blend]
    # A vote needs classes. This names its counterpart for scores.
    for_scores: str | None = None

    @property
    def classes_only(self) -> bool:
        return self.for_scores is not None


def expert(sample: Sample, limit: int) -> Blend:
    return Blend([int(sample.ranking[0])], [1.0])


def leaders(sample: Sample, limit: int, *, expert_weight: float | None = None, vote: bool = False) -> Blend:
    """The best models by the metric. They share equally whatever weight is not set aside for the expert."""
    members = sample.ranking[:limit].tolist()
    if expert_weight == 1 or len(members) == 1:
        return expert(sample, limit)
    first = expert_weight or 1 / len(members)
    others = [(1 - first) / (len(members) - 1)] * (len(members) - 1)
    mean = Blend(members, [first, *others])
    return KINDS[sample.metric.kind].vote(sample, mean) if vote else mean


def fitted_expert_weight(sample: Sample, limit: int, *, vote: bool = False) -> Blend:
    weights = np.linspace(1 / min(limit, sample.models), 1, 9).tolist()
    blends = [leaders(sample, limit, expert_weight=weight, vote=vote) for weight in weights]
    return max(blends, key=lambda blend: sample.signed_score(blend.apply(sample.predictions)))


def greedy(sample: Sample, limit: int, *, sorted_start: int = 0) -> Blend:
    loss = smooth_loss(sample)
    if sample.work and not sample.scores_one_class:  # There a cascade saves more, and loses less.
        loss = priced(loss, sample.work)
    selection = select(loss, np.arange(sample.models), limit, sorted_start=sorted_start)
    return _mean_of([selection], limit)


def greedy_on_metric(sample: Sample, limit: int) -> Blend:
    return _mean_of([select(metric_loss(sample), np.arange(sample.models), limit)], limit)


def bagged_models(sample: Sample, limit: int) -> Blend:
    """Greedy selection from random halves of the models, so that no lucky one is in every fit."""
    random, loss = np.random.default_rng(sample.seed), smooth_loss(sample)
    halves = [np.sort(random.permutation(sample.models)[: (sample.models + 1) // 2]) for _ in range(BAGS)]
    return _mean_of((select(loss, half, limit) for half in halves), limit)


def bagged_rows(sample: Sample, limit: int) -> Blend:
    random, models = np.random.default_rng(sample.seed), np.arange(sample.models)
    losses = (smooth_loss(sample, sample.resample(random)) for _ in range(BAGS))
    return _mean_of((select(loss, models, limit) for loss in losses), limit)


def stacking(sample: Sample, limit: int) -> Blend:
    return KINDS[sample.metric.kind].stack(sample, greedy(sample, limit))


def _mean_of(selections: Iterable[Selection], limit: int) -> Blend:
    """The mean of the selections' weights, cut to the heaviest `limit` members."""
    shares: dict[int, float] = {}
    for picks, _ in selections:
        for model, count in Counter(picks).items():
            shares[model] = shares.get(model, 0) + count / len(picks)
    members = sorted(shares, key=lambda model: -shares[model])[:limit]
    total = sum(shares[model] for model in members)
    return Blend(members, [shares[model] / total for model in members])


def fit_among(name: str, sample: Sample, pool: np.ndarray, limit: int) -> Blend:
    """Fit on a sample that holds only the models of `pool`, and number the members as the pool does."""
    blend = COMBINERS[name].fit(sample, limit)
    return replace(blend, members=pool[blend.members].tolist())


COMBINERS: dict[str, Combiner] = {
    "greedy": Combiner(greedy),
    "expert": Combiner(expert),
    "average": Combiner(leaders),
    "majority_vote": Combiner(partial(leaders, vote=True), for_scores="average"),
    "expert_mean_50": Combiner(partial(leaders, expert_weight=0.5)),
    "expert_mean_75": Combiner(partial(leaders, expert_weight=0.75)),
    "expert_mean_fitted": Combiner(fitted_expert_weight),
    "expert_vote_50": Combiner(partial(leaders, expert_weight=0.5, vote=True), for_scores="expert_mean_50"),
    "expert_vote_75": Combiner(partial(leaders, expert_weight=0.75, vote=True), for_scores="expert_mean_75"),
    "expert_vote_fitted": Combiner(partial(fitted_expert_weight, vote=True), for_scores="expert_mean_fitted"),
    "bootstrap": Combiner(bagged_rows),
    "stacking": Combiner(stacking),
    "greedy_metric": Combiner(greedy_on_metric),
    "greedy_sorted": Combiner(partial(greedy, sorted_start=SORTED_START)),
    "greedy_bagged": Combiner(bagged_models),
}
