"""Writes an ensemble as a folder that stands alone, and makes it prove itself before it is put in place."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunesemble.core.config.exported import PROOF_ROWS, SEEN, member_file, tokenizer_file
from tunesemble.core.config.task import Task
from tunesemble.core.data.seen import NOTHING, Record, union
from tunesemble.core.errors import RunError
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import AnySpec
from tunesemble.core.store.folder import FORMAT, StudyFolder
from tunesemble.core.store.ownership import rewriting
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import kept_checkpoints
from tunesemble.core.store.storage import Damaged, Storage, StorageError
from tunesemble.core.store.stored_model import StoredModel, write_whole
from tunesemble.core.store.token_store import read_tokenizer
from tunesemble.core.training.retraining import with_dev
from tunesemble.core.user_code import plugin_file
from tunesemble.ensembling.export.committee import member_predictions
from tunesemble.ensembling.export.manifest import write_manifest
from tunesemble.ensembling.export.seen_rows import may_be_chosen_on_holdout, seen_by_study
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.records import Choice, Selection

# In probability, or in standard deviations of the label. They leave room for other hardware's rounding.
MEAN_TOLERANCE = 0.01
ROW_TOLERANCE = 0.25

# Adds files to a draft export, such as MLflow's.
Finisher = Callable[[Path], None]
# (member, task) -> the dev predictions recorded when it was trained, in the order of the study's dev rows
Recorded = Callable[[str, str], np.ndarray]


def export_selection(
    folder: StudyFolder, selection: Selection, finish: Finisher, to_score: bool = False
) -> Export:
    checkpoints = folder.checkpoints()
    retrained = with_dev(folder, [checkpoints[name] for name in selection.with_dev])
    checkpoints |= retrained
    members = {name: StoredModel.of_checkpoint(folder, checkpoints[name]) for name in selection.members}
    keys = {task: folder.examples(task, "dev")["key"] for task in selection.tasks}
    try:
        return write_export(
            folder,
            "export",
            selection,
            members,
            lambda name, task: read_predictions(folder, checkpoints[name], task, keys[task]),
            finish,
            sorted(retrained),
            may_be_chosen_on_holdout(folder, selection.digest if to_score else None),
        )
    except (StorageError, Damaged):  # These say what to do.
        raise
    except RunError as error:
        raise RunError(
            f"The export failed. {error} Delete those weights and run `ensemble` to choose without them."
        ) from None


def write_export(
    folder: StudyFolder,
    name: str,
    choice: Choice[Any],
    members: Mapping[str, StoredModel],
    recorded: Recorded,
    finish: Finisher,
    learnt_dev: Sequence[str] = (),
    saw_holdout: bool = False,
    also_seen: Record = NOTHING,
) -> Export:
    """An export that was there before stays until the new one has passed."""
    needed = {model.spec.code.get("head") for model in members.values()}
    needed |= {METRICS.origins[folder.tasks[task].metric] for task in choice.tasks}
    plugins = [plugin for plugin in folder.plugins if plugin.sha256 in needed]
    manifest = {
        "format": FORMAT,
        "study": folder.study.name,
        "digest": choice.digest,
        "with_dev": list(learnt_dev),
        "plugins": [plugin.record for plugin in plugins],
        "tasks": {
            task: {
                "task": folder.tasks[task].model_dump(mode="json"),
                "members": entry.members,
                "combiner": entry.combiner.to_dict(),
            }
            for task, entry in choice.tasks.items()
        },
        "members": {
            member: {"spec": _portable(model), "sha256": model.sha256} for member, model in members.items()
        },
    }
    with rewriting(folder.storage, name) as path:
        draft = Storage(path)
        for plugin in plugins:
            draft.write(plugin_file(plugin.sha256), plugin.source)
        for member, model in members.items():
            model.copy_to(draft, member_file(member))
            _copy_tokenizers(model.spec, model.storage, draft)
        draft.write(SEEN, union([seen_by_study(folder, saw_holdout), also_seen]).tobytes())
        write_manifest(path, manifest)
        _prove(Export(path, trust_code=True), folder, recorded)
        finish(path)
        write_manifest(path, manifest)  # Now with the finisher's files.
    return Export(folder.storage.url(name), trust_code=[plugin.sha256 for plugin in plugins])


def members_before_dev(folder: StudyFolder, export: Export) -> dict[str, StoredModel | None]:
    """For each member that learnt dev, the checkpoint that it came from. None if the study has none."""
    kept = {checkpoint.name: checkpoint for checkpoint in kept_checkpoints(folder.trials())}
    found = {}
    for name in export.manifest.get("with_dev", ()):
        model = StoredModel.of_checkpoint(folder, kept[name]) if name in kept else None
        # A name is used again after the last trial is deleted.
        found[name] = model if model and _portable(model) == _portable(export.members[name]) else None
    return found


def store_model(storage: Storage, name: str, spec: AnySpec, weights: bytes, source: Storage) -> StoredModel:
    """Writes a model's files where an export has them. `source` has its tokenizer."""
    facts = write_whole(storage, member_file(name), weights, spec)
    _copy_tokenizers(spec, source, storage)
    return StoredModel.of(spec, storage, member_file(name), facts["weights_sha256"])


def _copy_tokenizers(spec: AnySpec, source: Storage, target: Storage) -> None:
    for digest in spec.tokenizers:
        target.write(tokenizer_file(digest), read_tokenizer(source, digest))


def _portable(model: StoredModel) -> dict[str, Any]:
    """An export gets shared, so an encoder's folder is named without the path to it."""
    spec = model.spec.model_dump(mode="json")
    if (encoder := Path(model.spec.recipe.encoder)).is_absolute():
        spec["recipe"]["encoder"] = encoder.name
    return spec


def _prove(export: Export, folder: StudyFolder, recorded: Recorded) -> None:
    """Catches a wrong checkpoint and misaligned rows, either of which would turn a good score into chance."""
    for name, task in export.tasks.items():
        rows = folder.examples(name, "dev")[:PROOF_ROWS]
        made = member_predictions(name, export.committee(name).members, rows)
        for member, fresh in zip(export.manifest["tasks"][name]["members"], made, strict=True):
            fault = f"{member} does not reproduce its stored dev predictions"
            require_same(fresh, recorded(member, name)[:PROOF_ROWS], task, fault)


def require_same(made: np.ndarray, expected: np.ndarray, task: Task, fault: str) -> None:
    gaps = np.abs(made - expected).reshape(len(made), -1).max(1) / task.std
    if not (gaps.mean() <= MEAN_TOLERANCE and gaps.max() <= ROW_TOLERANCE):
        raise RunError(
            f"{fault} for {task.name!r}: they differ by {gaps.mean():.2g} on average and {gaps.max():.2g} at "
            f"most, and {MEAN_TOLERANCE} and {ROW_TOLERANCE} are allowed."
        )
