"""Forecasts of what a trial costs in time, memory and disk, from its recipe and its encoder's shape."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tunesemble.core.config.recipe_rules import PAL_HEADS, can_fit_head
from tunesemble.core.config.step_cost import StepCost
from tunesemble.core.config.training_length import is_small
from tunesemble.core.data.tokens import Encoded
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Checkpoint, Trial

# Saved: the weights and AdamW's two moments. Scratch: the gradient, the half-precision copy and its
# gradient, and a checkpoint being made.
PLAIN_STEP = StepCost(passes=3, graphs=1, saved_vectors=3, scratch_vectors=3.5)
PROCESS_BYTES = 1 << 30
# Batches of dev rows, on a GPU. They reuse what the eager passes took, but not what the graphs hold.
PREDICTION_BYTES = 3 << 29
# Gradients on their way down, the embeddings, and a grid's spare cells, in layers' worth of activations.
SPARE_LAYERS = 2
# At this width a step's other work equals its matrix products, which grow with the square of the width.
BALANCED_WIDTH = 192
# Python's time to launch one layer's kernels, forwards and back. No device can go faster.
LAUNCH_SECONDS = 1e-3
# To fit one head on small data, with its penalty.
HEAD_SECONDS = 1.0


def step_cost(spec: ModelSpec) -> StepCost:
    surgery = StepCost(saved_vectors=len(spec.tasks) * (spec.recipe.surgery != "none"))
    return sum(spec.recipe.regulariser_costs(), PLAIN_STEP + surgery)


def epoch_passes(spec: ModelSpec) -> float:
    """The work for each train row in every epoch, in forward passes through the whole encoder."""
    passes = step_cost(spec).passes
    if spec.recipe.frozen:
        return 0 if spec.trains_on_pooled else passes * spec.architecture.padding
    # No gradient is needed of frozen layers' weights, and mostly none of their input.
    share, lower = spec.frozen_layers / spec.architecture.layers, 0 if spec.trains_on_states else passes // 2
    return ((1 - share) * passes + share * lower) * spec.architecture.padding


def forward_passes(spec: ModelSpec) -> float:
    """A whole trial's work for each train row."""
    once = spec.frozen_layers / spec.architecture.layers * (spec.trains_on_pooled or spec.trains_on_states)
    return once + spec.recipe.epochs * epoch_passes(spec)


def products_per_token(specs: Sequence[ModelSpec], task: str) -> float:
    """Multiplications by a weight for these models to predict together. Shared layers count once."""
    own, shared = 0.0, dict[tuple, float]()
    for spec in specs:
        shape, key = spec.architecture, spec.sharing_key(task)
        fixed = shape.products_per_token * spec.fixed_layers / shape.layers
        own, shared[key] = own + shape.products_per_token - fixed, max(fixed, shared.get(key, 0.0))
    return own + sum(shared.values())


def checkpoint_bytes(spec: ModelSpec) -> int:
    return 2 * spec.architecture.parameters


def resume_bytes(spec: ModelSpec) -> int:
    """An upper estimate, since frozen weights and unused words are left out."""
    return 4 * step_cost(spec).saved_vectors * spec.architecture.parameters


class LargestBatch(NamedTuple):
    tokens: int
    # Of its longest sequence.
    length: int


def largest_batch(spec: ModelSpec, train: Sequence[Encoded] = ()) -> LargestBatch:
    """A batch of a task's longest rows. Without the data, every sequence reaches `max_length`."""
    recipe = spec.recipe
    if not train:
        sides = 1 if recipe.pairs == "cross" else max(len(task.text) for task in spec.tasks)
        return LargestBatch(sides * recipe.batch_size * recipe.max_length, recipe.max_length)
    tokens, length = 0, 0
    for split in train:
        lengths = np.stack([side.tokens.lengths for side in split.sides])
        if spec.architecture.padding > 1:  # Every sequence is padded to the batch's longest.
            lengths = np.full_like(lengths, lengths.max())
        tokens = max(tokens, int(np.sort(lengths.sum(0))[-recipe.batch_size :].sum()))
        length = max(length, int(lengths.max()))
    return LargestBatch(tokens, length)


def activation_bytes(spec: ModelSpec, batch: LargestBatch, half: bool) -> float:
    recipe, shape = spec.recipe, spec.architecture
    per_token = shape.activations_per_token(batch.length) * (1 + SPARE_LAYERS / shape.layers)
    if recipe.adapter == "pal":
        per_token += shape.layers * (PAL_HEADS * batch.length + 5 * (recipe.adapter_size or 0) + shape.width)
    return step_cost(spec).graphs * batch.tokens * per_token * (2 if half else 4)


def tensor_bytes(spec: ModelSpec, batch: LargestBatch, half: bool) -> float:
    """The most that a step holds at once."""
    cost = step_cost(spec)
    vectors = cost.saved_vectors + cost.scratch_vectors
    return 4 * vectors * spec.architecture.parameters + activation_bytes(spec, batch, half)


def gpu_memory_need(spec: ModelSpec, batch: LargestBatch) -> float:
    """An upper estimate in bytes. CUDA graphs keep their activations apart from those of other passes."""
    half = spec.recipe.precision != "float32"
    others = max(activation_bytes(spec, batch, half), PREDICTION_BYTES)
    return PROCESS_BYTES + tensor_bytes(spec, batch, half) + others


def cpu_memory_need(spec: ModelSpec, batch: LargestBatch) -> float:
    """An upper estimate in bytes, with the copy of a resume state that is being written."""
    return PROCESS_BYTES + tensor_bytes(spec, batch, half=False) + resume_bytes(spec)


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


def refits_heads(folder: StudyFolder, spec: ModelSpec) -> bool:
    """Whether a fine-tuned model learns further rows by new heads alone, as suits small data."""
    rows = {task.name: folder.row_counts("train")[task.name] for task in spec.tasks}
    return is_small(rows) and all(
        task.kind == "classification" and can_fit_head(spec.recipe, task) for task in spec.tasks
    )


def retraining_seconds(
    folder: StudyFolder, trials: Sequence[Trial], checkpoints: Sequence[Checkpoint]
) -> float:
    """To teach the dev rows to the fine-tuned ones among these. A trial is repeated only once."""
    seconds, repeats, by_number = 0.0, {}, {trial.number: trial for trial in trials}
    for checkpoint in sorted(checkpoints, key=lambda each: each.step):
        trial = by_number[checkpoint.trial]
        if not (checkpoint.step and isinstance(trial.spec, ModelSpec)):
            continue
        if refits_heads(folder, trial.spec):
            for task, each in checkpoint.row_seconds.items():
                rows = folder.row_counts("train")[task] + 2 * folder.row_counts("dev")[task]
                seconds += HEAD_SECONDS + each * rows
        else:
            repeats[trial.number] = sum(
                c.train_seconds for c in trial.checkpoints if c.step <= checkpoint.step
            )
    return seconds + sum(repeats.values())
