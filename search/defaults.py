"""The default space and the first recipes. docs/papers.md has the measurements behind them."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

from tunesemble.core.config.architecture import Architecture
from tunesemble.core.config.dimensions import Choices, Dimension, Range
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import default_rate
from tunesemble.core.config.task import Task

# The three distances differ by orders of magnitude, and so must their weights.
BREGMAN_RATIOS = {"outputs": [0.0, 0.1, 1.0], "euclidean": [0.0, 0.01, 0.1, 1.0], "kl": [0.0, 1e3, 1e4, 1e5]}
# Each task alone does as well or better, and together they cost one trial. More would use up a small budget.
MOST_FIRST_EXPERTS = 4
# Where every task gets this many steps in the fewest epochs, a search starts there and has results sooner.
EPOCHS, AMPLE_STEPS = [3, 2, 4], 300


def default_space(
    fixed: Recipe, tasks: Mapping[str, Task], architecture: Architecture
) -> dict[str, Dimension]:
    """The first of each list of choices is the plain one."""
    rate = default_rate(architecture, fixed.frozen)
    return {
        **({"tasks": Choices(_task_choices(list(tasks)))} if len(tasks) > 1 else {}),
        **({"class_weights": Choices(["none", "balanced"])} if _rare_classes_count(tasks) else {}),
        "learning_rate": Range(low=rate / 2.5, high=rate * 2.5, log=True),
        "epochs": Choices(EPOCHS),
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


def first_recipes(fixed: Recipe, tasks: Mapping[str, Task], rows: Mapping[str, int]) -> list[dict[str, Any]]:
    """Wishes: each is moved to the nearest point of the space. The first is the plain default."""
    fewest_rows = min(*rows.values(), fixed.max_rows or math.inf)
    is_ample = min(EPOCHS) * fewest_rows / fixed.batch_size >= AMPLE_STEPS
    wishes: list[dict[str, Any]] = [{"epochs": min(EPOCHS)} if is_ample else {}]
    if _rare_classes_count(tasks):
        wishes.append(wishes[0] | {"class_weights": "balanced"})
    if 1 < len(tasks) <= MOST_FIRST_EXPERTS:
        wishes += [wishes[-1] | {"tasks": [name]} for name in tasks]
    return wishes
