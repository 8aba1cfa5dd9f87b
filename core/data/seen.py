"""Knows the rows that an earlier model saw, without their text.

A *record* is a sorted array of one-way digests: of each example, of each named group, and of the signatures
by which near copies are found. It matches what a split would have kept together.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pandas as pd

from tunesemble.core.data.copies import CHUNK_ROWS, signatures
from tunesemble.core.data.examples import (
    MOST_CLUSTERED_EXAMPLES,
    identify,
    separate_templates,
    spelling_hashes,
    stable_hash,
)

type Record = np.ndarray

NOTHING: Record = np.empty(0, "<u8")


def union(records: Iterable[Record]) -> Record:
    return np.unique(np.concatenate([NOTHING, *records]))


def checksum_of(record: Record) -> str:
    return hashlib.sha256(record.tobytes()).hexdigest()


def record_of(examples: Iterable[pd.DataFrame], has_groups: bool) -> Record:
    """Of examples frames. Without `has_groups`, their groups are only clusters of near copies."""
    frames = [identify(frame.reset_index(drop=True)) for frame in examples]
    separate_templates(frames)
    exact = (digests for rows in frames for digests in _exact_digests(rows, has_groups))
    return union([*exact, _near_digests(frames)[0]])


def mark_seen(frames: Collection[pd.DataFrame], record: Record) -> None:
    """Gives these rows the column `seen`."""
    for rows in frames:
        rows["seen"] = False
    if not len(record):
        return
    digests, examples = _near_digests(frames)
    near = examples[np.isin(digests, record)]
    for rows in frames:
        example, spelling, group = (np.isin(each, record) for each in _exact_digests(rows, has_groups=True))
        rows["seen"] = rows["example"].isin(near) | example | spelling | (group & (rows["group"] != ""))


def _exact_digests(rows: pd.DataFrame, has_groups: bool) -> Iterator[np.ndarray]:
    yield rows["example"].to_numpy()
    yield spelling_hashes(rows)  # What `example` is where the text is a template, in either study.
    if has_groups:
        yield stable_hash(f"\0group {group}" for group in rows["group"].tolist())


def _near_digests(frames: Collection[pd.DataFrame]) -> tuple[np.ndarray, np.ndarray]:
    """And the example that each belongs to. As in a split, what many examples share is only a template."""
    hashes, owners, examples = signatures(frames)
    distinct, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    # A signature is a sum of words' hashes, so the difference of two would give a word away.
    chunks = (distinct[start : start + CHUNK_ROWS].tolist() for start in range(0, len(distinct), CHUNK_ROWS))
    digests = np.concatenate([NOTHING, *(stable_hash(f"\0near {n}" for n in chunk) for chunk in chunks)])
    rare = counts[places] <= MOST_CLUSTERED_EXAMPLES
    return digests[places[rare]], examples.to_numpy()[owners[rare]]
