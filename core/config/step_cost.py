"""What a training method adds to a step. Each method's section of the recipe states its own."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class StepCost:
    # Through the encoder. Backward costs two forward passes, or one if only the input needs a gradient.
    passes: int = 0
    # Passes whose activations are kept at the same time.
    graphs: int = 0
    # Float32 vectors as long as the weights: those that a resume state holds, and the others.
    saved_vectors: int = 0
    scratch_vectors: float = 0

    def __add__(self, other: "StepCost") -> "StepCost":
        return StepCost(*map(sum, zip(astuple(self), astuple(other), strict=True)))
