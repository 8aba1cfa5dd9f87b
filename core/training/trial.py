"""Runs one trial against a study folder, from its start or from where it last stopped."""

import gc
import math
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

from tunesemble.core.data.tokens import Encoded
from tunesemble.core.errors import Diverged, InputError, RunError
from tunesemble.core.hardware import is_broken
from tunesemble.core.label_thresholds import checkpoint_score
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.frozen.states import States, states_within
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.spec import ModelSpec, TfidfSpec
from tunesemble.core.store.failures import keep_traceback
from tunesemble.core.store.folder import StudyFolder, checkpoint_file, trial_file
from tunesemble.core.store.predictions import write_predictions
from tunesemble.core.store.records import Checkpoint, Outcome, Trial
from tunesemble.core.store.storage import StorageError
from tunesemble.core.store.stored_model import write_weights
from tunesemble.core.store.study_encoders import EncoderChanged
from tunesemble.core.store.token_store import read_encoded
from tunesemble.core.training.fitted_heads import StartingPoint
from tunesemble.core.training.resume import copy_state, load_state, save_state
from tunesemble.core.training.trainer import Trainer
from tunesemble.core.training.without_steps import fit_checkpoint

PROGRESS_SECONDS = 3
# The wait before each further attempt at the same checkpoint.
RETRY_SECONDS = (2, 15)

Tensors = dict[str, torch.Tensor]


class Reusable:
    """What fixed layers made of train and dev. A worker's next trial may have the same layers."""

    def __init__(self) -> None:
        self.key: object = None
        self.train: dict[int, States] = {}
        self.dev: dict[int, States] = {}
        # Timed while no state was known, so that it is the whole model's.
        self.row_seconds: dict[str, float] = {}

    def suit(self, folder: StudyFolder, spec: ModelSpec, train: list[Encoded], dev: list[Encoded]) -> None:
        inputs = [(task.name, spec.sharing_key(task.name)) for task in spec.tasks]
        key = folder.manifest["id"], inputs, spec.recipe.precision, spec.fixed_layers
        if spec.recipe.frozen or not spec.fixed_layers:
            self.key, self.train, self.dev, self.row_seconds = None, {}, {}, {}
        elif key != self.key:
            kept = states_within([split.sides for split in (*dev, *train)], spec)
            self.dev = {place: own for place, own in kept.items() if place < len(dev)}
            self.train = {place - len(dev): own for place, own in kept.items() if place >= len(dev)}
            self.key, self.row_seconds = key, {}


def run_trial(
    folder: StudyFolder,
    number: int,
    device: torch.device,
    deadline: float = math.inf,
    report: Callable[[float], None] = lambda progress: None,
    reusable: Reusable | None = None,
) -> Generator[Checkpoint, None, None]:
    """Yields each checkpoint once it is stored, and records how the trial ended.

    At the deadline it makes a last checkpoint and stays unfinished. So it does if the storage or the GPU
    fails or the encoder has changed, which is raised: the trial can go on later, in another process. After an
    error that may pass, it tries again from its last checkpoint.
    """
    failures, reusable = 0, reusable or Reusable()
    while True:
        try:
            for checkpoint in _attempt(folder, number, device, deadline, report, reusable):
                failures = 0
                yield checkpoint
            return
        except (StorageError, EncoderChanged):
            raise
        except (InputError, RunError) as error:  # These would only happen again.
            folder.end_trial(number, Outcome(state="failed", reason=_first_line(error)))
            return
        except Exception as error:
            where = keep_traceback(folder, number, traceback.format_exc())
            if is_broken(device):
                raise RunError(f"The GPU failed ({_cause(error)}). Run again to go on. {where}") from None
            if failures == len(RETRY_SECONDS):
                folder.end_trial(number, Outcome(state="failed", reason=f"{_cause(error)}. {where}"))
                return
            # Memory and the system's other resources are shared, and a neighbour needs time to let go.
            wait = RETRY_SECONDS[failures] if _is_out_of_memory(error) or isinstance(error, OSError) else 0
        failures += 1
        gc.collect()  # Only outside the handler does the traceback no longer hold the model.
        torch.cuda.empty_cache()
        if wait and time.time() + wait > deadline:
            return
        time.sleep(wait)


def _attempt(
    folder: StudyFolder,
    number: int,
    device: torch.device,
    deadline: float,
    report: Callable[[float], None],
    reusable: Reusable,
) -> Iterator[Checkpoint]:
    trial = folder.trial(number)
    if isinstance(trial.spec, TfidfSpec) or not trial.spec.recipe.epochs:
        made = [] if trial.checkpoints else [fit_checkpoint(folder, trial, device, deadline)]
        folder.end_trial(number, Outcome(state="complete"))
        yield from made
        return
    run = _Run(folder, trial, trial.spec, device, deadline, reusable)
    if run.finished:  # It was killed just after its last checkpoint.
        folder.end_trial(number, Outcome(state="complete"))
        return
    for checkpoint in run.train(deadline, report):
        if run.finished:
            folder.end_trial(number, Outcome(state="complete"))
        yield checkpoint


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:500]


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _cause(error: Exception) -> str:
    if _is_out_of_memory(error):
        return "out of memory; lower batch_size or max_length, or run fewer trials at once"
    return f"{type(error).__name__}: {_first_line(error).rstrip('.')}"


class _Run:
    def __init__(
        self,
        folder: StudyFolder,
        trial: Trial,
        spec: ModelSpec,
        device: torch.device,
        deadline: float,
        reusable: Reusable,
    ) -> None:
        self.started = time.perf_counter()  # Setting up is part of what a trial costs.
        self.folder, self.number, self.device, self.spec = folder, trial.number, device, spec
        self.proposal = trial.proposal
        self.stored = {checkpoint.step: checkpoint for checkpoint in trial.checkpoints}
        self.dev_keys = {task.name: folder.examples(task.name, "dev")["key"] for task in self.spec.tasks}
        self.dev_encoded = read_encoded(folder, self.spec, "dev")
        self.dev_pooled: dict[int, torch.Tensor] = {}
        self.writing: Future[Checkpoint] | None = None
        train = read_encoded(folder, spec, "train")
        reusable.suit(folder, spec, train, self.dev_encoded)
        self.dev_states, self.row_seconds = reusable.dev, reusable.row_seconds
        initial = StartingPoint(folder, spec, device).weights(train, deadline=deadline)
        self.trainer = Trainer(spec, initial, train, device, states=reusable.train)
        self.steps = len(self.trainer.plan)
        rungs = trial.proposal.rungs
        self.rungs = {math.ceil(self.steps * index / rungs): index / rungs for index in range(1, rungs + 1)}
        folder.tidy_trial(trial.number)
        if trial.checkpoints:
            self._resume(trial.checkpoints[-1])

    @property
    def finished(self) -> bool:
        return self.steps in self.stored

    def _resume(self, last: Checkpoint) -> None:
        """Without a sound resume state the trial starts again, passing over the checkpoints it has."""
        with suppress(FileNotFoundError):
            load_state(self.trainer, self.folder.storage.read(checkpoint_file(last, "resume")))

    def _dev_history(self) -> list[float]:
        return Trial(self.proposal, [*self.stored.values()]).dev_history(self.trainer.steps_done / self.steps)

    def train(self, deadline: float, report: Callable[[float], None]) -> Iterator[Checkpoint]:
        """Trains on while a checkpoint is written. It is yielded once whole, and before the next begins."""

        def record_progress(share: float) -> None:
            self.folder.storage.write_json(trial_file(self.number, "progress.json"), share)
            report(share)

        history = self._dev_history()
        with ThreadPoolExecutor(1, "checkpoint") as writer:
            try:
                for step in self.trainer.run(record_progress, PROGRESS_SECONDS, history):
                    is_late = time.time() > deadline
                    if self.writing and (self.writing.done() or is_late or step in self.rungs):
                        yield from self._written()
                        if is_late and step not in self.rungs:
                            return
                    if step in self.stored:
                        history[:] = self._dev_history()
                        self.trainer.take_losses()
                    elif step in self.rungs or (is_late and step > max(self.stored, default=0)):
                        self.writing = writer.submit(self._write, *self._snapshot())
                        history[:] = self._dev_history()
                        is_late = time.time() > deadline
                    if is_late:
                        break
            except Exception:
                yield from self._written()  # What came before the fault still counts.
                raise
            yield from self._written()

    def _snapshot(self) -> tuple[Checkpoint, Tensors, dict[str, np.ndarray], Tensors | None]:
        """The record, weights, dev predictions and resume state: all that needs training to stand still."""
        self.trainer.check()
        step, losses = self.trainer.steps_done, self.trainer.take_losses()
        train_seconds = time.perf_counter() - self.started
        weights = self.trainer.learner.stored_weights()
        predictions = self._predict_dev(weights)
        if not all(np.isfinite(values).all() for values in predictions.values()):
            raise Diverged
        self.stored[step] = Checkpoint(
            trial=self.number,
            step=step,
            rung=self.rungs.get(step),
            progress=step / self.steps,
            scores={
                task.name: checkpoint_score(METRICS[task.metric], predictions[task.name], split.labels)
                for task, split in zip(self.spec.tasks, self.dev_encoded, strict=True)
            },
            train_losses=losses,
            train_seconds=train_seconds,
            row_seconds=self.row_seconds,
            weights_sha256="",
            weights_bytes=0,
            created=time.time(),
            device=self.device.type,
            threads=torch.get_num_threads(),
        )
        state = copy_state(self.trainer) if step < self.steps else None
        self.started = time.perf_counter()
        return self.stored[step], weights, predictions, state

    def _write(
        self,
        checkpoint: Checkpoint,
        weights: Tensors,
        predictions: dict[str, np.ndarray],
        state: Tensors | None,
    ) -> Checkpoint:
        """The record comes last: without it, the other files count for nothing."""
        storage, model = self.folder.storage, self.trainer.learner.model
        facts = write_weights(storage, checkpoint_file(checkpoint, "safetensors"), weights, model)
        for task, keys in self.dev_keys.items():
            write_predictions(self.folder, checkpoint, task, keys, predictions[task])
        if state:
            with storage.creating(checkpoint_file(checkpoint, "resume")) as path:
                save_state(state, path)
        checkpoint = checkpoint.model_copy(update=facts | {"created": time.time()})
        storage.write_json(checkpoint_file(checkpoint, "json"), checkpoint.model_dump(mode="json"))
        return checkpoint

    def _written(self) -> Iterator[Checkpoint]:
        """Waits for the checkpoint that is being written, if any."""
        writing, self.writing = self.writing, None
        if writing:
            checkpoint = writing.result()
            self.folder.tidy_trial(self.number)  # The writer's thread would sweep our own drafts.
            yield checkpoint

    def _predict_dev(self, weights: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
        """From the weights as they are stored, so that an export reproduces these predictions."""
        model = load_model(self.spec, weights, self.device)
        predictions = {}
        for place, (task, split) in enumerate(zip(self.spec.tasks, self.dev_encoded, strict=True)):
            if place not in self.dev_pooled or not self.spec.has_fixed_features:
                kept = [self.dev_states[place]] if place in self.dev_states else []
                is_whole, started = not (kept and task.name in self.row_seconds), time.perf_counter()
                self.dev_pooled[place] = pool_all(model, place, split.sides, kept).cpu()
                if is_whole:
                    self.row_seconds[task.name] = (time.perf_counter() - started) / len(split.labels)
            values = predict_pooled(model, place, self.dev_pooled[place].to(self.device))
            predictions[task.name] = values.astype(np.float32) if task.classes else values
        return predictions
