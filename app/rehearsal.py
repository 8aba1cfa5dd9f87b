"""A recipe's whole way from first weights to predictions, on a made-up encoder of one small layer."""

from collections.abc import Mapping

import numpy as np
import torch

from tunesemble.core.config.architecture import BertArchitecture
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import resolve
from tunesemble.core.config.task import Task
from tunesemble.core.config.user_units import code_of
from tunesemble.core.data.tokens import Encoded, Ragged, Sequences
from tunesemble.core.errors import InputError
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.model import Model, new_weights
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.training.trainer import Trainer

CPU = torch.device("cpu")
STAND_IN = BertArchitecture(
    vocabulary=64,
    width=48,
    layers=1,
    heads=2,
    inner_width=48,
    max_length=8,
    segments=2,
    pooler=False,
    norm_epsilon=1e-12,
)


def rehearse(recipe: Recipe, tasks: Mapping[str, Task], labels: Mapping[str, np.ndarray]) -> None:
    """Raises whatever the recipe's units do, or an InputError if they break a rule."""
    recipe = recipe.with_values({"epochs": 1, "batch_size": 4, "precision": "float32", "warmup": 0})
    try:
        recipe = resolve(recipe, tasks, STAND_IN)
    except InputError:  # No trial has this recipe either.
        return
    trained = tuple(tasks.values())
    spec = ModelSpec(
        recipe=recipe, tasks=trained, code=code_of(recipe, trained), architecture=STAND_IN, tokenizer=""
    )
    data = [_made_up(task, recipe, labels[task.name]) for task in spec.tasks]
    model, generator = Model(spec), torch.Generator().manual_seed(0)
    encoder = {
        name: 0.5 * torch.randn(parameter.shape, generator=generator)
        for name, parameter in model.encoder.named_parameters("encoder")
    }
    trainer = Trainer(spec, encoder | new_weights(model), data, CPU)
    for place, split in enumerate(data):
        batch = trainer.batcher.batch(place, np.arange(len(split.labels)))
        losses = trainer.learner.model.head(place).loss(trainer.learner.output(batch), batch.labels)
        if losses.shape != batch.row_weights.shape:
            raise InputError(f"`loss` must give one number for each row, not the shape {tuple(losses.shape)}")
    while trainer.steps_done < len(trainer.plan):
        trainer.step()
    weights = trainer.learner.stored_weights()
    if not all(value.isfinite().all() for value in (trainer.losses, *weights.values())):
        raise InputError("training gave NaN or infinity")
    for place, split in enumerate(data):
        _check_predictions(spec, weights, place, split)


def _made_up(task: Task, recipe: Recipe, labels: np.ndarray) -> Encoded:
    random, lengths = np.random.default_rng(0), np.full(len(labels), STAND_IN.max_length)
    sides = [
        Sequences(
            Ragged(random.integers(STAND_IN.vocabulary, size=lengths.sum()), lengths), lengths, lengths < 0
        )
        for _ in range(2 if task.is_pair and recipe.pairs != "cross" else 1)
    ]
    return Encoded(sides, labels)


def _check_predictions(spec: ModelSpec, weights: dict[str, torch.Tensor], place: int, split: Encoded) -> None:
    task, model = spec.tasks[place], load_model(spec, weights, CPU)
    pooled = pool_all(model, place, split.sides)
    predictions = predict_pooled(model, place, pooled)
    shape = (len(split.labels), len(task.classes)) if task.classes else (len(split.labels),)
    if predictions.shape != shape:
        raise InputError(f"its predictions for {task.name!r} have the shape {predictions.shape}, not {shape}")
    sums_to_one = task.kind != "classification" or np.allclose(predictions.sum(1), 1)
    if task.classes and not (sums_to_one and predictions.min() >= 0 and predictions.max() <= 1):
        raise InputError("`predict` must give probabilities")
    again = predict_pooled(load_model(spec, weights, CPU), place, pooled[:, :3])
    if not np.allclose(again, predictions[:3], rtol=0, atol=1e-4 * task.std):
        raise InputError(
            "a row's prediction must depend only on that row and the parameters. Use the `dropout` argument "
            "in place of nn.Dropout, and no batch norm or random buffer"
        )
