"""The entry points: fit an ensemble for one task, or for several under a shared limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core.errors import InputError, nearest
from tunesemble.core.intervals import group_codes
from tunesemble.core.metrics import METRICS
from tunesemble.ensembling.budget import Planner
from tunesemble.ensembling.combine.arrays import finite_models, read_problem
from tunesemble.ensembling.combine.combiners import COMBINERS, CONTESTS, DEFAULT
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.ensembling.combine.work import Costs, Work
from tunesemble.ensembling.contest import Dev, Setting, budget_of, hold_contest
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.folds import assign_folds
from tunesemble.ensembling.pool import choose_pool


@dataclass(frozen=True)
class Problem:
    """One task's part of `fit_tasks`.

    Args:
        names: One for each model. A model that serves several tasks has the same name in each.
        predictions, labels, metric, groups, costs: As for `fit`.

    Example:
        >>> Problem(["small", "large"], [[0.4, 0.6], [0.1, 0.9]], [0, 1]).metric
        'accuracy'
    """

    names: list[str]
    predictions: ArrayLike
    labels: ArrayLike
    metric: str = "accuracy"
    groups: ArrayLike | None = None
    costs: Costs | None = None


def fit(
    predictions: ArrayLike,
    labels: ArrayLike,
    metric: str = "accuracy",
    *,
    groups: ArrayLike | None = None,
    costs: Costs | None = None,
    combiner: str = "auto",
    max_members: int = 5,
    max_cost: float | None = None,
    cascade: bool = True,
    folds: int = 5,
    seed: int = 0,
    calibrate: bool = True,
) -> Ensemble:
    """Choose at most `max_members` models and a way to combine them.

    Args:
        predictions: Models x rows x classes of probabilities; or models x rows of scores, or of the
            probability of class 1. A model that predicts NaN or infinity is left out.
        labels: Class indices or scores, one for each row. For a multi-label task, rows x labels of 0 and 1,
            with predictions of models x rows x labels.
        metric: accuracy, macro_f1, matthews, average_precision, log_loss, pearson, spearman or rmse.
        groups: A name or number for each row. Rows that share one never cross a fold or a resample.
        costs: Each model's work for a row, in any unit; or a dict of its parts' work by name, where a part
            that several models have is done once. With `max_cost` they are equal by default. With neither,
            predicting counts as free.
        combiner: A name in `COMBINERS`; "auto" to let five of them compete out of fold; or "all".
        max_members: The most models that the ensemble may use.
        max_cost: The most work for a row, on average, as a multiple of the best single model's.
        cascade: Whether later members see only the rows still in doubt, where work counts and the metric
            reads only each row's class.
        folds: How many parts the rows are cut into, for scores out of fold.
        seed: For the folds and the resamples.
        calibrate: Whether to fit a temperature to the out-of-fold probabilities. It changes no class.

    Raises:
        InputError: If the input cannot be interpreted, such as logits in place of probabilities.

    Example:
        >>> labels = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
        >>> too_high, too_low = [y + 1 for y in labels], [y - 1 for y in labels]
        >>> ensemble = fit([too_high, too_low], labels, metric="rmse")
        >>> ensemble.members, ensemble.weights
        ([0, 1], [0.5, 0.5])
        >>> ensemble.predict([[8.0], [6.0]]).tolist()
        [7.0]
    """
    _check_options(combiner, max_members, max_cost, folds, seed)
    dev = _read(Problem([], predictions, labels, metric, groups, costs), combiner, folds, seed, {})
    dev = _with_work(dev, costs, max_cost, cascade)
    return hold_contest(dev, Setting(combiner, max_members, max_cost), calibrate)


def fit_tasks(
    problems: dict[str, Problem],
    *,
    max_total: int | None = None,
    combiner: str = "auto",
    max_members: int = 5,
    max_cost: float | None = None,
    cascade: bool = True,
    folds: int = 5,
    seed: int = 0,
    calibrate: bool = True,
) -> dict[str, Ensemble]:
    """`fit` for each task, using at most `max_total` distinct models among them all.

    Args:
        problems: Each task's `Problem`, by the task's name.
        max_total: The most distinct models over all tasks; None for no limit.
        combiner, max_members, max_cost, cascade, folds, seed, calibrate: As for `fit`. Where a vote is
            forced, a regression task takes the mean with the same weights.

    Returns:
        Each task's ensemble. Its `members` are indices into that task's `names`.

    Example:
        >>> labels, sure, unsure = [0, 1, 0, 1], [0.1, 0.9, 0.1, 0.9], [0.4, 0.6, 0.4, 0.6]
        >>> problems = {
        ...     "topic": Problem(["topic only", "shared"], [sure, unsure], labels),
        ...     "tone": Problem(["shared"], [sure], labels),
        ... }
        >>> fit_tasks(problems)["topic"].members, fit_tasks(problems, max_total=1)["topic"].members
        ([0], [1])
    """
    _check_options(combiner, max_members, max_cost, folds, seed)
    if max_total is not None:
        _require_whole("max_total", max_total, 1)
    distinct = {name for problem in problems.values() for name in problem.names}
    if max_total is not None and max_total >= min(len(distinct), max_members * len(problems)):
        max_total = None

    combiners = {task: _suited(combiner, problem.metric) for task, problem in problems.items()}
    devs: dict[str, Dev] = {}
    fold_of_group: dict[str, int] = {}
    for task, problem in sorted(problems.items()):
        with _naming(task):
            # Tasks that choose their models together must also leave a group out together.
            devs[task] = _read(problem, combiners[task], folds, seed, fold_of_group if max_total else {})
            if not len(set(problem.names)) == len(problem.names) == devs[task].sample.models:
                raise InputError(f"names must be {devs[task].sample.models} different names, one a model.")
            devs[task] = _with_work(devs[task], problem.costs, max_cost, cascade)
    if max_total:
        devs = _with_pools(devs, problems, max_members, max_total, max_cost)
    return {
        task: hold_contest(devs[task], Setting(combiners[task], max_members, max_cost), calibrate)
        for task in problems
    }


def default_members(problem: Problem, max_members: int, max_cost: float | None, cascade: bool) -> list[str]:
    """The default combiner's choice, far sooner than a contest's. Too low a limit gets the cheapest."""
    sample, usable = _read_sample(replace(problem, groups=None), seed=0)  # it makes no folds
    dev = _with_work(Dev(sample, sample.groups, usable), problem.costs, None, cascade)
    planner = Planner(DEFAULT, dev.sample.of_models(usable), max_members)
    blend = planner.within(max(budget_of(max_cost), dev.least_cost))
    return [problem.names[member] for member in usable[blend.members]]


def _suited(combiner: str, metric: str) -> str:
    on_scores = combiner in COMBINERS and metric in METRICS and METRICS[metric].kind == "regression"
    return (COMBINERS[combiner].for_scores or combiner) if on_scores else combiner


def _with_work(dev: Dev, costs: Costs | None, max_cost: float | None, cascade: bool) -> Dev:
    if costs is None and max_cost is None:
        return dev
    sample = dev.sample
    work = Work.read(np.ones(sample.models) if costs is None else costs, sample.models)
    work = work.relative_to(dev.usable[sample.of_models(dev.usable).ranking[0]])
    dev = replace(dev, sample=replace(sample, work=work, cascades=cascade and sample.scores_one_class))
    if (least := dev.least_cost) > budget_of(max_cost):
        raise InputError(
            f"max_cost is {max_cost:g}, but the cheapest model costs {np.ceil(least * 1000 - 1e-6) / 1000:g} "
            "times the best single one. Allow at least that."
        )
    return dev


def _affordable(dev: Dev, max_cost: float | None) -> Dev:
    work = dev.sample.work
    return replace(dev, usable=dev.usable[work.added([])[dev.usable] <= budget_of(max_cost)]) if work else dev


def _with_pools(
    given: dict[str, Dev],
    problems: dict[str, Problem],
    max_members: int,
    max_total: int,
    max_cost: float | None,
) -> dict[str, Dev]:
    """The shared pool is chosen again without each fold, so that out-of-fold scores pay for that choice."""
    devs = {task: _affordable(dev, max_cost) for task, dev in given.items()}
    names = {task: [problems[task].names[model] for model in dev.usable] for task, dev in devs.items()}
    pools: dict[str, dict[int, np.ndarray]] = {task: {} for task in devs}
    for fold in sorted({fold for dev in devs.values() for fold in dev.fits}):
        samples = {task: dev.without(fold) for task, dev in devs.items()}
        chosen = choose_pool(samples, names, max_members, max_total)
        for task, dev in devs.items():
            pools[task][fold] = dev.usable[[name in chosen for name in names[task]]]
    return {task: replace(dev, pools=pools[task]) for task, dev in given.items()}


def _read_sample(problem: Problem, seed: int) -> tuple[Sample, np.ndarray]:
    """With the models that are usable."""
    metric = METRICS[problem.metric]
    predictions, labels = read_problem(problem.predictions, problem.labels, metric)
    usable = finite_models(predictions)
    if not len(usable):
        raise InputError("Every model's predictions contain NaN or infinity.")
    groups = group_codes(problem.groups, len(labels))
    return Sample(predictions, labels, metric.suited_to(labels), groups, seed), usable


def _read(problem: Problem, combiner: str, folds: int, seed: int, fold_of_group: dict[str, int]) -> Dev:
    sample, usable = _read_sample(problem, seed)
    if combiner not in CONTESTS and COMBINERS[combiner].classes_only and not sample.classes:
        raise InputError(f"The combiner {combiner} votes on classes, so it cannot combine scores.")
    fold_of_row = assign_folds(sample.groups, problem.groups, folds, seed, fold_of_group)
    if len(np.unique(fold_of_row)) < 2:
        raise InputError("Scoring out of fold needs at least two rows, in different groups.")
    return Dev(sample, fold_of_row, usable)


def _check_options(combiner: str, max_members: int, max_cost: float | None, folds: int, seed: int) -> None:
    if combiner not in (*CONTESTS, *COMBINERS):
        raise InputError(f"Unknown combiner {combiner!r}. {nearest(str(combiner), [*CONTESTS, *COMBINERS])}")
    _require_whole("max_members", max_members, 1)
    if max_cost is not None and not (isinstance(max_cost, Real) and 0 < max_cost < np.inf):
        raise InputError(f"max_cost must be a number above 0, not {max_cost!r}.")
    _require_whole("folds", folds, 2)
    _require_whole("seed", seed, 0)


def _require_whole(name: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}.")


@contextmanager
def _naming(task: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Task {task}: {error}") from None
