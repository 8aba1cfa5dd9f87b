"""Text to token ids, once; then ids to the sequences that a recipe asks for, by array arithmetic."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np
import tokenizers

from tunesemble.core.texts import Texts, text_columns

if TYPE_CHECKING:
    import pandas as pd

CHUNK_TEXTS = 2048
BATCH_CHARACTERS = 500_000
# Tokens this near the place where a text was cut are never used, since the cut may have changed them.
CUT_MARGIN = 32
WORD_END = re.compile(r"(?<=\S)[ \n]")


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges start..start + length, joined end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


class Ragged:
    """Rows of token ids of unequal length, stored end to end."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self.ids = ids
        self.lengths = lengths
        self.starts = np.cumsum(lengths) - lengths

    def __len__(self) -> int:
        return len(self.lengths)


@dataclass(frozen=True)
class Sequences:
    """What the encoder reads: ids with their special tokens."""

    tokens: Ragged
    # [sequences]: the position at which segment 1 begins; the length where there is none.
    boundaries: np.ndarray
    # [sequences]: whether any of the text was cut off.
    truncated: np.ndarray

    def rows(self, start: int, stop: int) -> "Sequences":
        lengths, first = self.tokens.lengths[start:stop], self.tokens.starts[start]
        tokens = Ragged(self.tokens.ids[first : first + lengths.sum()], lengths)
        return Sequences(tokens, self.boundaries[start:stop], self.truncated[start:stop])


@dataclass(frozen=True)
class Encoded:
    """One split of one task, ready for the encoder."""

    sides: Sequence[Sequences]
    labels: np.ndarray
    # A teacher's probabilities or scores, to learn in place of the labels.
    targets: np.ndarray | None = None
    # How much each row counts in training, if not all alike.
    weights: np.ndarray | None = None


class Tokenizer:
    def __init__(self, tokenizer_json: str) -> None:
        self.backend = tokenizers.Tokenizer.from_str(_without_special_pieces(tokenizer_json))
        # A "[SEP]" in someone's text is five characters, not a separator.
        self.backend.encode_special_tokens = True
        # Families differ in their special tokens, so read them off an example: open A middle B close.
        probe = self.backend.encode("a", "a")
        first = [i for i, owner in enumerate(probe.sequence_ids) if owner == 0]
        second = [i for i, owner in enumerate(probe.sequence_ids) if owner == 1]
        self.open = probe.ids[: first[0]]
        self.middle = probe.ids[first[-1] + 1 : second[0]]
        self.close = probe.ids[second[-1] + 1 :]
        # RoBERTa's tokenizers leave both texts in segment 0, even for a model that has two.
        self.marks_second = probe.type_ids[second[0]] == 1

    def tokenise(self, examples: Texts, max_length: int = 2**30) -> list[Ragged]:
        """One Ragged for each text column, without special tokens.

        It holds only as much of a long text as `sequences` needs for this `max_length` or a smaller one.
        """
        columns = text_columns(examples)
        ids = [[np.empty(0, np.int32)] for _ in columns]
        lengths: list[list[int]] = [[] for _ in columns]
        for start in range(0, len(columns[0]), CHUNK_TEXTS):
            texts = [column[start : start + CHUNK_TEXTS].tolist() for column in columns]
            sides = [self._first_ids(side, max_length + 1) for side in texts]
            if len(sides) == 2:
                self._keep_the_longer_longer(texts, sides, max_length)
            for rows, side_ids, side_lengths in zip(sides, ids, lengths, strict=True):
                side_ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
                side_lengths += map(len, rows)
        return [Ragged(np.concatenate(i), np.array(n, np.int64)) for i, n in zip(ids, lengths, strict=True)]

    def _first_ids(self, texts: list[str], count: int, characters_a_token: int = 8) -> list[list[int]]:
        """The first `count` ids of each text, from no more of its start than that takes."""
        enough = count + CUT_MARGIN
        starts = [_start_of(text, characters_a_token * enough) for text in texts]
        rows, short = [], []
        for row, ids in enumerate(self._encode(starts)):
            rows.append(ids[:count])
            if len(ids) < enough and len(starts[row]) < len(texts[row]):
                short.append(row)
        if short:
            again = self._first_ids([texts[row] for row in short], count, 4 * characters_a_token)
            for row, ids in zip(short, again, strict=True):
                rows[row] = ids
        return rows

    def _keep_the_longer_longer(
        self, texts: list[list[str]], sides: list[list[list[int]]], max_length: int
    ) -> None:
        """The longer text of a pair gets the odd token, so where both were cut they are counted whole."""
        first, second = sides
        cut = [row for row, ids in enumerate(first) if len(ids) == len(second[row]) == max_length + 1]
        wholes = (self._encode([side[row] for row in cut]) for side in texts) if cut else ()
        for row, whole_first, whole_second in zip(cut, *wholes, strict=True):
            if len(whole_first) > len(whole_second):
                second[row].pop()

    def _encode(self, texts: list[str]) -> Iterator[list[int]]:
        """In batches of bounded size, since an Encoding is a hundred times the size of its ids."""
        batches = np.cumsum([len(text) for text in texts]) // BATCH_CHARACTERS
        for start, end in pairwise([0, *np.flatnonzero(np.diff(batches)) + 1, len(texts)]):
            for encoding in self.backend.encode_batch_fast(texts[start:end], add_special_tokens=False):
                yield encoding.ids

    def surely_fits(self, examples: "pd.DataFrame", max_length: int) -> "pd.Series":
        """Rows too short to be cut: ASCII gives at most a token a character, and one before the text."""
        texts = text_columns(examples)
        most = sum((text.str.len() + 1).where(text.str.isascii(), np.inf) for text in texts)
        return most <= max_length - len(self.open + self.middle + self.close)

    def sequences(self, texts: Sequence[Ragged], pairs: str, max_length: int) -> list[Sequences]:
        """One Sequences for a single text or a cross-encoded pair; two for a pair encoded apart."""
        if pairs == "cross":
            return [self._assemble(texts, max_length)]
        return [self._assemble([text], max_length) for text in texts]

    def _assemble(self, texts: Sequence[Ragged], max_length: int) -> Sequences:
        specials = [self.open, self.middle, self.close] if len(texts) == 2 else [self.open, self.close]
        special_count = sum(map(len, specials))
        kept = _truncate([text.lengths for text in texts], max_length - special_count)
        lengths = np.sum(kept, axis=0) + special_count
        tokens = Ragged(np.empty(lengths.sum(), np.int32), lengths)
        cursor, boundaries = tokens.starts.copy(), lengths
        for index, special in enumerate(specials):
            for token in special:
                tokens.ids[cursor] = token
                cursor += 1
            if index == 1 and self.marks_second:
                boundaries = cursor - tokens.starts
            if index < len(texts):
                text = texts[index]
                tokens.ids[spans(cursor, kept[index])] = text.ids[spans(text.starts, kept[index])]
                cursor += kept[index]
        truncated = np.sum([text.lengths for text in texts], axis=0) > max_length - special_count
        return Sequences(tokens, boundaries, truncated)


def _start_of(text: str, characters: int) -> str:
    """At least that many characters, up to the end of a word."""
    end = WORD_END.search(text, characters) if len(text) > characters else None
    return text[: end.start()] if end else text


def _without_special_pieces(tokenizer_json: str) -> str:
    """XLM-RoBERTa also lists "</s>" and the like as ordinary pieces, which would match someone's text."""
    if '"Unigram"' not in tokenizer_json:
        return tokenizer_json
    settings = json.loads(tokenizer_json)
    if settings["model"]["type"] == "Unigram":
        special = {token["content"] for token in settings["added_tokens"] if token["special"]}
        for piece in settings["model"]["vocab"]:
            if piece[0] in special:
                piece[0] += " "  # Spaces are replaced before pieces are looked up.
    return json.dumps(settings)


def _truncate(lengths: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Longest first: the shorter text of a pair keeps up to half the room, and the other takes the rest."""
    if len(lengths) == 1:
        return [np.minimum(lengths[0], room)]
    first, second = lengths
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    return [np.where(first <= second, shorter, longer), np.where(first <= second, longer, shorter)]


load_tokenizer = lru_cache(maxsize=4)(Tokenizer)
