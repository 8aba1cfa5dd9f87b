"""Runs one trial against a study folder, from its start or from where it last stopped."""

import hashlib
import math
import time
import zlib
from collections.abc import Callable, Generator
from statistics import fmean

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save, save_file

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.store.folder import StudyFolder, checkpoint_file, trial_file
from tunesemble.core.store.predictions import write_predictions
from tunesemble.core.store.records import Checkpoint, Outcome, signed_score
from tunesemble.core.store.storage import StorageError
from tunesemble.core.store.token_store import read_encoded
from tunesemble.core.training.trainer import Trainer

PROGRESS_SECONDS = 3
DIVERGED = "training diverged: the loss or the predictions are not finite; lower learning_rate"


def run_trial(
    folder: StudyFolder,
    number: int,
    device: torch.device,
    deadline: float = math.inf,
    report: Callable[[float], None] = lambda progress: None,
) -> Generator[Checkpoint, None, None]:
    """Yields each checkpoint once it is stored, and records how the trial ended.

    At the deadline it makes a last checkpoint and stays unfinished. So it does if the storage fails,
    which is raised: the trial is not to blame, and can go on later.
    """
    try:
        run = _Run(folder, number, device)
        while not run.finished:
            checkpoint = run.train_to_checkpoint(deadline, report)
            if checkpoint is None:
                return
            if run.finished:
                folder.end_trial(number, Outcome(state="complete"))
            yield checkpoint
            if run.finished or time.time() > deadline:
                return
        folder.end_trial(number, Outcome(state="complete"))  # It was killed just after its last checkpoint.
    except StorageError:
        raise
    except Exception as error:
        folder.end_trial(number, Outcome(state="failed", reason=_reason(error)))


def _reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:500]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return "out of memory; lower batch_size or max_length, or run fewer trials at once"
    return text if isinstance(error, RunError | InputError) else f"{type(error).__name__}: {text}"


def _checksum(state: dict[str, torch.Tensor]) -> int:
    checksum = 0
    for name in sorted(state):
        checksum = zlib.crc32(state[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


class _Run:
    def __init__(self, folder: StudyFolder, number: int, device: torch.device) -> None:
        self.started = time.perf_counter()  # Setting up is part of what a trial costs.
        trial = folder.trial(number)
        self.folder, self.number, self.device, self.spec = folder, number, device, trial.spec
        self.stored = {checkpoint.step: checkpoint for checkpoint in trial.checkpoints}
        self.dev_keys = {task.name: folder.examples(task.name, "dev")["key"] for task in self.spec.tasks}
        self.dev_encoded = read_encoded(folder, self.spec, "dev")
        self.dev_pooled: dict[int, torch.Tensor] = {}
        self.row_seconds: dict[str, float] = {}
        self.trainer = Trainer(
            self.spec,
            find_pretrained(self.spec.recipe.encoder),
            read_encoded(folder, self.spec, "train"),
            device,
        )
        self.steps = len(self.trainer.plan)
        rungs = trial.proposal.rungs
        self.rungs = {math.ceil(self.steps * index / rungs): index / rungs for index in range(1, rungs + 1)}
        folder.tidy_trial(number)
        if trial.checkpoints:
            self._resume(trial.checkpoints[-1])

    @property
    def finished(self) -> bool:
        return self.steps in self.stored

    def _resume(self, last: Checkpoint) -> None:
        """Without a sound resume state the trial starts again, passing over the checkpoints it has."""
        try:
            saved = load(self.folder.storage.read(checkpoint_file(last, "resume")))
        except (FileNotFoundError, SafetensorError):
            return
        checksum = saved.pop("checksum", None)
        fits = {n: v.shape for n, v in saved.items()} == {n: v.shape for n, v in self.trainer.state().items()}
        if fits and (checksum is None or int(checksum) == _checksum(saved)):
            self.trainer.restore(saved)

    def _store_resume_state(self, checkpoint: Checkpoint) -> None:
        state = {name: value.cpu() for name, value in self.trainer.state().items()}
        with self.folder.storage.creating(checkpoint_file(checkpoint, "resume")) as path:
            try:
                save_file(state | {"checksum": torch.tensor(_checksum(state))}, path)
            except SafetensorError as error:  # How safetensors reports a full disk.
                raise OSError(str(error)) from None

    def _dev_history(self) -> list[float]:
        passed = (c for c in self.stored.values() if c.rung and c.step <= self.trainer.steps_done)
        return [fmean(signed_score(checkpoint, task) for task in self.spec.tasks) for checkpoint in passed]

    def train_to_checkpoint(self, deadline: float, report: Callable[[float], None]) -> Checkpoint | None:
        """None if the deadline comes while it is going over steps that it had made before."""
        trainer, history, reported = self.trainer, self._dev_history(), time.time()
        while True:
            trainer.step(history)
            step, now = trainer.steps_done, time.time()
            if step in self.stored:
                history = self._dev_history()
                trainer.take_losses()
            elif step in self.rungs or (now > deadline and step > max(self.stored, default=0)):
                return self._checkpoint()
            if now > deadline:
                return None
            if now > reported + PROGRESS_SECONDS:
                if not trainer.losses.isfinite().all():  # The next rung may be an hour away.
                    raise RunError(DIVERGED)
                self.folder.storage.write_json(trial_file(self.number, "progress.json"), step / self.steps)
                report(step / self.steps)
                reported = now

    def _checkpoint(self) -> Checkpoint:
        step, losses = self.trainer.steps_done, self.trainer.take_losses()
        train_seconds = time.perf_counter() - self.started
        weights = self.trainer.learner.stored_weights()
        predictions = self._predict_dev(weights)
        if not all(np.isfinite(v).all() for v in (*predictions.values(), np.array([*losses.values()]))):
            raise RunError(DIVERGED)
        data = save(weights)
        checkpoint = Checkpoint(
            trial=self.number,
            step=step,
            rung=self.rungs.get(step),
            progress=step / self.steps,
            scores={
                task.name: METRICS[task.metric].score(predictions[task.name], split.labels)
                for task, split in zip(self.spec.tasks, self.dev_encoded, strict=True)
            },
            train_losses=losses,
            train_seconds=train_seconds,
            row_seconds=self.row_seconds,
            weights_sha256=hashlib.sha256(data).hexdigest(),
            weights_bytes=len(data),
            created=time.time(),
        )
        storage = self.folder.storage
        storage.write(checkpoint_file(checkpoint, "safetensors"), data)
        for task, keys in self.dev_keys.items():
            write_predictions(self.folder, checkpoint, task, keys, predictions[task])
        if step < self.steps:
            self._store_resume_state(checkpoint)
        self.stored[step] = checkpoint = checkpoint.model_copy(update={"created": time.time()})
        storage.write_json(checkpoint_file(checkpoint, "json"), checkpoint.model_dump(mode="json"))
        self.folder.tidy_trial(self.number)
        self.started = time.perf_counter()
        return checkpoint

    def _predict_dev(self, weights: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
        """From the weights as they are stored, so that an export reproduces these predictions."""
        model = load_model(self.spec, weights, self.device)
        predictions = {}
        for place, (task, split) in enumerate(zip(self.spec.tasks, self.dev_encoded, strict=True)):
            if place not in self.dev_pooled or not self.spec.has_fixed_features:
                started = time.perf_counter()
                self.dev_pooled[place] = pool_all(model, place, split.sides).cpu()
                self.row_seconds[task.name] = (time.perf_counter() - started) / len(split.labels)
            values = predict_pooled(model, place, self.dev_pooled[place].to(self.device))
            predictions[task.name] = values.astype(np.float32) if task.classes else values
        return predictions
