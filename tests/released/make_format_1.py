"""Writes format-1.tar.xz. Run it only with tunesemble installed from commit 3bf88ad, in an empty folder.

The archive has a random encoder, synthetic data, a study folder with an export, a distilled model and an
unfinished trial, and what that release predicted. The data has what later releases read differently: near
copies, `None` among numbers and `-` among words.
"""

import json
import os
import random
import tarfile
from pathlib import Path

import pandas as pd
import torch
from transformers import BertConfig, BertModel

os.environ["TUNESEMBLE_ENCODERS"] = json.dumps({"random-encoder": str(Path("encoder").absolute())})

import tunesemble
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Proposal
from tunesemble.core.training.trial import run_trial

FILLERS = [f"w{number}" for number in range(20)]
TOPICS = {"food": "bread", "sport": "ball", "-": "rain"}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "same", *TOPICS.values(), *FILLERS]
generator = random.Random(0)


def text(*words):
    return " ".join([*words, *generator.choices(FILLERS, k=generator.randint(3, 6))])


def tables(rows):
    topics = [(text(TOPICS[topic]), topic) for topic in generator.choices(list(TOPICS), k=rows)]
    topics += [(f"{words}!", topic) for words, topic in topics[: rows // 4]]
    matches = [(text(), text(*["same"] * (n % 2)), n % 2 if n % 10 else "None") for n in range(rows)]
    scores = [(text("good"), text(*["good"] * (n % 4)), n % 4 + n % 7 / 10) for n in range(rows)]
    return {
        "topic": pd.DataFrame(topics, columns=["text", "label"]),
        "match": pd.DataFrame(matches, columns=["first", "second", "label"]),
        "score": pd.DataFrame(scores, columns=["first", "second", "label"]),
    }


torch.manual_seed(0)
shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
BertModel(BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=32, **shape)).save_pretrained(
    "encoder"
)
Path("encoder/vocab.txt").write_text("\n".join(VOCABULARY) + "\n")

tasks, fresh = {}, tables(12)
for name, table in tables(100).items():
    table.to_csv(f"{name}.csv", index=False)
    fresh[name].to_csv(f"{name}-test.csv", index=False)
    tasks[name] = {
        "kind": "regression" if name == "score" else "classification",
        "text": list(table.columns[:-1]),
        "label": "label",
        "train": f"{name}.csv",
        "test": f"{name}-test.csv",
    }
tasks["match"]["metric"] = "macro_f1"
recipe = {"encoder": "random-encoder", "epochs": 6, "batch_size": 16, "learning_rate": 5e-3}
study = {
    "name": "released",
    "tasks": tasks,
    "recipe": recipe | {"precision": "float32"},
    "search": {"trials": 2, "checkpoints": 2},
}
Path("study.yaml").write_text(json.dumps(study, indent=1))

tunesemble.run("study.yaml", out="study")
tunesemble.distill("study")
for export in ("export", "distilled"):
    for name in tasks:
        predicted = tunesemble.predict(f"study/{export}", f"{name}-test.csv", name)
        predicted.to_parquet(f"{export}-{name}.parquet")

# Half precision and layer-wise rates give a resume state its own order of weights.
folder = StudyFolder("study")
changed = folder.study.fixed.with_values({"precision": "bfloat16", "layer_decay": 0.9, "bregman.ratio": 0.1})
folder.add_trial(Proposal(number=2, origin="given", spec=ModelSpec.of(changed, folder.tasks), rungs=2))
next(run_trial(folder, 2, torch.device("cpu")))

entries = sorted(Path().iterdir())
with tarfile.open("format-1.tar.xz", "w:xz") as archive:
    for entry in entries:
        archive.add(entry)
