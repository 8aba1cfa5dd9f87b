"""Which trial comes next. The answer depends on the study folder alone, so a resumed search just goes on."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import effective
from tunesemble.core.config.training_length import epochs_within
from tunesemble.core.models.spec import AnySpec, ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Proposal, Trial, next_number
from tunesemble.search.budget import is_late
from tunesemble.search.durations import Durations
from tunesemble.search.sampler import Sampler
from tunesemble.search.space import Space, Values

# A trial that would outlast the budget is shortened, but not to less than this share of its length.
SHORTEST_SHARE = 1 / 3


class Candidate(NamedTuple):
    origin: Any
    turn: str | None
    values: Values
    spec: AnySpec
    uncut_epochs: float | None = None


class Proposer:
    def __init__(self, space: Space) -> None:
        self.space, self.settings, self.sampler = space, space.study.search, Sampler(space)
        self.baselines = space.baselines(self.sampler.tasks)
        self.listed = [
            (origin, values, self._identity(space.spec(values).recipe, "seed" in values))
            for origin, values in space.listed()
        ]
        self._seen: dict[int, tuple[str, str]] = {}

    def _identity(self, recipe: Recipe, with_seed: bool) -> str:
        values = effective(recipe, self.space.tasks)
        return json.dumps(values if with_seed else values | {"seed": None}, sort_keys=True)

    def _seed(self, values: Values, number: int) -> int:
        """An ablation compares recipes on the same seeds. A search varies them, to vary the ensemble."""
        if "seed" in values or "seed" in self.space.study.recipe:
            return self.space.recipe(values).seed
        return self.settings.seed + (0 if self.settings.is_ablation else number)

    def next(self, trials: list[Trial], durations: Durations | None = None) -> Proposal | None:
        """None when the budget in trials is spent, or the space is. `durations` is for a budget in time."""
        searched = [trial for trial in trials if trial.is_searched]
        if len(searched) >= (self.settings.trial_limit or len(searched) + 1):
            return None
        for trial in searched:
            if trial.number not in self._seen:
                uncut = trial.proposal.uncut_epochs
                recipe = trial.spec.recipe.with_values({"epochs": uncut}) if uncut else trial.spec.recipe
                self._seen[trial.number] = self._identity(recipe, True), self._identity(recipe, False)
        tried = {identity for trial in searched for identity in self._seen[trial.number]}
        number = next_number(trials)
        for candidate in self._candidates(trials, searched, tried, number):
            if self._identity(candidate.spec.recipe, True) in tried:
                continue
            if fitting := self._within_time(candidate, durations, is_first=not searched):
                return Proposal(
                    number=number,
                    origin=fitting.origin,
                    turn=fitting.turn,
                    chosen=fitting.values,
                    spec=fitting.spec,
                    uncut_epochs=fitting.uncut_epochs,
                    rungs=self.settings.checkpoints,
                )
        return None

    def _within_time(
        self, candidate: Candidate, durations: Durations | None, is_first: bool
    ) -> Candidate | None:
        """Shortened if it may be, since a trial that is cut off never reaches its low final rates.

        Where that is not enough, a larger encoder of the shortlist is passed over; any other trial starts.
        """
        spec = candidate.spec
        if durations is None or not isinstance(spec, ModelSpec):
            return candidate
        share = durations.share_that_fits(spec, self.settings.checkpoints if spec.recipe.epochs else 1)
        if share >= 1:
            return candidate
        epochs = epochs_within(share * spec.recipe.epochs)
        is_ours = self.space.study.space is None and "epochs" in self.space.dimensions
        may_shorten = is_ours and "epochs" in candidate.values and candidate.values not in self.space.given
        is_enough = epochs >= SHORTEST_SHARE * spec.recipe.epochs or (is_first and share > 0)
        if may_shorten and is_enough and not self.settings.is_ablation:
            shorter = spec.model_copy(update={"recipe": spec.recipe.with_values({"epochs": epochs})})
            values = candidate.values | {"epochs": epochs}
            return candidate._replace(values=values, spec=shorter, uncut_epochs=spec.recipe.epochs)
        return None if spec.recipe.encoder in self.space.shortlist[1:] else candidate

    def _candidates(
        self, trials: list[Trial], searched: list[Trial], tried: set[str], number: int
    ) -> Iterator[Candidate]:
        def seeded(values: Values) -> ModelSpec:
            return self.space.spec(values | {"seed": self._seed(values, number)})

        fitted = [trial.spec.recipe for trial in trials if trial.is_baseline]
        for spec in self.baselines:
            if spec.recipe not in fitted:
                yield Candidate("baseline", None, {"encoder": spec.recipe.encoder, "epochs": 0}, spec)
        if self.settings.seeds > 1:
            yield from self._repeats(searched)
        for origin, values, identity in self.listed:
            if identity not in tried:
                yield Candidate(origin, None, values, seeded(values))
        if self.settings.sampler == "grid":
            return
        turns = self.sampler.turns
        taken = sum(trial.proposal.origin == "sampled" for trial in searched)
        # A recipe runs again with another seed only once no turn has an untried one left.
        repeats = []
        for turn in (turns[(taken + skipped) % len(turns)] for skipped in range(len(turns))):
            for encoder in self.sampler.encoders(trials, turn, number):
                for values in filter(
                    self.space.is_sensible, self.sampler.candidates(trials, turn, number, encoder)
                ):
                    candidate = Candidate("sampled", turn, values, seeded(values))
                    if self._identity(candidate.spec.recipe, with_seed=False) in tried:
                        repeats.append(candidate)
                    else:
                        yield candidate
                        break  # It was too slow for the time left, so on to another encoder.
        yield from repeats

    def _repeats(self, searched: list[Trial]) -> Iterator[Candidate]:
        runs = Counter(self._seen[trial.number][1] for trial in searched)
        for trial in searched:
            first, recipe = trial.proposal, trial.spec.recipe
            if first.origin != "repeat" and runs[self._seen[trial.number][1]] < self.settings.seeds:
                for offset in range(1, self.settings.seeds):
                    reseeded = recipe.with_values({"seed": (recipe.seed + offset) % 2**32})
                    yield Candidate(
                        "repeat",
                        first.turn,
                        first.chosen,
                        trial.spec.model_copy(update={"recipe": reseeded}),
                    )


def resumable(trials: list[Trial]) -> list[int]:
    return [trial.number for trial in trials if not trial.outcome and trial.proposal.origin != "manual"]


def has_work(folder: StudyFolder, space: Space, budget_end: float) -> bool:
    """Whether it is worth starting Ray."""
    trials = folder.trials()
    return not is_late(folder, trials, budget_end) and bool(resumable(trials) or Proposer(space).next(trials))
