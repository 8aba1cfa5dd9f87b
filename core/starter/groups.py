"""For `init`: a column that ties rows together, so that they should stay on one side of a split."""

from collections.abc import Sequence
from statistics import fmean

import pandas as pd

from tunesemble.core.data.copies import plain_words
from tunesemble.core.starter.columns import CLASS_NAMES, LABEL_NAMES, SCORE_NAMES, Column, Guess

GROUP_NAMES = frozenset(
    "group batch pair user author customer patient speaker document doc article thread conversation dialog "  # noqa: SIM905
    "dialogue session".split()
)
MEASURE_NAMES = frozenset(
    {"age", "count", "length", "len", "size", "followers", "date", "time", "year", "type"}
)
FEWEST_GROUPS = 20
LARGEST_SHARE = 0.1  # of the rows, in one group
PAIRS_SAMPLED = 500
# Edits of one text share most of their words. Rows of one topic share few more than any two rows do.
CLEAR_OVERLAP = 0.25


def guess_group(table: pd.DataFrame, guess: Guess) -> str | None:
    """A column of many small groups, whose texts are much alike or whose name says what they share."""
    texts = [column.name for column in guess.texts]
    ranks = {}
    for place, name in enumerate(table):
        if name in (*texts, *guess.label_names):
            continue
        column = Column.of(name, place, table[name])
        if _could_be_groups(column, len(table)) and not column.as_sets(table[name]).holds_sets:
            overlap = _extra_overlap(table[table[name].str.strip().isin(column.counts.index)], name, texts)
            is_named = column.is_named(GROUP_NAMES) and not column.is_named(MEASURE_NAMES)
            if overlap >= CLEAR_OVERLAP or is_named:
                ranks[name] = overlap
    return max(ranks, key=ranks.__getitem__, default=None)


def _could_be_groups(column: Column, rows: int) -> bool:
    return (
        len(column.counts) >= FEWEST_GROUPS
        and column.counts.max() <= LARGEST_SHARE * rows
        and column.counts[column.counts > 1].sum() >= LARGEST_SHARE * rows
        and (column.is_whole or not column.is_numeric)
        and not column.is_named(LABEL_NAMES | CLASS_NAMES | SCORE_NAMES)
    )


def _extra_overlap(table: pd.DataFrame, name: str, texts: Sequence[str]) -> float:
    """The share of words that two rows of one group have in common, less that of any two rows."""
    shuffled = table.sample(frac=1, random_state=0).reset_index(drop=True)
    previous = shuffled.index.to_series().groupby(shuffled[name]).shift().dropna().astype(int)[:PAIRS_SAMPLED]

    def words(rows: Sequence[int]) -> list[set[str]]:
        columns = [plain_words(shuffled.loc[rows, text]) for text in texts]
        return [set(" ".join(row).split()) for row in zip(*columns, strict=True)]

    def overlap(these: list[set[str]], those: list[set[str]]) -> float:
        return fmean(len(a & b) / (len(a | b) or 1) for a, b in zip(these, those, strict=True))

    if previous.empty:
        return 0.0
    rows, mates = words(previous.index.tolist()), words(previous.tolist())
    return overlap(rows, mates) - overlap(rows, mates[1:] + mates[:1])
