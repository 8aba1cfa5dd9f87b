"""Trains on the synthetic sample, where pairs with a clear-cut score count three times as much as others."""

from importlib.resources import files

import numpy as np
import pandas as pd

import tunesemble

pairs = pd.read_csv(files("tunesemble") / "sample" / "similarity-train.csv")
pairs["confidence"] = np.where(pairs["score"].between(1.5, 3.5), 1, 3)
task = {
    "kind": "regression",
    "text": ["first", "second"],
    "label": "score",
    "weight": "confidence",
    "metric": "mae",
    "train": pairs,
}
recipe = {"encoder": "google/bert_uncased_L-2_H-128_A-2", "epochs": 2}
print(tunesemble.train({"name": "row-weights", "tasks": {"similarity": task}, "recipe": recipe})["dev"])
