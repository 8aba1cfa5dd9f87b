"""A TF-IDF member without scikit-learn, whose analysers and hash this repeats."""

import io
import re
import struct
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from tunesemble.core.probabilities import sigmoid, softmax
from tunesemble.core.texts import Texts, text_columns

REMEMBERED_WORDS = 50_000
_WORD = re.compile(r"\b\w\w+\b")
_FROM_OUTPUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "regression": lambda outputs: outputs[:, 0],
    "classification": softmax,
    "multilabel": sigmoid,
}


def murmur_hash(text: str) -> int:
    """The magnitude of MurmurHash3's signed 32 bits, with a seed of 0."""
    data, state, mask = text.encode(), 0, 0xFFFFFFFF
    whole = len(data) // 4
    for place, block in enumerate(struct.unpack_from(f"<{whole + 1}I", data + bytes(4))):
        block = block * 0xCC9E2D51 & mask
        state ^= (block << 15 | block >> 17) * 0x1B873593 & mask
        if place < whole:
            state = ((state << 13 | state >> 19) * 5 + 0xE6546B64) & mask
    state ^= len(data)
    state = (state ^ state >> 16) * 0x85EBCA6B & mask
    state = (state ^ state >> 13) * 0xC2B2AE35 & mask
    state ^= state >> 16
    return min(state, 2**32 - state)


class TfidfModel:
    """For one task."""

    def __init__(self, data: bytes, settings: dict[str, Any]) -> None:
        arrays = np.load(io.BytesIO(data))
        self.settings, self.idf, self.bias = settings, arrays["idf"], arrays["bias"]
        self.places = {term: place for place, term in enumerate(arrays["terms"].tolist())}
        self.weight = arrays["weight"]  # [parts of a pair's features, terms, outputs]
        self.pieces = lru_cache(REMEMBERED_WORDS)(self._pieces)

    def predict(self, examples: Texts, rows: np.ndarray) -> np.ndarray:
        columns = [np.asarray(column, object)[rows] for column in text_columns(examples)]
        outputs = np.array([self._output(texts) for texts in zip(*columns, strict=True)])
        return _FROM_OUTPUTS[self.settings["kind"]](outputs + self.bias)

    def _output(self, texts: tuple[str, ...]) -> np.ndarray:
        vectors = [self._vector(text[: self.settings["most_chars"]].lower()) for text in texts]
        terms = list(dict.fromkeys(chain(*vectors)))
        parts = [np.array([vector.get(term, 0.0) for term in terms]) for vector in vectors]
        if len(parts) == 2:
            parts += [abs(parts[0] - parts[1]), np.minimum(*parts)]
        return np.einsum("pt,pto->o", parts, self.weight[:, terms])

    def _vector(self, text: str) -> dict[int, float]:
        words, (least, most) = _WORD.findall(text), self.settings["word"]
        phrases = [
            " ".join(words[i : i + n]) for n in range(least, most + 1) for i in range(len(words) - n + 1)
        ]
        vector: dict[int, float] = {}
        for counts in (Counter(self._known(phrases, 0)), Counter(chain(*map(self.pieces, text.split())))):
            if counts:
                values = (1 + np.log(list(counts.values()))) * self.idf[list(counts)]
                vector.update(zip(counts, (values / np.linalg.norm(values)).tolist(), strict=True))
        return vector

    def _pieces(self, word: str) -> list[int]:
        word, (least, most) = f" {word} ", self.settings["char_wb"]
        return self._known(
            [word[i : i + n] for n in range(least, most + 1) for i in range(len(word) - n + 1)], 1
        )

    def _known(self, terms: list[str], analyser: int) -> list[int]:
        hashes = self.settings["hashes"]
        places = (self.places.get(analyser * hashes + murmur_hash(term) % hashes) for term in terms)
        return [place for place in places if place is not None]
