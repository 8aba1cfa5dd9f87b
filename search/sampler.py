"""Optuna's proposals. Its history is rebuilt from the study folder each time, so it has no state to lose."""

import random
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from heapq import nlargest
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from tunesemble.core.config.dimensions import Choices, Dimension
from tunesemble.core.config.recipe_rules import effective
from tunesemble.core.store.records import Trial, signed_score
from tunesemble.search.space import Space, Values

# TPE's own default, 10, would leave a small search, whose turns each see part of it, wholly random.
RANDOM_TRIALS = 4
# Optuna copies each trial that it hears of. TPE calls at most 25 good, and weighs old bad ones little.
BEST_TRIALS, LATEST_TRIALS = 25, 150
# With a few dozen trials, TPE mostly keeps away from all that it has seen, the good with the bad.
INHERITED_SHARE = 0.75
STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "unfinished": TrialState.RUNNING,  # TPE keeps away from these, so that parallel trials differ.
}


def _distribution(dimension: Dimension) -> BaseDistribution:
    """Optuna sees a choice's index, since a choice may be a list."""
    if isinstance(dimension, Choices):
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


class Sampler:
    """Proposals take turns: one for the mean of the tasks (None), then one for each task."""

    def __init__(self, space: Space) -> None:
        self.space = space
        searched = space.dimensions.get("tasks")
        self.subsets = (
            searched.values if isinstance(searched, Choices) else [space.fixed.tasks or list(space.tasks)]
        )
        self.tasks = [name for name in space.tasks if any(name in subset for subset in self.subsets)]
        has_mean = len(self.tasks) > 1 and any(len(subset) == len(self.tasks) for subset in self.subsets)
        self.turns: list[str | None] = [*([None] if has_mean else []), *self.tasks]
        self._searched: dict[int, Values] = {}

    def _aims(self, turn: str | None) -> list[str]:
        return self.tasks if turn is None else [turn]

    def encoders(self, trials: list[Trial], turn: str | None, number: int) -> list[str | None]:
        """The shortlist, best first, but for every third trial. None stands for the space's own choice."""
        if len(self.space.shortlist) < 2:
            return [None]
        ranks = [_ranks(self._signed_scores(trials, name)) for name in self._aims(turn)]

        def standing(encoder: str) -> float:
            own = [trial.number for trial in trials if trial.spec.recipe.encoder == encoder]
            return sum(max((each.get(number, 0.0) for number in own), default=0.0) for each in ranks)

        first, second, *rest = sorted(self.space.shortlist, key=standing, reverse=True)
        return [second, first, *rest] if number % 3 == 0 else [first, second, *rest]

    def _dimensions(self, trials: list[Trial], turn: str | None, encoder: str | None) -> dict[str, Dimension]:
        """A turn trains the tasks that it aims at."""
        aims = self._aims(turn)
        complete = [
            trial
            for trial in trials
            if trial.state == "complete"
            and not trial.is_baseline
            and encoder in (None, trial.spec.recipe.encoder)
            if set(aims) <= set(trial.spec.recipe.tasks or ())
        ]
        ranks = [_ranks(self._signed_scores(complete, name)) for name in aims]
        best = max(complete, key=lambda trial: sum(each[trial.number] for each in ranks), default=None)
        dimensions = self.space.around(encoder, best.spec.recipe if best else None)
        if "tasks" in dimensions:
            dimensions["tasks"] = Choices([subset for subset in self.subsets if set(aims) <= set(subset)])
        return dimensions

    def history(self, trials: list[Trial], turn: str | None, encoder: str | None = None) -> list[FrozenTrial]:
        """The trials that trained the turn's tasks and lie in today's space, as Optuna's trials."""
        trials = [trial for trial in trials if not trial.is_baseline]
        dimensions, aims = self._dimensions(trials, turn, encoder), self._aims(turn)
        distributions = {key: _distribution(dimension) for key, dimension in dimensions.items()}
        signed_scores = {name: self._signed_scores(trials, name) for name in aims}
        if turn is None:
            signed_scores = {name: _ranks(by_trial) for name, by_trial in signed_scores.items()}

        def score(trial: Trial) -> float:
            return fmean(signed_scores[name][trial.number] for name in aims)

        fitting = [
            trial
            for trial in trials
            if set(aims) <= set(trial.spec.recipe.tasks or ())
            and all(value in dimensions[key] for key, value in self._values(trial).items())
        ]
        older = (trial for trial in fitting[:-LATEST_TRIALS] if trial.state == "complete")
        return [
            create_trial(
                state=STATES[trial.state],
                params={key: _encode(dimensions[key], value) for key, value in self._values(trial).items()},
                distributions={key: distributions[key] for key in self._values(trial)},
                value=score(trial) if trial.state == "complete" else None,
                intermediate_values={round(100 * trial.checkpoints[-1].progress): score(trial)}
                if trial.state == "pruned"
                else None,
            )
            for trial in nlargest(BEST_TRIALS, older, key=score) + fitting[-LATEST_TRIALS:]
        ]

    def _values(self, trial: Trial) -> Values:
        """Of the searched keys that had an effect."""
        if trial.number not in self._searched:
            values = effective(trial.spec.recipe, self.space.tasks)
            self._searched[trial.number] = {
                key: values[key] for key in values if key in self.space.dimensions
            }
        return self._searched[trial.number]

    def _signed_scores(self, trials: list[Trial], name: str) -> dict[int, float]:
        task = self.space.tasks[name]
        return {trial.number: signed_score(best, task) for trial in trials if (best := trial.best(task))}

    def candidates(
        self, trials: list[Trial], turn: str | None, number: int, encoder: str | None = None, tries: int = 200
    ) -> Iterator[Values]:
        """The proposal for trial `number`, then alternatives for when that is invalid or a repeat.

        They are random ones and, if the space has only choices, all the rest, which chance may miss.
        """
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        settings, dimensions = self.space.study.search, self._dimensions(trials, turn, encoder)
        seed = (settings.seed * 1_000_003 + number) % 2**32
        at_random = optuna.samplers.RandomSampler(seed)
        study = optuna.create_study(direction="maximize", sampler=at_random)
        if settings.sampler == "tpe":
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                study.sampler = optuna.samplers.TPESampler(
                    seed=seed,
                    n_startup_trials=RANDOM_TRIALS,
                    multivariate=True,
                    group=True,
                    constant_liar=True,
                )
            study.add_trials(history := self.history(trials, turn, encoder))
            study.enqueue_trial(self._inherited(history, random.Random(seed)))
        for _ in range(tries):
            asked = study.ask()
            yield self.space.draw(lambda key, _: _suggest(asked, key, dimensions[key]))  # noqa: B023
            study.sampler = at_random
        if all(isinstance(dimension, Choices) for dimension in dimensions.values()):
            for values in self.space.grid():
                if all(value in dimensions[key] for key, value in values.items()):
                    yield values

    def _inherited(self, history: list[FrozenTrial], generator: random.Random) -> dict[str, int]:
        """Some of the best trial's choices, by index."""
        complete = (trial for trial in history if trial.value is not None)
        best = max(complete, key=lambda trial: trial.value or 0.0, default=None)
        return {
            key: index
            for key, index in (best.params.items() if best else ())
            if isinstance(self.space.dimensions[key], Choices) and generator.random() < INHERITED_SHARE
        }


def _encode(dimension: Dimension, value: Any) -> Any:
    return dimension.values.index(value) if isinstance(dimension, Choices) else value


def _suggest(trial: optuna.Trial, key: str, dimension: Dimension) -> Any:
    if isinstance(dimension, Choices):
        return dimension.values[trial.suggest_categorical(key, range(len(dimension.values)))]
    if dimension.whole:
        return trial.suggest_int(key, int(dimension.low), int(dimension.high), log=dimension.log)
    return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)


def _ranks(signed_scores: dict[int, float]) -> dict[int, float]:
    """From 0 to 1, ties sharing the middle. Metrics differ in scale, so only ranks can be averaged."""
    ordered = sorted(signed_scores.values())
    return {
        n: (bisect_left(ordered, m) + bisect_right(ordered, m)) / (2 * len(ordered))
        for n, m in signed_scores.items()
    }
