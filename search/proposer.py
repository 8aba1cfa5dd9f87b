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
from tunesemble.search.defaults import FROZEN_SHARES
from tunesemble.search.durations import Durations
from tunesemble.search.sampler import Sampler
from tunesemble.search.shortlist import needs_fine_tuning
from tunesemble.search.space import Space, Values

# A trial that would outlast the budget is shortened, but not to less than this share of its length.
SHORTEST_SHARE = 1 / 3


class Candidate(NamedTuple):
    origin: Any
    turn: str | None
    values: Values
    spec: AnySpec

    def changed(self, values: Values) -> "Candidate":
        spec = self.spec.model_copy(update={"recipe": self.spec.recipe.with_values(values)})
        return self._replace(values=self.values | values, spec=spec)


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
                proposal = trial.proposal
                uncut = {"epochs": proposal.uncut_epochs, "frozen_layers": proposal.uncut_frozen_layers}
                recipe = trial.spec.recipe.with_values({k: v for k, v in uncut.items() if v is not None})
                self._seen[trial.number] = self._identity(recipe, True), self._identity(recipe, False)
        tried = {identity for trial in searched for identity in self._seen[trial.number]}
        number = next_number(trials)
        for candidate in self._candidates(trials, searched, tried, number):
            if self._identity(candidate.spec.recipe, True) in tried:
                continue
            if fitting := self._within_time(candidate, durations, is_first=not searched):
                asked, given = candidate.spec.recipe, fitting.spec.recipe
                is_deeper = asked.frozen_layers != given.frozen_layers
                return Proposal(
                    number=number,
                    origin=fitting.origin,
                    turn=fitting.turn,
                    chosen=fitting.values,
                    spec=fitting.spec,
                    uncut_epochs=asked.epochs if asked.epochs != given.epochs else None,
                    uncut_frozen_layers=asked.frozen_layers if is_deeper else None,
                    rungs=self.settings.checkpoints,
                )
        return None

    def _within_time(
        self, candidate: Candidate, durations: Durations | None, is_first: bool
    ) -> Candidate | None:
        """Made quicker if it may be, since a trial that is cut off never reaches its low final rates.

        More layers are frozen first, and only then is it shortened. Where that is not enough, a larger
        encoder of the shortlist is passed over; any other trial starts.
        """
        spec, space = candidate.spec, self.space
        if durations is None or not isinstance(spec, ModelSpec):
            return candidate
        encoder, checkpoints = spec.recipe.encoder, self.settings.checkpoints if spec.recipe.epochs else 1
        is_larger = encoder in space.shortlist[1:]
        if candidate.origin == "baseline" and is_larger and needs_fine_tuning(encoder):
            first = (v for _, v, _ in self.listed if v.get("encoder") == encoder)
            tuned = (Candidate("given", None, values, space.spec(values)) for values in first)
            if not any(self._within_time(each, durations, is_first=False) for each in tuned):
                return None
        is_ours = space.study.space is None and candidate.values not in space.given
        free = candidate.values if is_ours and candidate.origin != "baseline" else {}
        free = {} if self.settings.is_ablation else free
        deeper = [s for s in FROZEN_SHARES if s > free["frozen_layers"]] if "frozen_layers" in free else []
        for option in [candidate, *(candidate.changed({"frozen_layers": each}) for each in deeper)]:
            assert isinstance(option.spec, ModelSpec)
            if (share := durations.share_that_fits(option.spec, checkpoints)) >= 1:
                return option
        epochs = epochs_within(share * spec.recipe.epochs)
        if "epochs" in free and (epochs >= SHORTEST_SHARE * spec.recipe.epochs or (is_first and share > 0)):
            return option.changed({"epochs": epochs})
        return None if is_larger else option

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
