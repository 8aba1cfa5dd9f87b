"""Models that are fitted at once, with no training steps: heads on a frozen encoder, and TF-IDF."""

import math
import time
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import save as save_arrays
from safetensors.torch import save

from tunesemble.core.data.kinds import label_array
from tunesemble.core.errors import Diverged
from tunesemble.core.label_thresholds import checkpoint_score
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import ModelSpec, TfidfSpec
from tunesemble.core.models.tfidf import Tfidf
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.predictions import write_predictions
from tunesemble.core.store.records import Checkpoint, Trial
from tunesemble.core.store.stored_model import StoredModel, write_whole
from tunesemble.core.store.token_store import encode, read_encoded
from tunesemble.core.training.fitted_heads import StartingPoint


def fit_checkpoint(folder: StudyFolder, trial: Trial, device: torch.device, deadline: float) -> Checkpoint:
    """Stores such a trial's only checkpoint."""
    started = time.perf_counter()
    weights = fit_weights(folder, trial.spec, device, deadline=deadline)
    checkpoint = Checkpoint(
        trial=trial.number,
        step=0,
        rung=1.0,
        progress=1.0,
        scores={},
        train_losses={},
        train_seconds=time.perf_counter() - started,
        row_seconds={},
        weights_sha256="",
        weights_bytes=0,
        created=time.time(),
        device=device.type,
        threads=torch.get_num_threads(),
    )
    checkpoint = store_and_score(folder, checkpoint, weights, device)
    folder.storage.write_json(checkpoint_file(checkpoint, "json"), checkpoint.model_dump(mode="json"))
    return checkpoint


def store_and_score(
    folder: StudyFolder, checkpoint: Checkpoint, weights: bytes, device: torch.device
) -> Checkpoint:
    """Writes the weights and their dev predictions, and returns the record that is still to be written."""
    file, spec = checkpoint_file(checkpoint, "safetensors"), folder.trial(checkpoint.trial).spec
    checkpoint = checkpoint.model_copy(update=write_whole(folder.storage, file, weights, spec))
    model, scores, row_seconds = StoredModel.of_checkpoint(folder, checkpoint), {}, {}
    model.load(device)
    for task in model.spec.tasks:
        dev, started = folder.examples(task.name, "dev"), time.perf_counter()
        values = model.predict(task.name, dev)
        row_seconds[task.name] = (time.perf_counter() - started) / len(dev)
        if not np.isfinite(values).all():
            raise Diverged
        values = values.astype(np.float32) if task.classes else values
        scores[task.name] = checkpoint_score(METRICS[task.metric], values, label_array(dev, task))
        write_predictions(folder, checkpoint, task.name, dev["key"], values)
    return checkpoint.model_copy(
        update={"scores": scores, "row_seconds": row_seconds, "created": time.time()}
    )


def fit_weights(
    folder: StudyFolder,
    spec: ModelSpec | TfidfSpec,
    device: torch.device,
    extra: Mapping[str, pd.DataFrame] | None = None,
    deadline: float = math.inf,
) -> bytes:
    """As a checkpoint holds them. `extra` has examples to learn from besides train, by task."""
    if isinstance(spec, ModelSpec):
        start = StartingPoint(folder, spec, device)
        more = encode(folder, spec, extra) if extra else ()
        return save(start.rounded | start.heads(read_encoded(folder, spec, "train"), more, deadline))
    arrays: dict[str, np.ndarray] = {}
    balanced = spec.recipe.class_weights == "balanced"
    for place, task in enumerate(spec.tasks):
        examples = folder.examples(task.name, "train")
        if extra:
            examples = pd.concat([examples, extra[task.name]]).sort_values("key")
        arrays |= Tfidf.fit(examples, task, balanced).to_arrays(str(place))
    return save_arrays(arrays)
