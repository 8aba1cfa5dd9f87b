"""What the tests of the training core share: in-memory tasks, trainers, and small encoders of each family.

Set TUNESEMBLE_TEST_DEVICE (such as `cuda` or `mps`) to hold another device to the same references.
"""

import os
from functools import cache

import numpy as np
import torch

from support.studies import make_tables
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.task import Task
from tunesemble.core.data.tokens import Encoded, load_tokenizer
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.training.trainer import Trainer

DEVICE = torch.device(os.environ.get("TUNESEMBLE_TEST_DEVICE", "cpu"))
ROWS = {"topic": 96, "match": 48, "score": 24}  # Unequal, so that sampling schemes differ.
BASE = {"precision": "float32", "batch_size": 8, "epochs": 1, "learning_rate": 1e-3}


@cache
def tasks_and_examples():
    tasks, examples = {}, {}
    for name, table in make_tables(max(ROWS.values())).items():
        table = table[: ROWS[name]]
        labels, text = table["label"], tuple(table.columns.drop(["label", "id"]))
        if name == "score":
            facts = {"kind": "regression", "metric": "pearson", "low": labels.min(), "high": labels.max()}
            facts |= {"mean": labels.mean(), "std": labels.std()}
        else:
            classes, labels = np.unique(labels, return_inverse=True)
            facts = {"kind": "classification", "metric": "accuracy", "classes": tuple(map(str, classes))}
        tasks[name] = Task(name=name, text=text, label="label", **facts)
        columns = dict(zip(text, ("text_a", "text_b"), strict=False))
        examples[name] = table.rename(columns=columns).assign(label=labels)
    return tasks, examples


def make_spec(encoder, values=None):
    recipe = Recipe().with_values(BASE | {"encoder": str(encoder)} | (values or {}))
    return ModelSpec.of(recipe, tasks_and_examples()[0])


def encode(spec, examples):
    tokenizer = load_tokenizer(find_pretrained(spec.recipe.encoder).tokenizer_json)
    sides = tokenizer.sequences(tokenizer.tokenise(examples), spec.recipe.pairs, spec.recipe.max_length)
    return Encoded(sides, examples["label"].to_numpy())


def train_data(spec):
    return [encode(spec, tasks_and_examples()[1][task.name]) for task in spec.tasks]


def make_trainer(encoder, values=None):
    spec = make_spec(encoder, values)
    return Trainer(spec, initial_weights(spec, find_pretrained(str(encoder))), train_data(spec), DEVICE)


def run(trainer, steps=None, history=()):
    """The weights after that many more steps; by default all that are left."""
    for _ in range(len(trainer.plan) - trainer.steps_done if steps is None else steps):
        trainer.step(history)
    return trainer.learner.weights.values.clone()


def named_values(trainer, vector=None):
    """A flat vector, by default the weights, as CPU tensors by parameter name."""
    weights = trainer.learner.weights
    pieces = weights.split(weights.values if vector is None else vector)
    return {name: piece.cpu().clone() for name, piece in zip(weights.names, pieces, strict=True)}


def first_batch(trainer, task=0):
    return trainer.batcher.batch(task, np.arange(trainer.recipe.batch_size))


def assert_close(actual, expected, share=1e-4):
    """Within a share of the largest expected entry, which must not be zero."""
    actual, expected = (torch.as_tensor(values).detach().cpu().double() for values in (actual, expected))
    scale = float(expected.abs().max())
    assert scale > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * scale)
