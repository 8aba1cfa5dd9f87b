"""The class that a converted folder's predictor.py offers."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunesemble.core.errors import InputError, RunError, nearest
from tunesemble.core.texts import read_texts
from tunesemble.ensembling.combine.answers import ANSWERS, check_cutoff
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.members import Chunk
from tunesemble.ensembling.standalone.checksum import json_checksum
from tunesemble.ensembling.standalone.runtime import Runtime

ROWS_AT_A_TIME = 4096


class Predictor:
    """A converted model. `threads` is by default the number of cores that the process may use.

    Attributes:
        classes: Each task's classes, in the order of its probabilities.
    """

    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None) -> None:
        root = Path(folder).resolve()
        manifest = _read_manifest(root)
        self.runtime = Runtime(manifest, partial(_read_file, root), threads)
        self.tasks = manifest["tasks"]
        self.ensembles = {name: Ensemble.from_dict(entry["combiner"]) for name, entry in self.tasks.items()}
        self.classes = {
            name: ANSWERS[entry["task"]["kind"]].values(entry["task"]["classes"]).tolist()
            for name, entry in self.tasks.items()
        }

    def predict(self, texts: Iterable[Any], task: str | None = None, abstain_below: float = 0.0) -> list[Any]:
        """For each text or pair: its class, its score, or its labels joined by |. None where it abstains."""
        task = choose_task(task, self.tasks)
        ensemble, classes = self.ensembles[task], self.tasks[task]["task"]["classes"]
        check_cutoff(abstain_below, task, classes)
        return [
            name
            for combined in self._combined(texts, task)
            for name in ANSWERS[ensemble.kind].name(
                classes, ensemble.decide(combined), combined, abstain_below
            )
        ]

    def predict_proba(self, texts: Iterable[Any], task: str | None = None) -> np.ndarray:
        """Calibrated probabilities [rows, classes]."""
        task = choose_task(task, self.tasks)
        if not self.classes[task]:
            raise InputError(f"{task!r} predicts scores, which have no probabilities. Use predict.")
        return np.concatenate([np.empty((0, len(self.classes[task]))), *self._combined(texts, task)])

    def _combined(self, texts: Iterable[Any], task: str) -> Iterator[np.ndarray]:
        entry = self.tasks[task]
        columns = read_texts(texts, task, len(entry["task"]["text"]))
        members = [self.runtime.members[name] for name in entry["members"]]
        for start in range(0, len(columns["text_a"]), ROWS_AT_A_TIME):
            chunk = {name: column[start : start + ROWS_AT_A_TIME] for name, column in columns.items()}
            yield self.ensembles[task].run(Chunk(task, chunk).asker(members))


def _read_file(root: Path, name: str) -> bytes:
    return (root / name).read_bytes()


def _read_manifest(root: Path) -> dict[str, Any]:
    file = root / "export.json"
    try:
        manifest = json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError:
        manifest = None
    if isinstance(manifest, dict) and "onnx" not in manifest:
        raise InputError(f"{root} is not a folder that `tunesemble convert --to onnx` wrote.")
    if not isinstance(manifest, dict) or manifest.pop("checksum", None) != json_checksum(manifest):
        raise RunError(f"{file} is damaged or was edited. Restore it, or convert the export again.")
    return manifest


def choose_task(name: str | None, tasks: dict[str, Any]) -> str:
    if name is None and len(tasks) == 1:
        return next(iter(tasks))
    if name is None:
        raise InputError(f"This export has several tasks, so name one: {', '.join(tasks)}.")
    if not isinstance(name, str):
        raise InputError(f"task must be a task's name, not {name!r:.80}. Give pairs as one list of pairs.")
    if name not in tasks:
        raise InputError(f"This export has no task {name!r}. {nearest(name, tasks)}")
    return name
