"""An exported ensemble, loaded: predictions and scores from raw text."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from tunesemble.core.config.exported import EXPORT_MANIFEST, member_file, tokenizer_file
from tunesemble.core.config.hugging_face import as_frame
from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.config.task import Task
from tunesemble.core.data.examples import CHUNK_ROWS, read_labelled, stream_unlabelled
from tunesemble.core.data.tables import Source
from tunesemble.core.errors import InputError
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import AnySpec
from tunesemble.core.store.pinned import PinnedStorage
from tunesemble.core.store.storage import Storage, canonical
from tunesemble.core.texts import Texts, read_texts
from tunesemble.core.user_code import Plugin, Trust, load_stored, read_stored
from tunesemble.ensembling.combine.answers import ANSWERS, check_cutoff
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.export.committee import Committee, predict_together
from tunesemble.ensembling.export.manifest import read_manifest
from tunesemble.ensembling.scores import compared, scored
from tunesemble.ensembling.standalone.predictor import choose_task
from tunesemble.ensembling.standalone.runtime import Runtime

# A file, a DataFrame, or a list or Series of texts or of pairs of texts.
type Data = Source | pd.Series | Sequence[str] | Sequence[Sequence[str]]
# Up to this many, pandas builds a table sooner column by column than from a block.
FEW_CLASSES = 16
MODEL_FOLDERS = ("members/", "frozen/", "tokens/", "graphs/", "tfidf/")


class Export:
    """An exported ensemble, as `tunesemble.load` returns it.

    It outlives a later export to the same place: on a disk always, and in a bucket with `download`.

    Attributes:
        tasks: Each task by name.
    """

    def __init__(
        self, location: str | os.PathLike[str], download: bool = False, trust_code: Trust = False
    ) -> None:
        storage = Storage(location)
        if not storage.exists(EXPORT_MANIFEST) and storage.exists(f"export/{EXPORT_MANIFEST}"):
            storage = Storage(storage.url("export"))  # A study folder stands for its export.
        if not storage.exists(EXPORT_MANIFEST):
            raise InputError(f"{location} is not an export: it has no {EXPORT_MANIFEST}.")
        self.manifest = read_manifest(storage)
        entries = self.manifest["tasks"]
        self.tasks = {name: Task.model_validate(entry["task"]) for name, entry in entries.items()}
        self.ensembles = {name: Ensemble.from_dict(entry["combiner"]) for name, entry in entries.items()}
        if storage.is_local or download:
            storage = PinnedStorage(storage.url(), _model_files(self.manifest))
        self.storage, self.trust_code = storage, trust_code
        self.plugins = read_stored(self.manifest.get("plugins", ()), storage.read, storage.url)
        self.members: dict[str, Any] = (
            Runtime(self.manifest, storage.read, None).members
            if "onnx" in self.manifest
            else self._stored_models()
        )

    def _stored_models(self) -> dict[str, Any]:
        from tunesemble.core.store.stored_model import StoredModel  # It imports torch.

        members, storage = self.manifest["members"], self.storage
        specs: dict[str, AnySpec] = {
            name: TypeAdapter(AnySpec).validate_python(entry["spec"]) for name, entry in members.items()
        }
        heads = {spec.code.get("head") for spec in specs.values()}
        self._load([plugin for plugin in self.plugins if plugin.sha256 in heads])
        models = {
            name: StoredModel.of(spec, storage, member_file(name), members[name]["sha256"])
            for name, spec in specs.items()
        }
        for task, entry in self.manifest["tasks"].items():
            for name in entry["members"]:
                models[name].peers[task] = [specs[other] for other in entry["members"] if other != name]
        return models

    def _load(self, plugins: Sequence[Plugin]) -> None:
        load_stored(plugins, self.trust_code, self.storage.url, "pass --trust-code or trust_code=True, or ")

    def load_metric(self, task: Task) -> None:
        """Predicting needs none, so a user's own is run only when it is asked for."""
        if not METRICS.is_ours(task.metric):
            self._load(self.plugins)
            for plugin in self.plugins:
                plugin.use()

    def __repr__(self) -> str:
        tasks = ", ".join(f"{name!r} ({task.kind})" for name, task in self.tasks.items())
        return f"<Export of {tasks}; members: {len(self.members)}; at {self.storage.url()!r}>"

    def task(self, name: str | None) -> Task:
        """Describe one of the export's tasks.

        Args:
            name: The task's name. It may be left out if there is only one.

        Returns:
            The task, with its `kind`, `metric`, `text` columns and `classes`.

        Example:
            >>> model.task("topic").classes
        """
        return self.tasks[choose_task(name, self.tasks)]

    def predict(
        self,
        data: Data,
        task: str | None = None,
        encoding: str = "utf-8",
        *,
        abstain_below: float = 0.0,
        header: bool | None = None,
        quotes: bool | None = None,
        sheet: str | None = None,
    ) -> pd.DataFrame:
        """Predict every row.

        Args:
            data: A list or Series of texts or of pairs of texts, a DataFrame, or a file. A string names a
                file, so put a single text in a list.
            task: The task's name. It may be left out if there is only one.
            encoding: The encoding of a text file.
            abstain_below: For classes: `prediction` is missing where the predicted class's probability is
                lower. The row and its probabilities stay. With several labels, those below it are left out.
            header: Whether the first row names the columns. If not, they are `column_1`, `column_2` and so
                on. By default the reader decides.
            quotes: Whether double quotes enclose cells. If not, they are ordinary characters. By default
                the reader decides.
            sheet: The name of the sheet to read, in a workbook.

        Returns:
            One row for each input row, in order: `id`, `prediction` and a `probability_CLASS` for each
            class. For a multi-label task `prediction` joins the labels with |. It has the index
            of a DataFrame or Series that was given.

        Example:
            >>> model.predict(["A fine film.", "Dull."], task="topic")
            >>> frame["guess"] = model.predict(frame, task="topic")["prediction"]
        """
        tables = list(
            self.stream(
                data, task, encoding, abstain_below=abstain_below, header=header, quotes=quotes, sheet=sheet
            )
        )
        return tables[0] if len(tables) == 1 else pd.concat(tables)

    def stream(
        self,
        data: Data,
        task: str | None = None,
        encoding: str = "utf-8",
        *,
        abstain_below: float = 0.0,
        header: bool | None = None,
        quotes: bool | None = None,
        sheet: str | None = None,
    ) -> Iterator[pd.DataFrame]:
        """Predict every row, a piece at a time, in bounded memory.

        Args:
            data: A list or Series of texts or of pairs of texts, a DataFrame, or a file. A string names a
                file, so put a single text in a list.
            task: The task's name. It may be left out if there is only one.
            encoding: The encoding of a text file.
            abstain_below: For classes: `prediction` is missing where the predicted class's probability is
                lower. The row and its probabilities stay. With several labels, those below it are left out.
            header: Whether the first row names the columns. If not, they are `column_1`, `column_2` and so
                on. By default the reader decides.
            quotes: Whether double quotes enclose cells. If not, they are ordinary characters. By default
                the reader decides.
            sheet: The name of the sheet to read, in a workbook.

        Returns:
            An iterator over consecutive pieces of what `predict` returns. There is always one, if only an
            empty one.

        Example:
            >>> for table in model.stream("new.csv", task="topic"):
            ...     print(table["prediction"].value_counts())
        """
        known = self.task(task)
        check_cutoff(abstain_below, known.name, known.classes)
        data = as_frame(data)
        index = data.index if isinstance(data, pd.DataFrame | pd.Series) else pd.RangeIndex(sys.maxsize)
        done = 0
        with _suggesting_a_list(data):
            for examples in _chunks(data, known, ReadOptions(encoding, header, quotes, sheet)):
                start, done = done, done + len(examples["id"])
                yield self.predict_examples(known.name, examples, abstain_below, index[start:done])
        if not done:
            yield _table(known, [], [], np.empty((0, len(known.classes))), abstain_below, index[:0])

    def predict_examples(
        self, task: str, examples: Texts, abstain_below: float = 0.0, index: pd.Index | None = None
    ) -> pd.DataFrame:
        known, ensemble = self.tasks[task], self.ensembles[task]
        combined = self.committee(task).predict(examples)
        names = ANSWERS[known.kind].name(known.classes, ensemble.decide(combined), combined, abstain_below)
        return _table(known, examples["id"], names, combined, abstain_below, index)

    def committee(self, task: str) -> Committee:
        """Predicts probabilities or scores."""
        members = [self.members[name] for name in self.manifest["tasks"][task]["members"]]
        return Committee(task, members, self.ensembles[task].run)

    def scorable_committee(self, task: str) -> Committee:
        """Predicts what to hand to a metric."""
        ensemble = self.ensembles[task]
        return replace(self.committee(task), run=lambda ask: ensemble.scorable(ensemble.run(ask)))

    def evaluate(
        self,
        data: Source,
        task: str | None = None,
        against: "Export | None" = None,
        encoding: str = "utf-8",
        *,
        header: bool | None = None,
        quotes: bool | None = None,
        sheet: str | None = None,
    ) -> dict[str, Any]:
        """Score the export on labelled data.

        Args:
            data: A file or a DataFrame with the task's text and label columns.
            task: The task's name. It may be left out if there is only one.
            against: Another loaded export, to compare with row by row.
            encoding: The encoding of a text file.
            header: Whether the first row names the columns. If not, they are `column_1`, `column_2` and so
                on. By default the reader decides.
            quotes: Whether double quotes enclose cells. If not, they are ordinary characters. By default
                the reader decides.
            sheet: The name of the sheet to read, in a workbook.

        Returns:
            The `metric`, its `score` with the 95% interval from `low` to `high`, and the count of `rows`.
            With `against`, also that export's score and the paired `gain` over it.

        Example:
            >>> model.evaluate("labelled.csv", task="topic")["score"]
        """
        known = self.task(task)
        self.load_metric(known)
        if against and _shape(against.task(known.name)) != _shape(known):
            raise InputError(
                f"The two exports mean different things by {known.name!r}: their classes or texts differ."
            )
        examples, skipped, unknown = read_labelled(
            as_frame(data), known, ReadOptions(encoding, header, quotes, sheet)
        )
        rivals = [against.scorable_committee(known.name)] if against else []
        combined, *rival = predict_together([self.committee(known.name), *rivals], examples)
        predictions = self.ensembles[known.name].scorable(combined)
        result = {"metric": known.metric, **scored(known, predictions, examples, combined).to_dict()}
        result |= {"skipped": skipped, "unknown_classes": unknown}
        if rival:
            result["against"] = compared(known, predictions, rival[0], examples).to_dict()
        return result


def _model_files(manifest: dict[str, Any]) -> set[str]:
    if "files" in manifest:
        return {name for name in manifest["files"] if name.startswith(MODEL_FOLDERS)}
    members = manifest["members"]  # Format 1 has no list, and only encoders.
    return {*map(member_file, members), *(tokenizer_file(m["spec"]["tokenizer"]) for m in members.values())}


def _table(
    task: Task, ids: Any, names: list[Any], combined: np.ndarray, abstain_below: float, index: Any = None
) -> pd.DataFrame:
    if not task.classes:
        predictions = np.array(names, float)
    elif class_values(task).dtype == object:
        predictions = pd.array(names, "str")
    else:  # Whole numbers stay whole beside a blank.
        predictions = pd.array(names, "Int64") if abstain_below else np.array(names, np.int64)
    columns = {"id": pd.array(ids, "str"), "prediction": predictions}
    if not task.classes:
        return pd.DataFrame(columns, index, copy=False)
    if len(task.classes) <= FEW_CLASSES:
        return pd.DataFrame(columns | dict(zip(probability_columns(task), combined.T, strict=True)), index)
    table = pd.DataFrame(columns, index, copy=False)
    return pd.concat([table, pd.DataFrame(combined, table.index, probability_columns(task))], axis=1)


def _shape(task: Task) -> tuple:
    return task.kind, task.classes, task.is_pair


def probability_columns(task: Task) -> list[str]:
    return [f"probability_{name}" for name in task.classes]


def class_values(task: Task) -> np.ndarray:
    return ANSWERS[task.kind].values(task.classes)


@contextmanager
def _suggesting_a_list(data: Data) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not isinstance(data, str) or re.match(r"[\w+:]+://", data) or os.path.isfile(canonical(data)):  # noqa: PTH113
            raise
        example = repr(data) if len(data) <= 60 else "text"
        raise InputError(
            f"{str(error).rstrip('.')}. A string names a file: to predict a text, put it in a list, "
            f"as in predict([{example}])."
        ) from None


def _chunks(data: Data, task: Task, reading: ReadOptions) -> Iterator[Texts]:
    """A list needs no reader, which would take longer than a small model does for one row."""
    if isinstance(data, str | os.PathLike | pd.DataFrame):
        yield from stream_unlabelled(data, task, reading)
        return
    if isinstance(data, Mapping | set):
        raise InputError(f"Give a list of texts, a DataFrame or a file, not a {type(data).__name__}.")
    texts = read_texts(data, task.name, len(task.text))
    for start in range(0, len(texts["text_a"]), CHUNK_ROWS):
        chunk = {name: column[start : start + CHUNK_ROWS] for name, column in texts.items()}
        yield chunk | {"id": [str(start + row + 1) for row in range(len(chunk["text_a"]))]}
