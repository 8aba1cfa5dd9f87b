"""What freezing lower layers saves and loses: CPU time to train, and the last weights' score on dev.

    python benchmarks/frozen_layers.py STUDY_FOLDER RESULTS.jsonl '{"epochs": 1}' '{"frozen_layers": 0.5}'

Each recipe changes the study's first searched trial. The study must have one task, with classes.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunesemble.core.label_thresholds import checkpoint_score
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.study_encoders import StudyEncoders
from tunesemble.core.store.token_store import read_encoded
from tunesemble.core.training.fitted_heads import StartingPoint
from tunesemble.core.training.trainer import Trainer

CPU = torch.device("cpu")


def measure(folder: StudyFolder, changes: dict[str, Any]) -> dict[str, Any]:
    first = next(trial for trial in folder.trials() if trial.is_searched)
    recipe = first.spec.recipe.with_values(changes)
    spec = ModelSpec.of(recipe, folder.tasks, StudyEncoders(folder.storage).find)
    train, (dev,) = read_encoded(folder, spec, "train"), read_encoded(folder, spec, "dev")
    initial = StartingPoint(folder, spec, CPU).weights(train)
    started = time.process_time()
    trainer = Trainer(spec, initial, train, CPU)
    for _ in trainer.plan:
        trainer.step()
    seconds = time.process_time() - started
    model = load_model(spec, trainer.learner.stored_weights(), CPU)
    predicted = predict_pooled(model, 0, pool_all(model, 0, dev.sides))
    return {
        "train_rows": len(train[0].labels),
        "dev_rows": len(dev.labels),
        **{key: recipe.flat()[key] for key in ("encoder", "epochs", "learning_rate", "class_weights")},
        "frozen_layers": spec.frozen_layers,
        "steps": len(trainer.plan),
        "cpu_seconds": round(seconds, 1),
        spec.tasks[0].metric: round(
            checkpoint_score(METRICS[spec.tasks[0].metric], predicted, dev.labels), 4
        ),
        "log_loss": round(float(-np.log(predicted[np.arange(len(predicted)), dev.labels]).mean()), 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=StudyFolder)
    parser.add_argument("results", type=Path)
    parser.add_argument("recipes", type=json.loads, nargs="+")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for changes in arguments.recipes:
        line = json.dumps(measure(arguments.folder, changes))
        print(line, flush=True)
        with arguments.results.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
