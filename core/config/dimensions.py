"""The values that a search may give one recipe key."""

from dataclasses import dataclass
from typing import Any

from tunesemble.core.config.recipe import GROUPS, Recipe
from tunesemble.core.config.schema import Section, parse
from tunesemble.core.errors import InputError


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def nearest(self, wish: Any) -> Any:
        return wish if wish in self.values else self.values[0]


class Range(Section):
    low: int | float
    high: int | float
    log: bool = False

    def __contains__(self, value: Any) -> bool:
        return value is not None and self.low <= value <= self.high

    def nearest(self, wish: Any) -> Any:
        return self.high if wish is None else min(max(wish, self.low), self.high)

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Dimension = Choices | Range


def parse_dimension(key: str, given: Any) -> Dimension:
    """Values pass through the recipe's own validation, which also gives them the key's type."""

    def typed(value: Any) -> Any:
        return Recipe().with_values({key: value}, "space").flat()[key]

    if key in GROUPS:
        raise InputError(f"space.{key}: search the keys inside this group one by one, as in {key}.KEY.")
    if isinstance(given, list) and given:
        values = [typed(value) for value in given]
        return Choices([value for index, value in enumerate(values) if value not in values[:index]])
    if not isinstance(given, dict):
        raise InputError(
            f"space.{key}: give a list of choices or {{low: ..., high: ...}}, not {given!r:.80}."
        )
    bounds = parse(Range, given, f"space.{key}")
    low, high = typed(bounds.low), typed(bounds.high)
    if type(low) not in (int, float):
        raise InputError(f"space.{key}: this key is not a number, so give a list of choices.")
    if low >= high:
        raise InputError(f"space.{key}: low ({low}) must be below high ({high}).")
    if bounds.log and low <= 0:
        raise InputError(f"space.{key}: a log range must start above 0, not at {low}.")
    return Range(low=low, high=high, log=bounds.log)
