"""The training loop."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunesemble.core.config.recipe_rules import tasks_compete
from tunesemble.core.data.tokens import Encoded
from tunesemble.core.errors import Diverged
from tunesemble.core.models.frozen.states import States, states_within
from tunesemble.core.models.minbert.dropout import PERIOD
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.training.graphs import Capture, Graphs, default_capture
from tunesemble.core.training.learner import Batch, Batcher, Learner
from tunesemble.core.training.optimiser import Optimiser
from tunesemble.core.training.regularisers import Regulariser, regularisers_of
from tunesemble.core.training.sampling import plan_steps
from tunesemble.core.training.schedules import SCHEDULES
from tunesemble.core.training.surgery import SURGERIES
from tunesemble.core.training.task_weights import WEIGHTINGS

# By then float16's loss scale has fallen as far as it can, so the weights themselves must be at fault.
MOST_SKIPPED_STEPS = 50


def batch_gradient(learner: Learner, regularisers: Sequence[Regulariser], batch: Batch) -> Tensor:
    """Leaves the gradient of the loss and all penalties in `learner.gradient`, and returns the loss."""
    clean = learner.forward(batch)
    total = clean.loss
    for unit in regularisers:
        total = total + unit.penalty(clean)
    learner.gradient.compute(total)
    for unit in regularisers:
        unit.adjust_gradient(clean)
    return clean.loss.detach()


class Trainer:
    """All randomness follows from the recipe's seed and the step's number, so `state` is enough to resume."""

    def __init__(
        self,
        spec: ModelSpec,
        initial: Mapping[str, Tensor],
        data: Sequence[Encoded],
        device: torch.device,
        capture: Capture | None = None,
        states: Mapping[int, States] | None = None,
    ) -> None:
        """`initial` has every weight: from `initial_weights`, from a checkpoint, or a mixture.

        `states` has tables for the tasks' rows, which an earlier trainer may have filled.
        """
        self.recipe = recipe = spec.recipe
        used_words = np.flatnonzero(
            np.bincount(np.concatenate([s.tokens.ids for d in data for s in d.sides]))
        )
        self.learner = Learner(spec, initial, used_words, device)
        if states is None:
            states = states_within([split.sides for split in data], spec)
        self.batcher = Batcher(self.learner, data, used_words, states if spec.trains_on_states else {})
        self.optimiser = Optimiser(self.learner.model, self.learner.weights, self.learner.gradient)
        self.generator = torch.Generator(device)
        self.regularisers = [unit(self.learner, self.generator) for unit in regularisers_of(spec)]
        flat = self.learner.weights
        unshared = [
            slice(*flat.bounds[index : index + 2])
            for index, name in enumerate(flat.names)
            if not self.learner.model.roles[name].in_encoder
        ]
        self.surgery = SURGERIES[recipe.surgery](self.learner.gradient.vector, len(data), unshared)
        compete = tasks_compete(recipe, spec.tasks)
        weights = [recipe.task_weights[task.name] if compete else 1.0 for task in spec.tasks]
        self.weighting = WEIGHTINGS[recipe.task_weighting](torch.tensor(weights, device=device))
        self.plan = plan_steps(recipe, [len(split.labels) for split in data], self.surgery.joint)
        self.losses = torch.zeros(len(data), 2, device=device)  # Sum and count, since they were last read.
        self.steps_done = 0
        self.compute: Callable[[Batch], Tensor] = partial(batch_gradient, self.learner, self.regularisers)
        model = self.learner.model
        parts: list[Any] = [model.encoder, *model.heads, *self.regularisers]
        if all(part.capturable for part in parts) and (capture := capture or default_capture(device)):
            self.learner.dropout = self.learner.dropout.static()
            self.batcher.fix_shapes([batch for step in self.plan for batch in step])
            self.compute = Graphs(self.compute, self.learner.gradient.vector, self.generator, capture)

    def run(
        self, report: Callable[[float], None], every: float, dev_history: Sequence[float] = ()
    ) -> Iterator[int]:
        """Takes the plan's remaining steps, and yields the count after each.

        `report` gets the share done, at most `every` so many seconds. `dev_history` may grow meanwhile.
        """
        reported = time.time()
        while self.steps_done < len(self.plan):
            self.step(dev_history)
            yield self.steps_done
            if time.time() > reported + every:
                self.check()  # The end may be an hour away.
                report(self.steps_done / len(self.plan))
                reported = time.time()

    def step(self, dev_history: Sequence[float] = ()) -> None:
        """The host's share of a step: choose the batches, the random numbers and the rate."""
        batches = [self.batcher.batch(task, rows) for task, rows in self.plan[self.steps_done]]
        random = np.random.default_rng([self.recipe.seed, self.steps_done, 1])
        self.learner.dropout.advance(int(random.integers(PERIOD)))
        self.generator.manual_seed(int(random.integers(2**32)))
        share = SCHEDULES[self.recipe.schedule](self.recipe, self.steps_done, len(self.plan), dev_history)
        self.optimiser.rate.fill_(share * (self.recipe.learning_rate or 0.0))
        self.learn(batches)
        self.steps_done += 1

    def learn(self, batches: Sequence[Batch]) -> None:
        """The device's share. It updates its state in place and, but for GEM's QP, reads nothing back."""
        weights = []
        for batch in batches:
            loss = self.compute(batch)
            self.surgery.observe(batch.task)
            weights.append(self.weighting.weigh(batch.task, loss))
            counted = F.pad(loss[None], (0, 1), value=1)
            if self.learner.gradient.scaled:  # An overflow is no divergence: the optimiser skips the step.
                counted = counted.where(loss.isfinite(), 0)
            self.losses[batch.task].add_(counted)
        step_weights = torch.stack(weights)
        self.surgery.combine(step_weights)
        for unit in self.regularisers:
            unit.before_update()
        self.optimiser.update(step_weights.mean())

    def check(self) -> None:
        if not self.losses.isfinite().all() or self.optimiser.skipped >= MOST_SKIPPED_STEPS:
            raise Diverged

    def take_losses(self) -> dict[str, float]:
        """The mean training loss of each task that has had a batch since the last call."""
        totals = self.losses.tolist()
        self.losses.zero_()
        tasks = self.learner.spec.tasks
        return {task.name: total / count for task, (total, count) in zip(tasks, totals, strict=True) if count}

    def state(self) -> dict[str, Tensor]:
        units: tuple[Any, ...] = (self.optimiser, self.surgery, self.weighting, *self.regularisers)
        state = {
            f"{type(unit).__name__}.{name}": value for unit in units for name, value in unit.state.items()
        }
        return state | {"weights": self.learner.weights.values, "steps_done": torch.tensor(self.steps_done)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """From the `state` of a trainer like this one. `resume.load_state` converts that of others."""
        for name, value in self.state().items():
            value.copy_(saved[name])
        self.learner.weights.publish()
        self.steps_done = int(saved["steps_done"])
