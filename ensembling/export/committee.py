"""Stored models that predict together. Memory is bounded, and no model predicts a row twice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from tunesemble.core.texts import Texts, text_columns
from tunesemble.ensembling.ensemble import Ask
from tunesemble.ensembling.members import Chunk, Member

# Members that share frozen layers keep a vector for each token of a chunk. This is some 100,000 tokens.
CHUNK_CHARACTERS = 400_000
# What a text counts for at least, and at most: tokens are added to a short one, and a long one is cut.
SHORTEST_TEXT, LONGEST_TEXT = 20, 2_000


@dataclass(frozen=True)
class Committee:
    task: str
    members: Sequence[Member]
    # Asks the members for their predictions, and combines them. Each row must be treated on its own.
    run: Callable[[Ask], np.ndarray]

    def predict(self, examples: Texts) -> np.ndarray:
        return predict_together([self], examples)[0]


def _chunk_bounds(examples: Texts) -> Iterator[tuple[int, int]]:
    columns = [texts.tolist() for texts in text_columns(examples)]
    sizes = np.clip([[*map(len, texts)] for texts in columns], SHORTEST_TEXT, LONGEST_TEXT).sum(0)
    starts = np.unique((np.cumsum(sizes) - sizes) // CHUNK_CHARACTERS, return_index=True)[1]
    return pairwise([*starts.tolist(), len(sizes)])


def chunks(examples: Texts) -> Iterator[Texts]:
    for start, end in _chunk_bounds(examples):
        is_frame = isinstance(examples, pd.DataFrame)
        yield (
            examples[start:end] if is_frame else {name: cells[start:end] for name, cells in examples.items()}
        )


def member_predictions(task: str, members: Sequence[Member], examples: pd.DataFrame) -> list[np.ndarray]:
    return list(map(Chunk(task, examples).predict, members))


def predict_together(committees: Sequence[Committee], examples: Texts) -> list[np.ndarray]:
    """Each committee's predictions. They must all be for one task."""
    pieces: list[list[np.ndarray]] = [[] for _ in committees]
    for rows in chunks(examples):
        chunk = Chunk(committees[0].task, rows)
        for committee, own in zip(committees, pieces, strict=True):
            own.append(committee.run(chunk.asker(committee.members)))
    return [np.concatenate(own) for own in pieces]
