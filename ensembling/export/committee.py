"""Stored models that predict together. Memory is bounded, and no model predicts a row twice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tunesemble.core.data.examples import CHUNK_ROWS
from tunesemble.ensembling.ensemble import Ask
from tunesemble.ensembling.members import Chunk, Member


@dataclass(frozen=True)
class Committee:
    task: str
    members: Sequence[Member]
    # Asks the members for their predictions, and combines them. Each row must be treated on its own.
    run: Callable[[Ask], np.ndarray]

    def predict(self, examples: pd.DataFrame) -> np.ndarray:
        return predict_together([self], examples)[0]


def chunks(examples: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (examples[start : start + CHUNK_ROWS] for start in range(0, len(examples), CHUNK_ROWS))


def member_predictions(task: str, members: Sequence[Member], examples: pd.DataFrame) -> list[np.ndarray]:
    return list(map(Chunk(task, examples).predict, members))


def predict_together(committees: Sequence[Committee], examples: pd.DataFrame) -> list[np.ndarray]:
    """Each committee's predictions. They must all be for one task."""
    pieces: list[list[np.ndarray]] = [[] for _ in committees]
    for rows in chunks(examples):
        chunk = Chunk(committees[0].task, rows)
        for committee, own in zip(committees, pieces, strict=True):
            own.append(committee.run(chunk.asker(committee.members)))
    return [np.concatenate(own) for own in pieces]
