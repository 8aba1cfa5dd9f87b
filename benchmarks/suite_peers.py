"""Trains one peer for suite.py, in the peer's own environment, and writes its predictions to peer.json.

    python suite_peers.py PEER ENCODER_FOLDER METRIC TRAIN_CSV TEST_CSV

Settings are each library's defaults, except where a comment gives a reason.
"""

import json
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import torch

Predict = Callable[[pd.Series], list[str]]

# SetFit's default is every pair of rows: 6 million steps for 10,000 rows. Its paper draws 20 positive and 20
# negative pairs for each row, which `max_steps` then bounds on larger sets.
SETFIT_PAIRS_PER_ROW, SETFIT_BATCH, SETFIT_MAX_STEPS = 40, 16, 2000


def train_setfit(train: pd.DataFrame, encoder: str, metric: str) -> Predict:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    # The baselines' head, which knows the metric. SetFit's own has C = 1 and no class weights.
    head = {"alpha": 0.1, "class_weight": "balanced" if metric == "macro_f1" else None, "max_iter": 1000}
    model = SetFitModel.from_pretrained(encoder, head_params=head)
    arguments = TrainingArguments(
        batch_size=SETFIT_BATCH,
        max_steps=min(SETFIT_MAX_STEPS, len(train) * SETFIT_PAIRS_PER_ROW // SETFIT_BATCH),
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=Dataset.from_pandas(train))
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    # Its `use_amp` means float16, which is for GPUs. Cached casts would outlive the weights' updates.
    with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16, cache_enabled=False):
        trainer.train()
    return lambda texts: model.predict(texts.tolist()).tolist()


def train_autogluon(train: pd.DataFrame, encoder: str, metric: str) -> Predict:
    from autogluon.multimodal import MultiModalPredictor

    # With two classes its f1_macro scores only one of them, so accuracy is closer to macro F1.
    eval_metric = "f1_macro" if metric == "macro_f1" and train["label"].nunique() > 2 else "accuracy"
    predictor = MultiModalPredictor(label="label", eval_metric=eval_metric, path="autogluon")
    # It always trains in float32 on a CPU. Only its hyperparameter search, which is off, uses Ray.
    hyperparameters = {
        "model.hf_text.checkpoint_name": encoder,
        "model.hf_text.pooling_mode": "mean",  # as sentence encoders were trained
        "model.hf_text.text_trivial_aug_maxscale": 0.0,  # Augmentation would download NLTK's corpora.
        "env.batch_size": 32,  # Its 128 would give a few hundred rows only 40 updates.
        "env.per_gpu_batch_size": 32,  # One pass for each batch is faster than four.
        "env.num_workers": 0,  # Loader processes would compete with training for the cores.
        "env.num_workers_inference": 0,
    }
    predictor.fit(train, hyperparameters=hyperparameters, column_types={"text": "text"})
    return lambda texts: predictor.predict(texts.to_frame()).tolist()


PEERS = {"setfit": (train_setfit, "setfit"), "autogluon": (train_autogluon, "autogluon.multimodal")}


def main() -> None:
    peer, encoder, metric, train_file, test_file = sys.argv[1:]
    train, package = PEERS[peer]
    predict = train(pd.read_csv(train_file, dtype=str, keep_default_na=False), encoder, metric)
    cpu_seconds = sum(os.times()[:4])  # Its own since the process began, and its children's.
    predictions = predict(pd.read_csv(test_file, dtype=str, keep_default_na=False)["text"])
    result = {"version": version(package), "cpu_seconds": cpu_seconds, "predictions": predictions}
    Path("peer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
