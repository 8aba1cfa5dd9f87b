"""Predictions from stored weights. Dev scoring and exports both go through here."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tunesemble.core.data.tokens import Sequences
from tunesemble.core.hardware import compute_dtype, to_device
from tunesemble.core.models.backbone import like_length_batches
from tunesemble.core.models.frozen.states import States, through_frozen
from tunesemble.core.models.model import Model
from tunesemble.core.models.spec import ModelSpec

# On a CPU a batch should stay within the cache; an accelerator wants few, large launches.
CPU_BATCH_TOKENS = 2048
ACCELERATOR_BATCH_TOKENS = 32768


def load_model(spec: ModelSpec, weights: Mapping[str, Tensor], device: torch.device) -> Model:
    """A half-precision recipe is served in whatever suits this device, wherever it was trained."""
    precision = "float32" if spec.recipe.precision == "float32" else "auto"
    dtype = compute_dtype(precision, device)
    model = Model(spec).adopt(weights, device, dtype)
    can_prepack = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16")
    if device.type == "cpu" and dtype == torch.bfloat16 and can_prepack:
        model.encoder.prepack(CPU_BATCH_TOKENS)
    return model


@torch.no_grad()
def pool_all(
    model: Model,
    task: int,
    sides: Sequence[Sequences],
    kept: Sequence[States] = (),
    rows: np.ndarray | None = None,
) -> Tensor:
    """[sides, rows, width], by default of all rows. `kept` has states of fixed layers, lowest first.

    A sequence gets a grid row to itself, as wide as its own length rounded up. The arithmetic on it is
    then the same whatever else is in the batch, which matters once results are rounded to half precision.
    """
    device = model.encoder.words.device
    budget = CPU_BATCH_TOKENS if device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
    rows = np.arange(len(sides[0].tokens)) if rows is None else rows
    pooled = torch.empty(len(sides), len(rows), model.spec.architecture.width, device=device)
    for number, side in enumerate(sides):
        for batch in like_length_batches(side.tokens.lengths[rows], budget):
            inputs = model.encoder.collate([side], rows[batch], device, share_rows=False)
            values = through_frozen(model.encoder, kept, number, rows[batch], inputs) if kept else None
            vectors = model.pool(task, inputs, values=values, start=kept[-1].depth if kept else 0)
            pooled[number, to_device(batch, device)] = vectors
    return pooled


@torch.no_grad()
def predict_pooled(model: Model, task: int, pooled: Tensor) -> np.ndarray:
    """Probabilities [rows, classes] or scores [rows]."""
    # In float64, since labels such as prices or years leave float32 few digits for their differences.
    return model.head(task).predict(model.output(task, pooled).cpu().double()).numpy()
