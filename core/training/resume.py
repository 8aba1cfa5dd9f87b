"""A trainer's state as a file, which a trainer in any precision and on any device can go on from."""

import json
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from tunesemble.core.training.flat_weights import parameter_order
from tunesemble.core.training.trainer import Trainer

# The parameters' names as JSON, in the order in which they lie in the flat vectors.
ORDER = "order"
CHECKSUM = "checksum"


def copy_state(trainer: Trainer) -> dict[str, Tensor]:
    """On the CPU, and untouched by further training."""
    state = {name: value.to("cpu", copy=True) for name, value in trainer.state().items()}
    state[ORDER] = torch.tensor([*json.dumps(trainer.learner.weights.names).encode()], dtype=torch.uint8)
    return state


def save_state(state: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(state | {CHECKSUM: torch.tensor(_checksum(state))}, path)
    except SafetensorError as error:  # How safetensors reports a full disk.
        raise OSError(str(error)) from None


def load_state(trainer: Trainer, data: bytes) -> None:
    """The trainer must be new. It is left so if the file is damaged or another model's."""
    try:
        saved = load(data)
    except SafetensorError:
        return
    checksum, own = saved.pop(CHECKSUM, None), trainer.state()
    if checksum is not None and int(checksum) != _checksum(saved):
        return
    order = saved.pop(ORDER, None)
    if saved.keys() != own.keys():
        return
    # All groups take every step together, but how many groups there are depends on the order.
    saved["Optimiser.steps"] = saved["Optimiser.steps"][0].expand_as(own["Optimiser.steps"])
    # A scale of 1 means that the loss was not scaled. Only from float16 to float16 is one worth keeping.
    if not trainer.learner.gradient.scaled or saved["Optimiser.loss_scale"] == 1:
        saved["Optimiser.loss_scale"] = own["Optimiser.loss_scale"]
    if any(saved[name].shape != value.shape for name, value in own.items()):
        return
    weights = trainer.learner.weights
    names = _unrecorded_order(trainer, saved["weights"]) if order is None else json.loads(bytes(order))
    if sorted(names) != sorted(weights.names):
        return
    for name, value in saved.items():
        if value.shape[-1:] == weights.values.shape:
            saved[name] = weights.reordered(value, names)
    trainer.restore(saved)


def _unrecorded_order(trainer: Trainer, trained: Tensor) -> list[str]:
    """Format 1 recorded neither the order nor what `precision: auto` had meant, which decides it.

    Read in the right order, trained weights lie near the initial ones; in the wrong one they are unrelated.
    """
    model, weights = trainer.learner.model, trainer.learner.weights
    initial = weights.values.cpu()
    return min(
        (parameter_order(model, dtype) for dtype in (torch.float32, torch.bfloat16)),
        key=lambda names: float(torch.dist(weights.reordered(trained, names), initial)),
    )


def _checksum(state: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(state):
        checksum = zlib.crc32(state[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
