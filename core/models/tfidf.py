"""A linear model on TF-IDF of words and characters: the baseline that needs no encoder.

Terms are hashed, so a stored model holds none of the text that it learnt from.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.data.kinds import label_array
from tunesemble.core.data.weights import row_weights
from tunesemble.core.models.linear import Linear, fit_linear
from tunesemble.core.texts import TEXT_COLUMNS

ANALYSERS = (("word", (1, 2)), ("char_wb", (2, 5)))
HASHES = 2**21
MOST_CHARS = 2_000  # of one text
MOST_TERMS = 100_000  # for one analyser
MOST_WEIGHTS = 2_000_000  # terms x classes, which bounds the time of a step of the fit
MOST_WORK = 200_000_000  # characters x classes, likewise; the rows beyond are left out
# scikit-learn's alpha. Squared error needs more regularisation than log loss.
PENALTIES = {"classification": 0.1, "regression": 3.0, "multilabel": 0.3}


@dataclass(frozen=True)
class Tfidf:
    terms: np.ndarray  # their hashes, in ascending order; each analyser has a range of its own
    idf: np.ndarray
    linear: Linear

    @classmethod
    def fit(cls, examples: pd.DataFrame, task: Task, balanced: bool) -> "Tfidf":
        """`examples` are in random order, so their first rows are a fair sample."""
        outputs = max(len(task.classes), 1)
        chars = sum(text.str.len().clip(upper=MOST_CHARS) for text in _texts(examples))
        examples = examples[np.cumsum(chars) * max(outputs, 20) <= MOST_WORK]
        counts = _count_terms(examples)
        documents = np.sum([side.getnnz(0) for side in counts], axis=0).reshape(len(ANALYSERS), HASHES)
        most = min(MOST_TERMS, MOST_WEIGHTS // (outputs * len(ANALYSERS) * (4 if task.is_pair else 1)))
        # A term in one text alone says nothing about others. Without any term, scikit-learn would not fit.
        terms = np.union1d(
            0, np.concatenate([n * HASHES + _commonest(d, most) for n, d in enumerate(documents)])
        )
        idf = (1 + np.log((1 + len(counts) * len(examples)) / (1 + documents.ravel()[terms]))).astype(
            np.float32
        )
        features, labels = _features(counts, terms, idf), label_array(examples, task)
        return cls(
            terms,
            idf,
            fit_linear(features, labels, task, balanced, PENALTIES[task.kind], row_weights(examples)),
        )

    def predict(self, examples: pd.DataFrame, task: Task) -> np.ndarray:
        return self.linear.predict(_features(_count_terms(examples), self.terms, self.idf), task)

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        arrays = {
            "terms": self.terms,
            "idf": self.idf,
            "weight": self.linear.weight,
            "bias": self.linear.bias,
        }
        return {f"{prefix}.{name}": array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], prefix: str) -> "Tfidf":
        terms, idf, weight, bias = (arrays[f"{prefix}.{name}"] for name in ("terms", "idf", "weight", "bias"))
        return cls(terms, idf, Linear(weight, bias))


def _texts(examples: pd.DataFrame) -> list[pd.Series]:
    return [examples[column] for column in TEXT_COLUMNS if column in examples]


def _commonest(documents: np.ndarray, most: int) -> np.ndarray:
    repeated = np.flatnonzero(documents > 1)
    return repeated[np.argsort(-documents[repeated], kind="stable")[:most]]


def _count_terms(examples: pd.DataFrame) -> list[Any]:
    """A sparse [rows, analysers x HASHES] for each text column."""
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import HashingVectorizer

    options = {"n_features": HASHES, "norm": None, "alternate_sign": False, "dtype": np.float32}
    counters = [HashingVectorizer(analyzer=kind, ngram_range=sizes, **options) for kind, sizes in ANALYSERS]
    return [
        hstack([counter.transform(text.str[:MOST_CHARS]) for counter in counters], format="csr")
        for text in _texts(examples)
    ]


def _features(counts: list[Any], terms: np.ndarray, idf: np.ndarray) -> Any:
    """For a pair: each text's vector, their absolute difference, and what they share."""
    from scipy.sparse import hstack
    from sklearn.preprocessing import normalize

    def weighted(side: Any, kept: np.ndarray) -> Any:
        block = side[:, terms[kept]]
        block.data = (1 + np.log(block.data)) * idf[kept][block.indices]
        return normalize(block)

    blocks = [terms // HASHES == analyser for analyser in np.unique(terms // HASHES)]
    sides = [hstack([weighted(side, kept) for kept in blocks], format="csr") for side in counts]
    if len(sides) == 1:
        return sides[0]
    first, second = sides
    return hstack([first, second, abs(first - second), first.minimum(second)], format="csr")
