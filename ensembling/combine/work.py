"""The work that models do to predict a row, alone and together."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np

from tunesemble.core.errors import InputError

# For each model a number, or one for each of its named parts. A part that models share is done once.
type Costs = Sequence[float | Mapping[Hashable, float]] | np.ndarray


@dataclass(frozen=True, eq=False)
class Work:
    needs: np.ndarray  # [models, parts], True or False
    amounts: np.ndarray  # [parts]

    @classmethod
    def read(cls, costs: Costs, models: int) -> Self:
        listed = list(costs) if isinstance(costs, Sequence | np.ndarray) else []
        own = [each if isinstance(each, Mapping) else {object(): each} for each in listed]
        amounts = {part: amount for parts in own for part, amount in parts.items()}
        given = (amount for parts in own for amount in parts.values())
        if (
            len(own) != models
            or not all(own)
            or not all(isinstance(a, Real) and 0 < float(a) < np.inf for a in given)
        ):
            raise InputError(f"costs must be {models} numbers above 0, one for each model.")
        needs = np.array([[part in parts for part in amounts] for parts in own])
        return cls(needs, np.array(list(amounts.values()), float))

    def of_models(self, models: np.ndarray) -> Self:
        return replace(self, needs=self.needs[models])

    def relative_to(self, model: int) -> Self:
        return replace(self, amounts=self.amounts / self.together([model]))

    def together(self, members: list[int]) -> float:
        return float(self.amounts[self.needs[members].any(0)].sum())

    def added(self, members: list[int]) -> np.ndarray:
        """[models]: what each would add to these members' work."""
        return self.needs @ (self.amounts * ~self.needs[members].any(0))

    def in_turn(self, members: list[int]) -> np.ndarray:
        """[members]: what each adds to the work of those before it."""
        totals = np.logical_or.accumulate(self.needs[members]) @ self.amounts
        return np.diff(totals, prepend=0)
