"""`convert`: writes the new form in private, makes it prove itself, and only then puts it in place."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.config.exported import EXPORT_MANIFEST, PROOF_ROWS
from tunesemble.core.config.task import Task
from tunesemble.core.errors import InputError, RunError, nearest
from tunesemble.core.metrics import METRICS
from tunesemble.core.store.folder import MANIFEST, StudyFolder
from tunesemble.core.store.ownership import RESULT_FOLDERS
from tunesemble.core.store.storage import Storage, canonical
from tunesemble.core.store.stored_model import StoredEncoder
from tunesemble.core.texts import TEXT_COLUMNS, clean_text
from tunesemble.core.user_code import Trust
from tunesemble.ensembling.convert.onnx_folder import write_onnx
from tunesemble.ensembling.export.committee import Committee, member_predictions
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.export.writing import members_before_dev, require_same
from tunesemble.ensembling.scores import compared, estimate

Location = str | os.PathLike[str]
FORMS = ("onnx", "transformers")
MAX_LOSS = 0.01
# In words. Dev may have no text that is empty, or long enough to be cut.
MADE_UP_LENGTHS = (0, 1, 2, 3, 5, 5, 8, 13, 21, 34, 89, 600)


def convert(
    location: Location,
    to: str,
    out: Location,
    int8: bool,
    max_loss: float | None,
    task: str | None,
    study: Location | None,
    trust_code: Trust,
) -> dict[str, Any]:
    _check_options(to, int8, max_loss, task)
    export = Export(location, download=True, trust_code=trust_code)
    if "onnx" in export.manifest:
        raise InputError(f"{location} has already been converted. Name the export that it was made from.")
    folder = _study_of(export, study)
    if int8 and folder is None:
        raise InputError(f"--int8 is judged on dev, and {location} lies outside its study. Add --study DIR.")
    tasks = [export.task(task)] if to == "transformers" else list(export.tasks.values())
    rows = {each.name: _proof_rows(export, each, folder) for each in tasks}
    notes = [] if folder else ["It was checked on made-up texts alone. Add --study DIR to check it on dev."]
    scores: dict[str, Any] = {}
    with _new_folder(out) as draft:
        if to == "transformers":
            notes += _to_transformers(export, tasks[0], rows[tasks[0].name], draft)
        elif int8:
            assert folder is not None
            with tempfile.TemporaryDirectory() as scratch:
                _to_onnx(export, rows, Path(scratch))
            write_onnx(export, export.members, draft, int8=True)
            scores = _judge_int8(export, folder, draft, MAX_LOSS if max_loss is None else max_loss, notes)
        else:
            _to_onnx(export, rows, draft)
        size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
    checked = {name: {"checked_rows": len(own), **scores.get(name, {})} for name, own in rows.items()}
    return {
        "folder": Storage(out).url(),
        "to": to,
        "int8": int8,
        "bytes": size,
        "tasks": checked,
        "notes": notes,
    }


def _check_options(to: str, int8: bool, max_loss: float | None, task: str | None) -> None:
    if to not in FORMS:
        raise InputError(f"--to {to}: there is no such form. {nearest(str(to), FORMS)}")
    if int8 and to != "onnx":
        raise InputError("--int8 goes with --to onnx.")
    if task and to == "onnx":
        raise InputError("--task goes with --to transformers. An ONNX folder has every task.")
    if max_loss is not None and not (int8 and isinstance(max_loss, Real) and max_loss >= 0):
        raise InputError("--max-loss goes with --int8, and is a number from 0 up.")


@contextmanager
def _new_folder(out: Location) -> Iterator[Path]:
    target = Storage(canonical(out))
    parent, _, name = target.url().rpartition("/")
    if name in RESULT_FOLDERS and Storage(parent or "/").exists(MANIFEST):
        raise InputError(f"{out} is where the study keeps its own results. Name another folder.")
    if target.files() or (target.is_local and Path(target.root).is_file()):
        raise InputError(f"{out} is already there. Name a new folder, or delete that one.")
    if target.is_local and not Path(target.root).exists():
        with target.creating("") as draft:
            draft.mkdir()
            yield draft
        return
    with target.drafting() as draft:
        yield draft
        # A bucket cannot rename a folder, and an empty one may be mounted, private or someone's working
        # folder. So the files move one by one, and the one that readers look for goes last.
        files = [file for file in draft.rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.name in (EXPORT_MANIFEST, "config.json")):
            target.put(file, file.relative_to(draft).as_posix())


def _study_of(export: Export, named: Location | None) -> StudyFolder | None:
    """An export holds no text, so its dev rows are those of the study that it lies in."""
    around = canonical(export.storage.url()).rpartition("/")[0] or "/"
    if named is None and not Storage(around).exists(MANIFEST):
        return None
    folder = StudyFolder(named or around)
    if all(folder.tasks.get(name) == task for name, task in export.tasks.items()):
        return folder
    if named:
        raise InputError(f"{named} is not the study that made this export: their tasks differ.")
    return None


def _proof_rows(export: Export, task: Task, folder: StudyFolder | None) -> pd.DataFrame:
    """Texts made up from a tokenizer's own words, and the first dev rows."""
    random, words = np.random.default_rng(0), ["a", "the", "good", "Café", "好", "1.5"]
    for member in export.committee(task.name).members:
        if isinstance(member, StoredEncoder):
            backend = member.tokenizer.backend
            drawn = random.integers(backend.get_vocab_size(), size=50).tolist()
            special = {token.content for token in backend.get_added_tokens_decoder().values()}
            words += [word for i in drawn if (word := backend.decode([i]).strip()) not in special]
    columns = list(TEXT_COLUMNS[: len(task.text)])
    made_up = {
        column: [clean_text(" ".join(random.choice(words, n))) for n in random.permutation(MADE_UP_LENGTHS)]
        for column in columns
    }
    dev = [folder.examples(task.name, "dev")[:PROOF_ROWS][columns]] if folder else []
    return pd.concat([pd.DataFrame(made_up, dtype="str"), *dev], ignore_index=True)


def _to_onnx(export: Export, rows: dict[str, pd.DataFrame], draft: Path) -> None:
    write_onnx(export, export.members, draft, int8=False)
    converted = Export(draft)
    for name, task in export.tasks.items():
        try:
            ours = member_predictions(name, converted.committee(name).members, rows[name])
        except Exception as error:  # onnxruntime's have no common class.
            raise RunError(f"onnxruntime cannot run the converted model: {error}") from error
        theirs = member_predictions(name, export.committee(name).members, rows[name])
        for member, new, old in zip(export.manifest["tasks"][name]["members"], ours, theirs, strict=True):
            require_same(new, old, task, f"In ONNX, {member} does not reproduce the export's predictions")


def _to_transformers(export: Export, task: Task, rows: pd.DataFrame, draft: Path) -> list[str]:
    from tunesemble.core.models.transformers_loading import quietly
    from tunesemble.ensembling.convert import transformers_folder as stock

    member, model = stock.plain_model(export, task)
    ensemble, notes = export.ensembles[task.name], []
    with quietly():
        stock.write_transformers(member, model, task, ensemble, draft)
        made = stock.predict_transformers(draft, task, rows)
    expected = export.scorable_committee(task.name).predict(rows)
    require_same(
        made, expected, task, "In transformers, the model does not reproduce the export's predictions"
    )
    if ensemble.threshold is not None:
        notes.append(
            "Its logits include the thresholds: it gives the export's labels, with shifted probabilities."
        )
    if member.spec.pooling(task) != "pooler":
        notes.append("Its head relies on very small values. Run it in float32, and do not fine-tune it.")
    return notes


def _judge_int8(
    export: Export, folder: StudyFolder, draft: Path, max_loss: float, notes: list[str]
) -> dict[str, Any]:
    """A member that has learnt dev is too sure of those rows to lose any, so its earlier self is judged."""
    learnt = members_before_dev(folder, export)
    earlier = {name: model for name, model in learnt.items() if model}
    if earlier:
        notes.append("Members that have learnt dev were scored as they were before that.")
    if len(earlier) < len(learnt):
        notes.append(
            "A member has learnt dev, so int8 may lose more on new rows. `evaluate --against` shows that."
        )
    members, scores = export.members | earlier, {}
    with tempfile.TemporaryDirectory() as scratch:
        if earlier:
            write_onnx(export, members, Path(scratch), int8=True)
        quantised = Export(scratch if earlier else draft)
        for name, task in export.tasks.items():
            export.load_metric(task)
            dev, ensemble = folder.examples(name, "dev"), export.ensembles[name]
            exact = Committee(
                name, [members[m] for m in export.manifest["tasks"][name]["members"]], ensemble.run
            )
            before, after = (
                ensemble.scorable(exact.predict(dev)),
                quantised.scorable_committee(name).predict(dev),
            )
            scores[name] = _loss(task, dev, before, after, max_loss)
    return scores


def _loss(
    task: Task, dev: pd.DataFrame, before: np.ndarray, after: np.ndarray, most: float
) -> dict[str, Any]:
    exact = compared(task, after, before, dev).to_dict()
    score, sign = estimate(task, after, dev).to_dict()["score"], METRICS[task.metric].sign
    if score is None or exact["score"] is None:
        raise InputError(
            f"The dev rows of {task.name!r} cannot measure {task.metric}, so int8 cannot be judged."
        )
    loss = sign * (exact["score"] - score)
    relative = loss / (task.std if sign < 0 else 1)  # An error is in the labels' units.
    if relative > most:
        raise RunError(
            f"int8 takes the dev {task.metric} of {task.name!r} from {exact['score']:.4g} to "
            f"{score:.4g}, a loss of {relative:.3g} where {most:g} is allowed. Leave out --int8, or raise "
            "--max-loss."
        )
    return {"metric": task.metric, "dev_rows": len(dev), "dev": score, "exact": exact, "loss": loss}
