"""Tries out the user's metrics, heads and regularisers on a few rows, so that a fault stops no search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np

from tunesemble.core.config.dimensions import Choices
from tunesemble.core.config.recipe import LINEAR, Recipe, flatten
from tunesemble.core.config.study import Study
from tunesemble.core.config.task import Task
from tunesemble.core.config.user_units import refuse_unknown_units
from tunesemble.core.data.dataset import Dataset
from tunesemble.core.data.kinds import label_array
from tunesemble.core.errors import InputError
from tunesemble.core.label_thresholds import checkpoint_score
from tunesemble.core.metrics import METRICS, Metric
from tunesemble.core.registry import HEADS, REGULARISERS, Registry
from tunesemble.core.store.folder import MANIFEST, StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.storage import Storage
from tunesemble.core.user_code import Plugin

LOSSES = {
    "classification": ("log_loss",),
    "regression": ("squared_error", "correlation"),
    "multilabel": ("brier",),
}
MOST_ROWS = 2_000
MOST_RESCORED = 20


def check_plugins(study: Study, plugins: Sequence[Plugin], dataset: Dataset, storage: Storage) -> None:
    for data in dataset.tasks.values():
        if not METRICS.is_ours(name := data.task.metric):
            with _blaming(plugins, METRICS, name):
                _try_metric(METRICS[name], data.task, label_array(data.dev.head(MOST_ROWS), data.task))
                if data.facts["unknown_classes"]:
                    _try_unknown_class(METRICS[name], data.task)
            if storage.exists(MANIFEST):
                _refuse_other_scores(StudyFolder(storage.url()), data.task, plugins)
    values = _mentioned(study)
    for key, choices in values.items():
        if key == "head" or key.startswith(("regularisers.", "options.")):
            for choice in choices:
                refuse_unknown_units(Recipe().with_values({key: choice}))
    for name in [name for name in values.get("head", ()) if name != LINEAR]:
        with _blaming(plugins, HEADS, name):
            if not HEADS[name].keys() & {task.kind for task in dataset.definitions.values()}:
                raise InputError(f"it is for {' and '.join(HEADS[name])}, and no task is of that kind")
            _try_training(study, dataset, values, {"head": name})
    for key in [key for key in values if key.startswith("regularisers.")]:
        with _blaming(plugins, REGULARISERS, key.partition(".")[2]):
            _try_training(study, dataset, values, {key: max(values[key])})


def _mentioned(study: Study) -> dict[str, list[Any]]:
    """By recipe key, each value that the study names; of a range, its ends."""
    given = [study.recipe, *map(flatten, study.search.recipes)]
    pairs = [(key, study.fixed.with_values(each).flat().get(key)) for each in given for key in each]
    for key, dimension in (study.dimensions or {}).items():
        choices = dimension.values if isinstance(dimension, Choices) else [dimension.low, dimension.high]
        pairs += [(key, choice) for choice in choices]
    values: dict[str, list[Any]] = {}
    for key, value in pairs:
        if value not in values.setdefault(key, []):
            values[key].append(value)
    return values


@contextmanager
def _blaming(plugins: Sequence[Plugin], registry: Registry[Any], name: str) -> Iterator[None]:
    plugin = next((each for each in plugins if each.sha256 == registry.origins[name]), None)
    if plugin is None:
        raise InputError(
            f"The {registry.what} {name!r} exists only in this process, so trials would not find it. "
            "Put it in a file, and list that under `plugins`."
        )
    try:
        yield
    except Exception as error:
        raise InputError(f"The {registry.what} {name!r} of {plugin.describe(error)}") from error


def _try_metric(metric: Metric, task: Task, labels: np.ndarray) -> None:
    if metric.sign not in (1, -1):
        raise InputError(f"sign must be 1 or -1, not {metric.sign!r}")
    losses = LOSSES[task.kind]
    if not (metric.loss is None or callable(metric.loss) or metric.loss in losses):
        raise InputError(f"loss must be a function or {' or '.join(losses)}, not {metric.loss!r}")
    good = _nearly_right(task, labels)
    bad = _nearly_right(task, np.roll(labels, len(labels) // 2, axis=0))
    better, worse = metric.score(good, labels), metric.score(bad, labels)
    guess = metric.score(np.broadcast_to(good.mean(0), good.shape), labels)  # The report scores this.
    for score in better, worse, guess:
        if not (np.ndim(score) == 0 and np.isfinite(score) and metric.bounds[0] <= score <= metric.bounds[1]):
            raise InputError(f"it gave {score!r:.40}, not a number within its bounds {metric.bounds}")
    if metric.sign * (better - worse) < 0:
        raise InputError(
            f"it gave good predictions {better:.3g} and random ones {worse:.3g}. Set sign={-metric.sign}"
        )
    both = metric.scorer(np.concatenate([good, bad]), np.concatenate([labels, labels]))
    if not np.isclose(both(np.repeat([1.0, 0.0], len(labels))), better):
        raise InputError("a row of weight 0 still counts. Intervals depend on the weights being used")
    if callable(metric.loss):
        found = np.asarray(metric.loss(good, labels))
        if found.shape != (len(labels),) or not (found >= 0).all():
            raise InputError("its loss must give one number from 0 up for each row")


def _nearly_right(task: Task, labels: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    if not task.classes:
        return (labels + 0.1 * task.std * random.normal(size=len(labels))).clip(task.low, task.high)
    truth = labels[:, None] == np.arange(len(task.classes)) if labels.ndim == 1 else labels
    noise = random.random((len(labels), len(task.classes)))
    return 0.8 * truth + 0.2 * (noise / noise.sum(1, keepdims=True) if labels.ndim == 1 else noise)


def _try_unknown_class(metric: Metric, task: Task) -> None:
    count = len(task.classes)
    labels = np.eye(count + 1) if task.kind == "multilabel" else np.arange(count + 1)
    try:
        metric.score(np.full((count + 1, count), 1 / count), labels)
    except (IndexError, ValueError):
        raise InputError(
            f"it fails on label {count}, one past the last, which stands for the holdout's classes that "
            "train lacks"
        ) from None


def _try_training(study: Study, dataset: Dataset, values: dict[str, list[Any]], unit: dict[str, Any]) -> None:
    from tunesemble.rehearsal import rehearse

    labels = {name: label_array(data.train.head(8), data.task) for name, data in dataset.tasks.items()}
    # These two decide what a head is given, and what a regulariser finds in a batch.
    default_pairs = ["cross", "cosine"] if study.space is None else [study.fixed.pairs]
    for pairs, frozen in product(values.get("pairs", default_pairs), values.get("frozen", [False])):
        recipe = Recipe(options=study.fixed.options).with_values(unit | {"pairs": pairs, "frozen": frozen})
        rehearse(recipe, dataset.definitions, labels)


def _refuse_other_scores(folder: StudyFolder, task: Task, plugins: Sequence[Plugin]) -> None:
    """A metric's file may be edited, as long as the scores so far stand."""
    records = folder.manifest.get("plugins", [])
    if [plugin.record for plugin in plugins] == records[-len(plugins) :]:
        return
    dev = folder.examples(task.name, "dev")
    scored = [each for each in folder.checkpoints().values() if task.name in each.scores]
    for checkpoint in scored[-MOST_RESCORED:]:
        predictions = read_predictions(folder, checkpoint, task.name, dev["key"])
        with _blaming(plugins, METRICS, task.metric):
            now = checkpoint_score(METRICS[task.metric], predictions, label_array(dev, task))
        if not np.isclose(now, then := checkpoint.scores[task.name], atol=0):
            raise InputError(
                f"The metric {task.metric!r} has changed: it gave {checkpoint.name} {then:.6g} and now gives "
                f"{now:.6g}, so old and new trials could not be compared. Undo the change (the study has a "
                f"copy in {folder.storage.url('plugins')}), or start another folder with --out."
            )
