"""Forecasts of what a trial costs in time, memory and disk, from its recipe and its encoder's shape."""

import time
from collections.abc import Mapping

from tunesemble.core.config.step_cost import StepCost
from tunesemble.core.models.spec import ModelSpec

# Saved: the weights and AdamW's two moments. Scratch: the gradient, the half-precision copy and its
# gradient, and a checkpoint being made.
PLAIN_STEP = StepCost(passes=3, graphs=1, saved_vectors=3, scratch_vectors=3.5)
PROCESS_BYTES = 1 << 30
# At this width a step's other work equals its matrix products, which grow with the square of the width.
BALANCED_WIDTH = 192
# Python's time to launch one layer's kernels, forwards and back. No device can go faster.
LAUNCH_SECONDS = 1e-3


def step_cost(spec: ModelSpec) -> StepCost:
    surgery = StepCost(saved_vectors=len(spec.tasks) * (spec.recipe.surgery != "none"))
    return sum(spec.recipe.regulariser_costs(), PLAIN_STEP + surgery)


def forward_passes(spec: ModelSpec) -> float:
    """A whole trial's work for each train row."""
    return (
        1
        if spec.trains_on_pooled
        else step_cost(spec).passes * spec.recipe.epochs * spec.architecture.padding
    )


def checkpoint_bytes(spec: ModelSpec) -> int:
    return 2 * spec.architecture.parameters


def resume_bytes(spec: ModelSpec) -> int:
    """An upper estimate, since frozen weights and unused words are left out."""
    return 4 * step_cost(spec).saved_vectors * spec.architecture.parameters


def memory_need(spec: ModelSpec) -> float:
    """An upper estimate in bytes, for a batch of sequences that all reach `max_length`."""
    recipe, shape, cost = spec.recipe, spec.architecture, step_cost(spec)
    sides = 1 if recipe.pairs == "cross" else max(len(task.text) for task in spec.tasks)
    tokens = sides * recipe.batch_size * recipe.max_length
    activations = cost.graphs * tokens * shape.activations_per_token(recipe.max_length)
    weights = (cost.saved_vectors + cost.scratch_vectors) * shape.parameters
    return PROCESS_BYTES + 4 * weights + activations * (4 if recipe.precision == "float32" else 2)


def product_speed(spec: ModelSpec) -> float:
    """Floating-point operations a second, on a product like those in the encoder's layers."""
    import torch  # Only here, since a search's driver uses the rest and is spared loading it.

    from tunesemble.core.hardware import best_device, compute_dtype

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
    passes = forward_passes(spec)
    per_token = 2 * shape.products_per_token
    overhead, seconds = 1 + (BALANCED_WIDTH / shape.width) ** 2, 0.0
    for task in spec.tasks:
        used = min(rows[task.name], recipe.max_rows or rows[task.name])
        arithmetic = overhead * used * mean_tokens[task.name] * per_token / speed
        seconds += passes * (arithmetic + used / recipe.batch_size * shape.layers * LAUNCH_SECONDS / 3)
    return seconds
