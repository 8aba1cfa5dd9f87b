"""The share of the peak learning rate that a step uses."""

from collections.abc import Callable, Sequence

from tunesemble.core.config.recipe import Recipe

# (recipe, step from 0, all steps, the mean dev score at each checkpoint so far, higher being better)
Schedule = Callable[[Recipe, int, int, Sequence[float]], float]


def linear(recipe: Recipe, step: int, steps: int, history: Sequence[float]) -> float:
    warmup = int(recipe.warmup * steps)
    return (step + 1) / (warmup + 1) if step < warmup else (steps - step) / (steps - warmup)


def constant(recipe: Recipe, step: int, steps: int, history: Sequence[float]) -> float:
    return 1.0


def plateau(recipe: Recipe, step: int, steps: int, history: Sequence[float]) -> float:
    return 0.5 ** sum(score <= max(history[:index]) for index, score in enumerate(history) if index)


SCHEDULES: dict[str, Schedule] = {"linear": linear, "constant": constant, "plateau": plateau}
