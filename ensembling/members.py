"""Asks an ensemble's members for predictions, whichever runtime computes them. It needs NumPy alone."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tunesemble.core.texts import Texts, text_columns
from tunesemble.ensembling.ensemble import Ask


class Member(Protocol):
    @property
    def sha256(self) -> str:
        """Members with the same one predict alike."""

    def predict(
        self, task: str, examples: Texts, shared: dict[Any, Any] | None = None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """For those rows, or all. Members keep in `shared` the work on these examples that others can use."""


class Chunk:
    """Rows of one task that are predicted together. No model predicts one of them twice."""

    def __init__(self, task: str, examples: Texts) -> None:
        self.task, self.examples = task, examples
        self.rows = np.arange(len(text_columns(examples)[0]))
        self.shared: dict[Any, Any] = {}
        # By checksum: predictions, and which rows they are known for.
        self.made: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def asker(self, members: Sequence[Member]) -> Ask:
        return lambda place, rows: self.predict(members[place], rows)

    def predict(self, member: Member, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        made, known = self.made.get(member.sha256) or (None, np.zeros(len(self.rows), bool))
        missing = self.rows[rows][~known[rows]]
        if made is None or len(missing):
            is_all = np.array_equal(missing, self.rows)
            fresh = member.predict(self.task, self.examples, self.shared, None if is_all else missing)
            if made is None:
                made = np.empty((len(known), *fresh.shape[1:]), fresh.dtype)
            made[missing], known[missing] = fresh, True
            self.made[member.sha256] = made, known
        return made[rows]
