"""A study's space, and the recipes in it."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tunesemble.core.config.dimensions import Choices, Dimension
from tunesemble.core.config.recipe import Recipe, flatten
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
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.study_encoders import StudyEncoders
from tunesemble.search.defaults import default_space, first_recipes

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
    ) -> None:
        self.find = find
        self.study, self.tasks, self.train_rows, self.fixed = study, tasks, train_rows, study.fixed
        given = study.dimensions
        if given is None:
            default = default_space(self.fixed, tasks, find(self.fixed.encoder).architecture)
            given = {key: d for key, d in default.items() if key not in study.recipe}
        self.dimensions = {key: self._tidy(key, given[key]) for key in sorted(given, key=dependency_order)}
        self.given = [flatten(changes) for changes in study.search.recipes]
        self.sample_specs = [self.spec(values) for values in self.given]
        if self.dimensions or not self.given or study.search.sampler != "grid":
            self._probe()
        if study.search.sampler == "grid":
            self._check_grid()

    @classmethod
    def of_folder(cls, folder: StudyFolder) -> "Space":
        rows = {name: facts["rows"]["train"] for name, facts in folder.manifest["data"].items()}
        return cls(folder.study, folder.tasks, rows, StudyEncoders(folder.storage).find)

    @classmethod
    def of_dataset(cls, study: Study, dataset: Dataset, find: Find = find_pretrained) -> "Space":
        rows = {name: len(data.train) for name, data in dataset.tasks.items()}
        return cls(study, dataset.definitions, rows, find)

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
            return listed or [("given", values) for values in self._starting_points()]
        return listed + [("grid", values) for values in self.grid() if self.dimensions or not listed]

    def planned_trials(self) -> int | None:
        """None if only time limits the search."""
        settings = self.study.search
        if settings.sampler != "grid":
            return settings.trial_limit
        size = len(self.listed()) * settings.seeds
        return min(size, settings.trial_limit or size)

    def _starting_points(self) -> Iterator[Values]:
        encoder = (
            self.dimensions["encoder"].nearest(self.fixed.encoder)
            if "encoder" in self.dimensions
            else self.fixed.encoder
        )
        defaults = with_defaults(self.fixed, self.tasks, self.find(encoder).architecture).flat()
        for wish in first_recipes(self.fixed, self.tasks, self.train_rows):
            wanted = defaults | wish
            values = self.draw(lambda key, dimension: dimension.nearest(wanted.get(key)))  # noqa: B023
            if self.is_sensible(values):
                yield values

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
