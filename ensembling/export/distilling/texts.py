"""The text that a student learns on. A teacher has memorised train, so only new text shows what it knows."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tunesemble.core.config.hugging_face import as_frame
from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.config.task import Task
from tunesemble.core.data.examples import TEXT_COLUMNS, identify, read_rows
from tunesemble.core.data.seen import Record, mark_seen
from tunesemble.core.data.tables import Source, source_name
from tunesemble.core.errors import InputError

# New rows for each train row. What the user does not give is made up, within a limit for each task.
NEW_ROWS_A_ROW, MOST_MADE_UP = 2, 20_000
# A pair's new second text is one of the few most like its first, among this many.
NEIGHBOURS, SEARCHED_ROWS = 3, 2_000
_WORD_START = re.compile(r"(?<=\s)\S")
LONGEST_WORD = 30


def read_unlabelled(
    sources: Sequence[Source], tasks: Sequence[Task], reading: ReadOptions
) -> dict[str, pd.DataFrame]:
    """Each table serves every task whose text columns it has."""
    found: dict[str, list[pd.DataFrame]] = {}
    for source in (as_frame(each, "unlabelled") for each in sources):
        errors = []
        for task in tasks:
            try:
                rows = read_rows(source, task, reading, labelled=False)
            except InputError as error:
                errors.append(str(error))
                continue
            if (rows := rows[(rows.filter(TEXT_COLUMNS) != "").any(axis=1)]).empty:
                errors.append(f"{source_name(source)}: every text is blank")
            else:
                found.setdefault(task.name, []).append(rows.filter([*TEXT_COLUMNS, "group"]))
        if len(errors) == len(tasks):
            raise InputError("\n".join(dict.fromkeys(errors)))
    return {name: pd.concat(frames, ignore_index=True) for name, frames in found.items()}


def without(record: Record, rows: pd.DataFrame) -> pd.DataFrame:
    """The distinct rows that a split would not have kept together with any in the record."""
    marked = identify(rows.reset_index(drop=True))
    mark_seen([marked], record)
    return rows[~marked["seen"].to_numpy()].drop_duplicates(list(rows.filter(TEXT_COLUMNS)))


def student_rows(
    train: pd.DataFrame, unlabelled: pd.DataFrame | None, held_out: Record, seed: int
) -> pd.DataFrame:
    """Train, then the new rows. `unlabelled` has already been cleared of `held_out`."""
    real = pd.concat([train, unlabelled]).filter([*TEXT_COLUMNS, "weight"]).reset_index(drop=True)
    lacking = min((1 + NEW_ROWS_A_ROW) * len(train) - len(real), MOST_MADE_UP)
    if lacking > 0:
        new = without(held_out, made_up(real, lacking, np.random.default_rng(seed)).assign(group=""))
        real = pd.concat([real, new.drop(columns="group")], ignore_index=True)
    return real.fillna({"weight": 1})


def made_up(rows: pd.DataFrame, count: int, random: np.random.Generator) -> pd.DataFrame:
    """A text is the start of one and the end of another. A pair gets a new second text, whole or in part."""
    parts: list[pd.DataFrame] = []
    while (size := min(count - sum(map(len, parts)), len(rows), SEARCHED_ROWS)) > 0:
        drawn = rows.sample(size, random_state=random)
        first = drawn["text_a"].tolist()
        if "text_b" not in rows:
            part = {"text_a": [_spliced(text, first[row - 1], random) for row, text in enumerate(first)]}
        else:
            second = drawn["text_b"].tolist()
            pairs = enumerate(zip(second, _neighbours(first, second, random), strict=True))
            new = [second[n] if row % 2 else _spliced(own, second[n], random) for row, (own, n) in pairs]
            part = {"text_a": first, "text_b": new}
        parts.append(pd.DataFrame(part, dtype="str"))
    return pd.concat(parts, ignore_index=True)


def _spliced(start: str, end: str, random: np.random.Generator) -> str:
    share = random.uniform(0.2, 0.8)

    def cut(text: str) -> int:
        """At the next word, or in a script without spaces just there."""
        place = int(share * len(text))
        word = _WORD_START.search(text, place, place + LONGEST_WORD)
        return word.start() if word else len(text) if " " in text[-LONGEST_WORD:] else place

    return f"{start[: cut(start)].rstrip()} {end[cut(end) :]}".strip()


def _neighbours(first: list[str], second: list[str], random: np.random.Generator) -> np.ndarray:
    """Texts paired at random are nearly all unrelated, which teaches nothing."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    counts = HashingVectorizer(alternate_sign=False, norm=None).transform([*first, *second])
    vectors = TfidfTransformer().fit_transform(counts)
    likeness = (vectors[: len(first)] @ vectors[len(first) :].T).toarray()
    np.fill_diagonal(likeness, -1)
    nearest = np.argsort(-likeness, kind="stable")[:, :NEIGHBOURS]
    return nearest[np.arange(len(first)), random.integers(nearest.shape[1], size=len(first))]
