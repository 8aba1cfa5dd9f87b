"""How long to train when the study does not say: enough steps to learn, however many rows there are."""

import math
from collections.abc import Mapping

from tunesemble.core.config.recipe import Recipe

# The lengths that a search chooses among, each about 1.4 times the one before.
EPOCHS = (
    0.01,
    0.015,
    0.025,
    0.035,
    0.05,
    0.07,
    0.1,
    0.15,
    0.25,
    0.35,
    0.5,
    0.7,
    1,
    1.5,
    2,
    3,
    4,
    6,
    8,
    12,
    16,
)
ENOUGH_STEPS = 200  # for the smallest task
MOST_STEPS = 20_000  # for all together
USUAL_EPOCHS = (2, 8)
# Up to this many train rows, a fine-tuned member learns from dev, within that share of any budget.
SMALL_ROWS, RETRAINING_SHARE = 2_000, 0.25


def is_small(rows: Mapping[str, int]) -> bool:
    return sum(rows.values()) <= SMALL_ROWS


def epoch_steps(recipe: Recipe, rows: Mapping[str, int]) -> list[int]:
    """Of each task that the recipe trains."""
    used = (min(rows[name], recipe.max_rows or rows[name]) for name in recipe.tasks or rows if name in rows)
    return [math.ceil(count / recipe.batch_size) for count in used] or [1]


def suited_epochs(recipe: Recipe, rows: Mapping[str, int]) -> int | float:
    steps, (fewest, most) = epoch_steps(recipe, rows), USUAL_EPOCHS
    enough = next((each for each in EPOCHS if each * min(steps) >= ENOUGH_STEPS), most)
    return min(max(enough, fewest), most, epochs_within(MOST_STEPS / sum(steps)))


def epochs_within(limit: float) -> int | float:
    return max((each for each in EPOCHS if each <= limit), default=EPOCHS[0])


def neighbours(epochs: float) -> list[int | float]:
    """That length, then the next longer and the next shorter."""
    return [
        epochs,
        *[each for each in EPOCHS if each > epochs][:1],
        *[each for each in EPOCHS if each < epochs][-1:],
    ]
