"""Row weights: how much each row counts when a model learns from it. No score uses them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tunesemble.core.data.labels import parse_numbers
from tunesemble.core.data.tables import locate
from tunesemble.core.errors import InputError


def parse_weights(written: pd.Series, column: str, name: str) -> pd.Series:
    advice = f"Give every labelled row a number from 0 up in {column!r}."
    weights = parse_numbers(written, (), name, "weight", advice)
    if len(bad := written[~(weights >= 0)]):
        raise InputError(f"{locate(name, bad)}: {bad.iloc[0][:60]!r} is no weight. {advice}")
    return weights


def scale_weights(rows: Mapping[str, pd.DataFrame]) -> None:
    """To a mean of 1 in train, so that their unit changes nothing. A file without any has average rows."""
    mean = np.sort(rows["train"]["weight"].to_numpy()).mean()  # So that rounding ignores the rows' order.
    for frame in rows.values():
        frame["weight"] = np.float32(frame["weight"] / mean if "weight" in frame else 1)


def row_weights(examples: pd.DataFrame) -> np.ndarray | None:
    return examples["weight"].to_numpy() if "weight" in examples else None


def describe_weights(train: pd.DataFrame) -> dict[str, float]:
    weights = train["weight"].to_numpy(np.float64)
    # Kish's effective sample size.
    return {"most": float(weights.max()), "effective_rows": round(weights.sum() ** 2 / (weights @ weights))}
