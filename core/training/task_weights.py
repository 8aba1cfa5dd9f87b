"""How much each task's update counts."""

import torch
from torch import Tensor


class FixedWeights:
    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.state: dict[str, Tensor] = {}

    def weigh(self, task: int, loss: Tensor) -> Tensor:
        return self.weights[task]


class DynamicWeights(FixedWeights):
    """Dynamic weight averaging: a softmax over each task's recent loss relative to its earlier loss."""

    RATES = (0.1, 0.01)  # Of the recent and the earlier running mean, in that task's own batches.
    TEMPERATURE = 0.5

    def __init__(self, weights: Tensor) -> None:
        super().__init__(weights)
        self.rates = weights.new_tensor(self.RATES)
        self.means, self.seen = weights.new_ones(len(weights), 2), torch.zeros_like(weights)
        self.state = {"means": self.means, "seen": self.seen}

    def weigh(self, task: int, loss: Tensor) -> Tensor:
        counts = loss.isfinite()  # An overflow in float16 must not stay in the means for ever.
        self.seen[task] += counts
        rates = torch.where(counts, torch.maximum(self.rates, 1 / self.seen[task]), 0)
        self.means[task].lerp_(torch.where(counts, loss, 0), rates)
        recent, earlier = self.means.T
        shares = (recent / earlier.clamp(min=1e-12) / self.TEMPERATURE).softmax(0)
        return self.weights[task] * len(shares) * shares[task]


WEIGHTINGS: dict[str, type[FixedWeights]] = {"fixed": FixedWeights, "dynamic": DynamicWeights}
