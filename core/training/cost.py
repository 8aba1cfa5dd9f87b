"""A rough forecast of training time, from arithmetic and this machine's speed at one matrix product."""

import time
from collections.abc import Mapping

import torch

from tunesemble.core.hardware import best_device, compute_dtype
from tunesemble.core.models.spec import ModelSpec

# At this width a step's other work equals its matrix products, which grow with the square of the width.
BALANCED_WIDTH = 192
# Python's time to launch one layer's kernels, forwards and back. No device can go faster.
LAUNCH_SECONDS = 1e-3


def product_speed(spec: ModelSpec) -> float:
    """Floating-point operations a second, on a product like those in the encoder's layers."""
    device, shape = best_device(), spec.architecture
    dtype = compute_dtype(spec.recipe.precision, device)
    tokens = torch.ones(1024, shape.width, dtype=dtype, device=device)
    weight = torch.ones(shape.inner_width, shape.width, dtype=dtype, device=device)
    # On a CPU, one core by its own clock: other programs then do not spoil the measurement.
    cores, clock = (torch.get_num_threads(), time.thread_time) if tokens.is_cpu else (1, time.perf_counter)
    threads, seconds = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for _ in range(4):
        started = clock()
        float((tokens @ weight.T)[0, 0])  # Reading a value waits for the device.
        seconds.append(clock() - started)
    torch.set_num_threads(threads)
    return cores * 2 * len(tokens) * weight.numel() / max(min(seconds), 1e-6)


def training_seconds(
    spec: ModelSpec, rows: Mapping[str, int], mean_tokens: Mapping[str, float], speed: float
) -> float:
    """For one trial with the machine to itself."""
    recipe, shape = spec.recipe, spec.architecture
    # In forward passes, of which a backward pass costs two.
    passes = (
        3
        + (2 * recipe.smart.steps + 3) * bool(recipe.smart.strength)
        + 3 * bool(recipe.perturbation.strength)
    )
    passes += bool(recipe.bregman.ratio) and recipe.bregman.form == "outputs"
    passes = 1 if spec.has_fixed_features and not recipe.smart.strength else passes * recipe.epochs
    per_token = 2 * shape.layers * shape.width * (4 * shape.width + 2 * shape.inner_width)
    overhead, seconds = 1 + (BALANCED_WIDTH / shape.width) ** 2, 0.0
    for task in spec.tasks:
        used = min(rows[task.name], recipe.max_rows or rows[task.name])
        arithmetic = overhead * used * mean_tokens[task.name] * per_token / speed
        seconds += passes * (arithmetic + used / recipe.batch_size * shape.layers * LAUNCH_SECONDS / 3)
    return seconds
