"""A study's space, and the recipes in it."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tunesemble.core.config.dimensions import Choices, Dimension
from tunesemble.core.config.recipe import AUTO, Recipe, flatten
from tunesemble.core.config.recipe_rules import (
    dependency_order,
    refuse_unknown_tasks,
    unmet_need,
    with_defaults,
)
from tunesemble.core.config.study import Study
from tunesemble.core.config.task import Task
from tunesemble.core.data.dataset import Dataset
from tunesemble.core.errors import InputError
from tunesemble.core.models.pretrained import Find, Pretrained, find_pretrained
from tunesemble.core.models.spec import AnySpec, ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.study_encoders import StudyEncoders
from tunesemble.search.defaults import (
    baseline_specs,
    default_space,
    first_recipes,
    fixed_recipe,
    rate_range,
    widened,
)
from tunesemble.search.earlier_recipes import Earlier, EarlierRecipe
from tunesemble.search.shortlist import uses_shortlist

Values = dict[str, Any]
MAX_GRID = 10_000
PROBES = 400


class Space:
    """Building one checks it: every encoder is found, and every key can have an effect."""

    def __init__(
        self,
        study: Study,
        tasks: Mapping[str, Task],
        train_rows: Mapping[str, int],
        find: Find = find_pretrained,
        shortlist: Sequence[str] = (),
        earlier: Earlier | None = None,
    ) -> None:
        """`shortlist` is what `encoder: auto` stands for, cheapest first."""
        self.study, self.tasks, self.find = study, tasks, find
        self.train_rows, self.earlier = train_rows, earlier
        self.shortlist = list(shortlist) if uses_shortlist(study) else []
        self.fixed = fixed_recipe(study, train_rows, self.shortlist)
        given = study.dimensions
        if given is None:
            shapes = [find(name).architecture for name in self.shortlist or [self.fixed.encoder]]
            given = {
                key: d
                for key, d in default_space(study, self.fixed, tasks, shapes).items()
                if key not in study.recipe
            }
        if len(self.shortlist) > 1:
            given = {"encoder": Choices(self.shortlist), **given}
        if isinstance(encoders := given.get("encoder"), Choices) and self.fixed.encoder == AUTO:
            self.fixed = self.fixed.with_values({"encoder": encoders.values[0]})
        self.dimensions = {key: self._tidy(key, given[key]) for key in sorted(given, key=dependency_order)}
        self.given = [flatten(changes) for changes in study.search.recipes]
        self.sample_specs = [self.spec(values) for values in self.given]
        if self.dimensions or not self.given or study.search.sampler != "grid":
            self._probe()
        if study.search.sampler == "grid":
            self._check_grid()

    @classmethod
    def of_folder(cls, folder: StudyFolder) -> "Space":
        rows = folder.row_counts("train")
        return cls(
            folder.study,
            folder.tasks,
            rows,
            StudyEncoders(folder.storage).find,
            folder.manifest.get("encoders", ()),
            Earlier.stored_in(folder),
        )

    @classmethod
    def of_dataset(
        cls,
        study: Study,
        dataset: Dataset,
        find: Find = find_pretrained,
        shortlist: Sequence[str] = (),
        earlier: Earlier | None = None,
    ) -> "Space":
        rows = {name: len(data.train) for name, data in dataset.tasks.items()}
        return cls(study, dataset.definitions, rows, find, shortlist, earlier)

    def _tidy(self, key: str, dimension: Dimension) -> Dimension:
        """Puts choices in the form that a recorded recipe has, and refuses names that mean nothing."""
        names = [key.partition(".")[2]] if key.startswith("task_weights.") else []
        if isinstance(dimension, Choices) and key == "encoder":
            for name in dimension.values:
                self.find(name)
        if isinstance(dimension, Choices) and key == "tasks":
            names = [name for subset in dimension.values for name in subset or ()]
            subsets = (
                tuple(t for t in self.tasks if subset is None or t in subset) for subset in dimension.values
            )
            dimension = Choices([list(subset) for subset in dict.fromkeys(subsets)])
        refuse_unknown_tasks(names, self.tasks, f"space.{key}")
        return dimension

    def recipe(self, values: Values) -> Recipe:
        return self.fixed.with_values(values)

    def spec(self, values: Values) -> ModelSpec:
        return ModelSpec.of(self.recipe(values), self.tasks, self.find)

    def is_sensible(self, values: Values) -> bool:
        with suppress(InputError):
            return bool(self.spec(values))
        return False

    def draw(self, choose: Callable[[str, Dimension], Any]) -> Values:
        """Asks `choose` for a value of each key that has an effect, given the values before it."""
        values: Values = {}
        recipe = self.fixed
        for key, dimension in self.dimensions.items():
            if unmet_need(key, recipe, self.tasks) is None:
                values[key] = choose(key, dimension)
                recipe = recipe.with_values({key: values[key]})
        return values

    def grid(self, values: Values | None = None, keys: list[str] | None = None) -> Iterator[Values]:
        """Every sensible combination, without those that differ only in a key that has no effect."""
        values, keys = values or {}, list(self.dimensions) if keys is None else keys
        if not keys:
            yield from [values] if self.is_sensible(values) else []
        elif unmet_need(keys[0], self.recipe(values), self.tasks):
            yield from self.grid(values, keys[1:])
        else:
            for value in self.dimensions[keys[0]].values:  # type: ignore[union-attr]
                yield from self.grid(values | {keys[0]: value}, keys[1:])

    def listed(self) -> list[tuple[str, Values]]:
        """The recipes to run before any is sampled, each with its origin. The user's own come first."""
        listed = [("given", values) for values in self.given]
        if self.study.search.sampler != "grid":
            listed += [("earlier", values) for values in self.earlier_points()]
            if not self.given:
                listed += [("given", values) for values in self._starting_points(self._first_encoder())]
            larger = (values for name in self.shortlist[1:] for values in self._starting_points(name)[:1])
            return listed + [("given", values) for values in larger]
        return listed + [("grid", values) for values in self.grid() if self.dimensions or not listed]

    def planned_trials(self) -> int | None:
        """None if only time limits the search."""
        settings = self.study.search
        if settings.sampler != "grid":
            return settings.trial_limit
        size = len(self.listed()) * settings.seeds
        return min(size, settings.trial_limit or size)

    def _first_encoder(self) -> str:
        searched = self.dimensions.get("encoder")
        return searched.nearest(self.fixed.encoder) if searched else self.fixed.encoder

    def _starting_points(self, encoder: str) -> list[Values]:
        recipe = self.recipe({"encoder": encoder})
        defaults = with_defaults(recipe, self.tasks, self.find(encoder).architecture).flat()

        def nearest(wanted: Values) -> Values:
            return self.draw(lambda key, dimension: dimension.nearest(wanted.get(key)))

        return list(
            filter(
                self.is_sensible,
                (nearest(defaults | each) for each in first_recipes(self.tasks, defaults["learning_rate"])),
            )
        )

    def earlier_points(self) -> list[Values]:
        """An earlier study's best recipes, each at the nearest point of this space. A grid takes none."""
        recipes = self.earlier.recipes if self.earlier and self.study.search.sampler != "grid" else []
        points = [values for values in map(self._nearest_to, recipes) if self.is_sensible(values)]
        return [values for place, values in enumerate(points) if values not in points[:place]]

    def _nearest_to(self, earlier: EarlierRecipe) -> Values:
        searched = self.dimensions.get("encoder")
        encoder = searched.nearest(earlier.values["encoder"]) if searched else self.fixed.encoder
        recipe, architecture = self.recipe({"encoder": encoder}), self.find(encoder).architecture
        wanted = with_defaults(recipe, self.tasks, architecture).flat() | earlier.values
        # The default space has no fixed edges, and follows the encoder and the rows.
        free = earlier.rescaled(recipe, architecture, self.train_rows) if self.study.space is None else {}
        return self.draw(lambda key, dimension: free.get(key) or dimension.nearest(wanted.get(key)))

    def baselines(self, tasks: Sequence[str]) -> list[AnySpec]:
        """An ablation compares the recipes that it lists, and no others."""
        if not self.study.search.baselines or self.study.search.is_ablation:
            return []
        trained = {name: self.tasks[name] for name in tasks}
        return baseline_specs(self.study, trained, self.shortlist or [self._first_encoder()], self.find)

    def around(self, encoder: str | None, best: Recipe | None) -> dict[str, Dimension]:
        """The dimensions for a proposal with that encoder of the shortlist, given the best recipe so far."""
        dimensions = dict(self.dimensions)
        if encoder and "encoder" in dimensions:
            dimensions["encoder"] = Choices([encoder])
        if self.study.space is not None:
            return dimensions
        if encoder and "learning_rate" in dimensions:
            dimensions["learning_rate"] = rate_range([self.find(encoder).architecture], self.fixed.frozen)
        return widened(dimensions, best) if best else dimensions

    def encoder_names(self) -> list[str]:
        searched = self.dimensions.get("encoder")
        choices = searched.values if isinstance(searched, Choices) else []
        return list(dict.fromkeys([spec.recipe.encoder for spec in self.sample_specs] + choices))

    def encoders(self) -> list[Pretrained]:
        return [self.find(name) for name in self.encoder_names()]

    def _probe(self) -> None:
        """Draws recipes until each key is seen to matter; nested conditions make that hard to deduce."""
        generator = random.Random(0)

        def at_random(key: str, dimension: Dimension) -> Any:
            return generator.choice(
                dimension.values if isinstance(dimension, Choices) else [dimension.low, dimension.high]
            )

        idle, fault, found = set(self.dimensions), None, 0
        for _ in range(PROBES):
            values = self.draw(at_random)
            try:
                self.sample_specs.append(self.spec(values))
            except InputError as error:
                fault = fault or error
                continue
            idle -= set(values)
            found += 1
            if not idle and found >= 4 * len(self.dimensions):
                break
        if fault and not found:
            raise fault
        for key in [key for key in self.dimensions if key in idle]:
            if self.study.space is not None:
                need = unmet_need(key, self.sample_specs[-1].recipe, self.tasks)
                raise InputError(f"space.{key} would have no effect in any trial: it needs {need}.")
            del self.dimensions[key]

    def _check_grid(self) -> None:
        sizes = []
        for key, dimension in self.dimensions.items():
            if not isinstance(dimension, Choices):
                raise InputError(
                    f"space.{key}: a grid needs a list of choices, not a range. Give a space of lists."
                )
            sizes.append(len(dimension.values))
        if math.prod(sizes) > MAX_GRID:
            raise InputError(f"space: this grid has {math.prod(sizes):,} points; the limit is {MAX_GRID:,}.")
