"""How long a trial would take on the search's own workers, going by the checkpoints that they have made."""

import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import median

from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.records import Trial
from tunesemble.core.training.cost import epoch_passes, forward_passes

# How much longer a pass takes in training than in prediction, until a trial has shown it. This allows for the
# first heads' having been timed with every core.
USUAL_OVERHEAD = 2.0


class Durations:
    def __init__(self, trials: list[Trial], rows: Mapping[str, Mapping[str, int]], left: float) -> None:
        """`rows` has each task's count for each split. `left` is the seconds until trials must end."""
        self.rows, self.left = rows, left
        made = [(c, t.spec) for t in trials if isinstance(t.spec, ModelSpec) for c in t.checkpoints]
        made.sort(key=lambda pair: pair[0].created)
        # (encoder, task) -> the latest time to predict a row, for each product with a weight.
        self.speeds = {
            (spec.recipe.encoder, task): seconds / spec.architecture.products_per_token
            for checkpoint, spec in made
            for task, seconds in checkpoint.row_seconds.items()
        }
        overheads = [
            later.train_seconds / (epochs * epoch_passes(spec) * self._pass_seconds(spec))
            for trial in trials
            if isinstance(spec := trial.spec, ModelSpec) and epoch_passes(spec)
            # A trial's first checkpoint also pays for setting up, and for the fixed layers.
            for earlier, later in pairwise(trial.checkpoints)
            if (epochs := (later.progress - earlier.progress) * spec.recipe.epochs)
        ]
        self.overhead = median(overheads) if overheads else USUAL_OVERHEAD

    def share_that_fits(self, spec: ModelSpec, checkpoints: int) -> float:
        """Of its training, in the time left. Infinite while nothing has been measured."""
        dev = sum(self.rows[task.name]["dev"] * self._row_seconds(spec, task.name) for task in spec.tasks)
        training = self.overhead * forward_passes(spec) * self._pass_seconds(spec)
        return (self.left - checkpoints * dev) / training if training else math.inf

    def _pass_seconds(self, spec: ModelSpec) -> float:
        used = {task.name: self.rows[task.name]["train"] for task in spec.tasks}
        return sum(
            min(count, spec.recipe.max_rows or count) * self._row_seconds(spec, name)
            for name, count in used.items()
        )

    def _row_seconds(self, spec: ModelSpec, task: str) -> float:
        others = min((speed for (_, name), speed in self.speeds.items() if name == task), default=0.0)
        return self.speeds.get((spec.recipe.encoder, task), others) * spec.architecture.products_per_token
