"""The order of a trial's batches: which task each comes from, and which rows it holds."""

import math
from collections.abc import Callable

import numpy as np

from tunesemble.core.config.recipe import Recipe

# (batches in one pass over each task, epochs, random numbers) -> the task of every batch
Scheme = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


def _one_epoch(batches: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(batches)), batches)


def sequential(batches: np.ndarray, epochs: int, random: np.random.Generator) -> np.ndarray:
    return np.tile(_one_epoch(batches), epochs)


def round_robin(batches: np.ndarray, epochs: int, random: np.random.Generator) -> np.ndarray:
    rounds = -(-epochs * batches.sum() // len(batches))
    return np.tile(np.arange(len(batches)), rounds)


def proportional(batches: np.ndarray, epochs: int, random: np.random.Generator) -> np.ndarray:
    return np.concatenate([random.permutation(_one_epoch(batches)) for _ in range(epochs)])


def annealed(batches: np.ndarray, epochs: int, random: np.random.Generator) -> np.ndarray:
    """Chances go as size to a power that falls from 1 to .2, so small tasks catch up towards the end."""
    total = epochs * batches.sum()
    cumulative = np.cumsum(batches ** np.linspace(1, 0.2, total)[:, None], axis=1)
    return (random.random((total, 1)) * cumulative[:, -1:] >= cumulative).sum(axis=1)


SCHEMES: dict[str, Scheme] = {
    "sequential": sequential,
    "round_robin": round_robin,
    "proportional": proportional,
    "annealed": annealed,
}


def plan_steps(recipe: Recipe, sizes: list[int], joint: bool) -> list[list[tuple[int, np.ndarray]]]:
    """Every step's batches as (task, rows). A `joint` step has one batch of every task.

    A task deals its rows from shuffled decks, one after another, so all are used equally often however
    many batches it gets. Batches are full, which keeps their shapes alike.
    """
    batches = np.array([-(-min(size, recipe.max_rows or size) // recipe.batch_size) for size in sizes])
    # 1.5 epochs are two short ones, so that every task keeps its share under every scheme.
    epochs = math.ceil(recipe.epochs)
    batches = np.ceil(batches * recipe.epochs / epochs).astype(int)
    scheme = round_robin if joint else SCHEMES[recipe.sampling]
    order = scheme(batches, epochs, np.random.default_rng([recipe.seed, 0]))
    dealers = []
    for task, size in enumerate(sizes):
        random = np.random.default_rng([recipe.seed, 1 + task])
        batch_size = min(recipe.batch_size, size)
        needed = int((order == task).sum()) * batch_size
        decks = np.concatenate([random.permutation(size) for _ in range(needed // size + 1)])
        dealers.append(iter(decks[:needed].reshape(-1, batch_size)))
    steps = order.reshape(-1, len(sizes) if joint else 1).tolist()
    return [[(task, next(dealers[task])) for task in step] for step in steps]
