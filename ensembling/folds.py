"""Which fold each dev row is in."""

from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike


def assign_folds(
    codes: np.ndarray, groups: ArrayLike | None, folds: int, seed: int, assigned: dict[str, int]
) -> np.ndarray:
    """Deal the groups out in turn, in the order of a seeded hash, so that re-sorting moves no grouped row.

    `codes` numbers the groups. A group that is in `assigned` keeps its fold and the others are added, so
    that tasks which share that dict never put one group in two folds.
    """
    if groups is None:
        return np.random.default_rng(seed).permutation(len(codes)) % folds
    values = list(groups)  # type: ignore[arg-type]
    names = [str(values[row]) for row in np.unique(codes, return_index=True)[1]]
    new = sorted(set(names) - assigned.keys(), key=lambda name: blake2b(f"{seed} {name}".encode()).digest())
    assigned.update((name, turn % folds) for turn, name in enumerate(new, start=len(assigned)))
    return np.array([assigned[name] for name in names])[codes]
