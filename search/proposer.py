"""Which trial comes next. The answer depends on the study folder alone, so a resumed search just goes on."""

import json
from collections import Counter
from collections.abc import Iterator

from tunesemble.core.config.recipe_rules import effective
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Proposal, Trial, next_number
from tunesemble.search.budget import is_late
from tunesemble.search.sampler import Sampler
from tunesemble.search.space import Space, Values


class Proposer:
    def __init__(self, space: Space) -> None:
        self.space, self.settings, self.sampler = space, space.study.search, Sampler(space)
        self.listed = [
            (origin, values, self._identity(space.spec(values), "seed" in values))
            for origin, values in space.listed()
        ]
        self._seen: dict[int, tuple[str, str]] = {}

    def _identity(self, spec: ModelSpec, with_seed: bool) -> str:
        values = effective(spec.recipe, self.space.tasks)
        return json.dumps(values if with_seed else values | {"seed": None}, sort_keys=True)

    def _seed(self, values: Values, number: int) -> int:
        """An ablation compares recipes on the same seeds. A search varies them, to vary the ensemble."""
        if "seed" in values or "seed" in self.space.study.recipe:
            return self.space.recipe(values).seed
        return self.settings.seed + (0 if self.settings.is_ablation else number)

    def next(self, trials: list[Trial]) -> Proposal | None:
        """None when the budget in trials is spent, or the space is."""
        searched = [trial for trial in trials if trial.proposal.origin != "manual"]
        if len(searched) >= (self.settings.trial_limit or len(searched) + 1):
            return None
        for trial in searched:
            if trial.number not in self._seen:
                self._seen[trial.number] = (
                    self._identity(trial.spec, True),
                    self._identity(trial.spec, False),
                )
        tried = {identity for trial in searched for identity in self._seen[trial.number]}
        number = next_number(trials)
        for origin, turn, values, spec in self._candidates(trials, searched, tried, number):
            if self._identity(spec, True) not in tried:
                return Proposal(
                    number=number,
                    origin=origin,
                    turn=turn,
                    chosen=values,
                    spec=spec,
                    rungs=self.settings.checkpoints,
                )
        return None

    def _candidates(
        self, trials: list[Trial], searched: list[Trial], tried: set[str], number: int
    ) -> Iterator[tuple]:
        def seeded(values: Values) -> ModelSpec:
            return self.space.spec(values | {"seed": self._seed(values, number)})

        if self.settings.seeds > 1:
            yield from self._repeats(searched)
        for origin, values, identity in self.listed:
            if identity not in tried:
                yield origin, None, values, seeded(values)
        if self.settings.sampler == "grid":
            return
        turns = self.sampler.turns
        taken = sum(trial.proposal.origin == "sampled" for trial in searched)
        # A recipe runs again with another seed only once no turn has an untried one left.
        repeats = []
        for turn in (turns[(taken + skipped) % len(turns)] for skipped in range(len(turns))):
            for values in filter(self.space.is_sensible, self.sampler.candidates(trials, turn, number)):
                spec = seeded(values)
                if self._identity(spec, with_seed=False) in tried:
                    repeats.append(("sampled", turn, values, spec))
                else:
                    yield "sampled", turn, values, spec
        yield from repeats

    def _repeats(self, searched: list[Trial]) -> Iterator[tuple]:
        runs = Counter(self._seen[trial.number][1] for trial in searched)
        for trial in searched:
            first, recipe = trial.proposal, trial.spec.recipe
            if first.origin != "repeat" and runs[self._seen[trial.number][1]] < self.settings.seeds:
                for offset in range(1, self.settings.seeds):
                    reseeded = recipe.with_values({"seed": (recipe.seed + offset) % 2**32})
                    yield (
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
