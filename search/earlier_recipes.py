"""An earlier study's best recipes, for a new search to try first."""

from collections.abc import Collection, Mapping
from itertools import chain, zip_longest
from typing import Any

from tunesemble.core.config.architecture import Architecture
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import default_rate, effective
from tunesemble.core.config.schema import Section
from tunesemble.core.config.training_length import EPOCHS, suited_epochs
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import signed_score

# Or one for each task, if that is more.
RECIPES = 3


class EarlierRecipe(Section):
    # The dotted keys that had an effect. `tasks` is left out if it trained all of them.
    values: dict[str, Any]
    # What its rate and length would have been by default, for its encoder and its number of rows.
    default_rate: float
    default_epochs: float

    def rescaled(self, recipe: Recipe, architecture: Architecture, rows: Mapping[str, int]) -> dict[str, Any]:
        """Its rate and length, as far from the defaults of `recipe` as they were from its own."""
        rate = self.values["learning_rate"] * (default_rate(architecture, recipe.frozen) / self.default_rate)
        epochs = self.values["epochs"] * (suited_epochs(recipe, rows) / self.default_epochs)
        return {"learning_rate": rate, "epochs": min(EPOCHS, key=lambda each: abs(each - epochs))}


class Earlier(Section):
    """What a study keeps of the one that `--from` named."""

    name: str
    id: str
    recipes: list[EarlierRecipe]

    @classmethod
    def stored_in(cls, folder: StudyFolder) -> "Earlier | None":
        return cls(**folder.manifest["earlier"]) if "earlier" in folder.manifest else None

    @classmethod
    def of(cls, folder: StudyFolder, tasks: Collection[str]) -> "Earlier":
        """The tasks take turns to name their best trial on dev: those of these names, or else all."""
        rows = folder.row_counts("train")
        trials = [t for t in folder.trials() if t.spec.recipe.epochs and t.state != "failed"]
        rankings = []
        for name in [name for name in folder.tasks if name in tasks] or folder.tasks:
            task = folder.tasks[name]
            scored = [(signed_score(best, task), t) for t in trials if (best := t.best(task))]
            rankings.append([trial for _, trial in sorted(scored, key=lambda pair: -pair[0])])
        recipes: list[EarlierRecipe] = []
        for trial in filter(None, chain.from_iterable(zip_longest(*rankings))):
            spec = trial.spec
            assert isinstance(spec, ModelSpec)
            left_out = {"seed", "tasks"} if len(spec.tasks) == len(folder.tasks) else {"seed"}
            found = EarlierRecipe(
                values={k: v for k, v in effective(spec.recipe, folder.tasks).items() if k not in left_out},
                default_rate=default_rate(spec.architecture, spec.recipe.frozen),
                default_epochs=suited_epochs(spec.recipe.with_values({"tasks": None}), rows),
            )
            if found not in recipes:
                recipes.append(found)
            if len(recipes) == max(RECIPES, len(rankings)):
                break
        return cls(name=folder.manifest["study"]["name"], id=folder.manifest["id"], recipes=recipes)
