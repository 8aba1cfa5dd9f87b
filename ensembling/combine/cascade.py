"""A cascade: members predict in turn, and each sees only the rows that those before it left in doubt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tunesemble.core.probabilities import SMALLEST_PROBABILITY, softmax
from tunesemble.ensembling.combine.answers import Threshold, recentre
from tunesemble.ensembling.combine.blend import Blend, log_probabilities

# (a member's place in the blend, which rows) -> its predictions for those rows
Ask = Callable[[int, np.ndarray | slice], np.ndarray]


@dataclass(frozen=True)
class Stage:
    """What follows each member but the last."""

    margin: float  # A row stops here if its likeliest class leads the next by this much, in log odds.
    power: float  # Its probabilities are raised to this, to be as confident as the whole blend would be.


def run_cascade(blend: Blend, stages: Sequence[Stage], threshold: Threshold, ask: Ask) -> np.ndarray:
    """Without stages, every member sees every row. A row's path depends on no other row."""
    if not stages:
        return blend.combine(np.stack([ask(place, slice(None)) for place in range(len(blend.members))]))
    made = [ask(0, slice(None))]
    combined, waiting = np.empty(made[0].shape), np.arange(len(made[0]))
    for count, stage in enumerate(stages, 1):
        so_far = recentre(first_members(blend, count).combine(np.stack(made)), threshold)
        stops = margins(so_far, so_far.argmax(1)) >= stage.margin
        sharpened = softmax(stage.power * log_probabilities(so_far[stops]))
        combined[waiting[stops]] = recentre(
            sharpened, 1 - threshold if isinstance(threshold, float) else None
        )
        if not len(waiting := waiting[~stops]):
            return combined
        made = [*(each[~stops] for each in made), ask(count, waiting)]
    combined[waiting] = blend.combine(np.stack(made))
    return combined


def first_members(blend: Blend, count: int) -> Blend:
    """They take over the others' weight."""
    kept = blend.coefficients[:count]
    scale = sum(blend.coefficients) / sum(kept)
    return replace(blend, members=blend.members[:count], coefficients=[scale * each for each in kept])


def margins(probabilities: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The log odds of each row's class against the likeliest other."""
    cells, others = (np.arange(len(classes)), classes), probabilities.copy()
    others[cells] = 0
    return np.log((probabilities[cells] + SMALLEST_PROBABILITY) / (others.max(1) + SMALLEST_PROBABILITY))
