"""A checkpoint's work for a row, from its shape and the texts' lengths. A timing would not repeat."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from tunesemble.core.models.spec import AnySpec, ModelSpec
from tunesemble.core.models.tfidf import MOST_CHARS
from tunesemble.core.texts import TEXT_COLUMNS
from tunesemble.core.training.cost import BALANCED_WIDTH

CHARS_A_TOKEN = 4
# TF-IDF takes as long for a character as this many multiplications: a thirtieth of MiniLM on short texts.
TFIDF_PRODUCTS_A_CHAR = 120_000


def member_work(specs: Sequence[AnySpec], task: str, dev: pd.DataFrame) -> list[dict[Hashable, float]]:
    """In multiplications, by part. Frozen layers that several models share are the same parts in each."""
    chars = np.stack([dev[column].str.len().to_numpy(float) for column in TEXT_COLUMNS if column in dev])
    tfidf = TFIDF_PRODUCTS_A_CHAR * float(np.clip(chars, 1, MOST_CHARS).sum(0).mean())
    return [
        _encoder_work(spec, task, chars, place) if isinstance(spec, ModelSpec) else {place: tfidf}
        for place, spec in enumerate(specs)
    ]


def _encoder_work(spec: ModelSpec, task: str, chars: np.ndarray, place: int) -> dict[Hashable, float]:
    shape = spec.architecture
    sequences = chars.sum(0, keepdims=True) if spec.recipe.pairs == "cross" else chars
    tokens = float(np.minimum(sequences / CHARS_A_TOKEN + 2, spec.recipe.max_length).sum(0).mean())
    layer = tokens * shape.products_per_token * (1 + (BALANCED_WIDTH / shape.width) ** 2) / shape.layers
    parts: dict[Hashable, float] = {(spec.sharing_key(task), n): layer for n in range(spec.fixed_layers)}
    if spec.fixed_layers < shape.layers:
        parts[place] = layer * (shape.layers - spec.fixed_layers)
    return parts
