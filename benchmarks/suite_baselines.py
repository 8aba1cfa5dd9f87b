"""The few lines of scikit-learn that a user could write instead. Nothing here comes from tunesemble."""

from collections.abc import Iterator
from functools import cache
from itertools import batched

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer
from transformers import AutoModel, AutoTokenizer

BATCH = 64


class Embedder:
    """Averaged and normalised token vectors. Sets share texts, so each text is embedded once."""

    def __init__(self, encoder: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(encoder)
        self.model = AutoModel.from_pretrained(encoder).eval()
        self.vectors: dict[str, np.ndarray] = {}

    @torch.inference_mode()
    def __call__(self, texts: pd.Series) -> np.ndarray:
        new = [text for text in texts.unique() if text not in self.vectors]
        new.sort(key=lambda text: len(self.tokenizer.tokenize(text)))  # for less padding
        for batch in batched(new, BATCH):
            inputs = self.tokenizer(list(batch), padding=True, truncation=True, return_tensors="pt")
            states = self.model(**inputs).last_hidden_state  # [rows, tokens, width]
            sums = (states * inputs["attention_mask"][..., None]).sum(1)
            self.vectors.update(zip(batch, torch.nn.functional.normalize(sums).numpy(), strict=True))
        return np.stack([self.vectors[text] for text in texts])


shared_embedder = cache(Embedder)


def predict_baselines(
    train: pd.DataFrame, texts: pd.Series, metric: str, encoder: str
) -> Iterator[tuple[str, np.ndarray]]:
    features = {
        "tfidf": make_union(
            TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
            TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
        ),
        "embeddings": FunctionTransformer(shared_embedder(encoder)),
    }
    class_weight = "balanced" if metric == "macro_f1" else None
    for name, transformer in features.items():
        # alpha is 1 / C.
        logistic = LogisticRegression(alpha=0.1, class_weight=class_weight, max_iter=1000)
        if "labels" in train:
            flags = train["labels"].str.get_dummies("|")
            model = make_pipeline(transformer, OneVsRestClassifier(logistic)).fit(train["text"], flags)
            yield name, np.array(["|".join(flags.columns[row > 0]) for row in model.predict(texts)])
        else:
            yield name, make_pipeline(transformer, logistic).fit(train["text"], train["label"]).predict(texts)
