"""What the tests share: a small random encoder, small synthetic tasks, and the command line."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pandas as pd

FILLERS = [f"w{number}" for number in range(40)]
TOPICS = {"food": "bread", "sport": "ball", "weather": "rain"}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "same", *TOPICS.values(), *FILLERS]
COMMAND = [sys.executable, "-m", "tunesemble"]


def make_encoder(folder, seed=0):
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(seed)
    config = BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
    )
    BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def make_tables(rows=240, seed=0):
    """Three tasks that a random encoder learns in a few dozen steps, with some wrong labels."""
    generator = random.Random(seed)

    def text(*words):
        words = [*words, *generator.choices(FILLERS, k=generator.randint(3, 8))]
        generator.shuffle(words)
        return " ".join(words)

    tables = {"topic": [], "match": [], "score": []}
    for row in range(rows):
        topic, same, goods = generator.choice(list(TOPICS)), generator.randint(0, 1), generator.randint(0, 4)
        noisy = generator.random() < 0.1
        tables["topic"].append(
            {"text": text(TOPICS[topic]), "label": generator.choice(list(TOPICS)) if noisy else topic}
        )
        tables["match"].append({"first": text(), "second": text(*["same"] * 2 * same), "label": same ^ noisy})
        tables["score"].append(
            {
                "first": text("good"),
                "second": text(*["good"] * goods),
                "label": goods + round(generator.random(), 2),
            }
        )
        for name, table in tables.items():
            table[-1]["id"] = f"{name}-{row:03d}"
    return {name: pd.DataFrame(table) for name, table in tables.items()}


def write_study(folder, encoder, rows=240, **sections):
    """Writes the three tasks' files and study.yaml. `sections` are merged into the study's own."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tests = make_tables(20, seed=1)
    tasks = {}
    for name, table in make_tables(rows).items():
        table.to_csv(folder / f"{name}.csv", index=False)
        tests[name].drop(columns="label").to_csv(folder / f"{name}-test.csv", index=False)
        tasks[name] = {
            "kind": "regression" if name == "score" else "classification",
            "text": ["text"] if name == "topic" else ["first", "second"],
            "label": "label",
            "id": "id",
            "train": f"{name}.csv",
            "test": f"{name}-test.csv",
        }
    study = {
        "name": "small",
        "tasks": tasks,
        "split": {"dev": 0.25, "holdout": 0.15},
        "recipe": {"encoder": str(encoder), "epochs": 4, "batch_size": 16, "head_init": "random"},
        "search": {"trials": 4, "checkpoints": 2, "baselines": False},
        "ensemble": {"learn_dev": False},
    }
    for key, section in sections.items():
        study[key] = study.get(key, {}) | section if isinstance(section, dict) else section
    (folder / "study.yaml").write_text(json.dumps(study, indent=1))  # JSON is YAML.
    return folder / "study.yaml"


def command(*arguments, status=0, **options):
    """Runs `tunesemble ARGUMENTS` in a new process and checks its exit status."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stderr[-3000:]
    return done


def snapshot(folder):
    """Every file's bytes, to show that nothing was harmed."""
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
