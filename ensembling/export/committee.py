"""Stored models that predict together. Memory is bounded, and no model predicts a row twice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tunesemble.core.data.examples import CHUNK_ROWS
from tunesemble.core.data.tokens import Ragged
from tunesemble.core.store.stored_model import StoredModel


@dataclass(frozen=True)
class Committee:
    task: str
    members: Sequence[StoredModel]
    # From the members' predictions [members, rows, ...]. Each row must be treated on its own.
    combine: Callable[[np.ndarray], np.ndarray]

    def predict(self, examples: pd.DataFrame) -> np.ndarray:
        return predict_together([self], examples)[0]


def chunks(examples: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (examples[start : start + CHUNK_ROWS] for start in range(0, len(examples), CHUNK_ROWS))


def member_predictions(task: str, members: Sequence[StoredModel], examples: pd.DataFrame) -> list[np.ndarray]:
    """Members with the same weights share their predictions, and those with the same tokenizer its work."""
    tokens: dict[str, list[Ragged]] = {}
    made: dict[str, np.ndarray] = {}
    for member in members:
        if member.sha256 not in made:
            made[member.sha256] = member.predict(task, examples, tokens)
    return [made[member.sha256] for member in members]


def predict_together(committees: Sequence[Committee], examples: pd.DataFrame) -> list[np.ndarray]:
    """Each committee's predictions. They must all be for one task."""
    members = [member for committee in committees for member in committee.members]
    pieces: list[list[np.ndarray]] = [[] for _ in committees]
    for chunk in chunks(examples):
        made = iter(member_predictions(committees[0].task, members, chunk))
        for committee, own in zip(committees, pieces, strict=True):
            own.append(committee.combine(np.stack([next(made) for _ in committee.members])))
    return [np.concatenate(own) for own in pieces]
