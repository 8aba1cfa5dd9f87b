"""The default space and the first recipes. docs/papers.md has the measurements behind them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from tunesemble.core.config.architecture import Architecture
from tunesemble.core.config.dimensions import Choices, Dimension, Range
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import default_rate
from tunesemble.core.config.study import Study
from tunesemble.core.config.task import Task
from tunesemble.core.config.training_length import neighbours, suited_epochs
from tunesemble.core.models.pretrained import Find
from tunesemble.core.models.spec import AnySpec, ModelSpec, TfidfSpec

# The three distances differ by orders of magnitude, and so must their weights.
BREGMAN_RATIOS = {"outputs": [0.0, 0.1, 1.0], "euclidean": [0.0, 0.01, 0.1, 1.0], "kl": [0.0, 1e3, 1e4, 1e5]}
# Each task alone does as well or better, and together they cost one trial. More would use up a small budget.
MOST_FIRST_EXPERTS = 4
# The default range of the learning rate reaches this far either way, and as far beyond a best trial.
RATE_REACH = 2.5
# A best rate is at an edge if it is within this factor of it.
RATE_EDGE = 1.25
# As shares, so that they mean the same for every encoder. A shallower one than this has no layers to spare.
FROZEN_SHARES, FEWEST_LAYERS = [0, 0.5, 0.75], 4


def fixed_recipe(study: Study, rows: Mapping[str, int], encoders: Sequence[str]) -> Recipe:
    """The study's recipe, with the defaults that depend on its data. `encoders` is the list for `auto`."""
    defaults = {"epochs": suited_epochs(study.fixed, rows), "head_init": "fitted"}
    values = {key: value for key, value in defaults.items() if key not in study.recipe}
    return study.fixed.with_values(values | ({"encoder": encoders[0]} if encoders else {}))


def rate_range(architectures: Iterable[Architecture], frozen: bool) -> Range:
    rates = [default_rate(architecture, frozen) for architecture in architectures]
    return Range(low=min(rates) / RATE_REACH, high=max(rates) * RATE_REACH, log=True)


def widened(dimensions: dict[str, Dimension], best: Recipe) -> dict[str, Dimension]:
    """The default space, with room beyond the best trial's rate and length where those are at an edge."""
    wider = dict(dimensions)
    if isinstance(rates := dimensions.get("learning_rate"), Range) and (rate := best.learning_rate):
        wider["learning_rate"] = Range(
            low=min(rates.low, rate / RATE_REACH) if rate < rates.low * RATE_EDGE else rates.low,
            high=max(rates.high, rate * RATE_REACH) if rate > rates.high / RATE_EDGE else rates.high,
            log=True,
        )
    if isinstance(lengths := dimensions.get("epochs"), Choices):
        wider["epochs"] = Choices(list(dict.fromkeys([*lengths.values, *neighbours(best.epochs)])))
    return wider


def frozen_shares(study: Study, architectures: Iterable[Architecture]) -> list[float]:
    """The default space's choices for `frozen_layers`, least first. Empty if it does not search that key."""
    fixed = study.fixed
    is_free = study.space is None and "frozen_layers" not in study.recipe
    is_deep = all(architecture.layers >= FEWEST_LAYERS for architecture in architectures)
    return FROZEN_SHARES if is_free and is_deep and not (fixed.frozen or fixed.adapter == "pal") else []


def default_space(
    study: Study, fixed: Recipe, tasks: Mapping[str, Task], architectures: Sequence[Architecture]
) -> dict[str, Dimension]:
    """The first of each list of choices is the plain one."""
    return {
        **({"tasks": Choices(_task_choices(list(tasks)))} if len(tasks) > 1 else {}),
        **({"class_weights": Choices(["none", "balanced"])} if _rare_classes_count(tasks) else {}),
        "learning_rate": rate_range(architectures, fixed.frozen),
        "epochs": Choices(neighbours(fixed.epochs)),
        **({"frozen_layers": Choices(shares)} if (shares := frozen_shares(study, architectures)) else {}),
        "head_init": Choices(["fitted", "random"]),
        "pairs": Choices(["cross", "cosine"]),
        "loss_scaling": Choices(["labels_unit", "stretch", "labels_signed", "none"]),
        **{f"task_weights.{name}": Choices([1.0, 0.5, 2.0]) for name in tasks},
        "smart.lambda": Choices([0.0, 1.0, 3.0]),
        # Below 1e-3 the shift is no larger than bfloat16's rounding, and at 1e-2 it does harm.
        "smart.epsilon": Range(low=1e-3, high=5e-3, log=True),
        "bregman.ratio": Choices(BREGMAN_RATIOS[fixed.bregman.form]),
    }


def _rare_classes_count(tasks: Mapping[str, Task]) -> bool:
    return any(task.metric == "macro_f1" for task in tasks.values())


def _task_choices(names: list[str]) -> list[list[str]]:
    """All together, each alone and, among three, each pair. More subsets than that could never be tried."""
    sizes = dict.fromkeys([len(names), 1, 2] if len(names) == 3 else [len(names), 1])
    return [list(subset) for size in sizes for subset in combinations(names, size)]


def first_recipes(tasks: Mapping[str, Task], rate: float) -> list[dict[str, Any]]:
    """Changes to the default recipe, which comes first. Each is moved to the nearest point of the space."""
    recipes: list[dict[str, Any]] = [{}]
    if _rare_classes_count(tasks):
        recipes.append({"class_weights": "balanced"})
    if 1 < len(tasks) <= MOST_FIRST_EXPERTS:
        recipes += [recipes[-1] | {"tasks": [name]} for name in tasks]
    if len(tasks) == 1:
        # Else the second worker would begin with a random recipe, which is most often slower and worse.
        recipes.append(recipes[0] | {"learning_rate": rate / 2})
    return recipes


def baseline_specs(
    study: Study, tasks: Mapping[str, Task], encoders: Sequence[str], find: Find
) -> list[AnySpec]:
    """Heads on each frozen encoder, and TF-IDF. The cheapest heads come first, as the quickest good model."""
    kept = {key: study.recipe[key] for key in ("precision", "max_length", "max_rows") if key in study.recipe}
    weights = study.recipe.get("class_weights", "balanced" if _rare_classes_count(tasks) else "none")
    values = kept | {"epochs": 0, "pairs": "siamese", "class_weights": weights}
    first, *others = (
        ModelSpec.of(Recipe(encoder=name).with_values(values), tasks, find) for name in encoders
    )
    return [first, TfidfSpec.of(tasks, weights), *others]
