"""Damaged study files and `--set` changes give a study that survives being stored, or an InputError."""

import json
from copy import deepcopy
from pathlib import Path

from harness import fuzz, mutate

from tunesemble.core.config.study import Study
from tunesemble.core.config.study_file import load_study

STUDY = {
    "name": "shop",
    "tasks": {"a": {"kind": "classification", "text": ["x", "y"], "label": "z", "train": "a.csv"}},
    "split": {"dev": 0.2},
    "recipe": {"epochs": 2},
    "space": {"learning_rate": {"low": 1e-5, "high": 1e-3, "log": True}, "batch_size": [8, 16]},
    "search": {"trials": 4, "time": "30m", "recipes": [{"epochs": 3}]},
}
YAML = b"""name: shop
tasks:
  a: &a {kind: regression, text: x, label: z, train: a.csv}
  b:
    <<: *a
    text: [x, "y"]  # a pair
recipe:
  encoder: ./here
space:
  learning_rate: {low: 1e-5, high: 1e-3, log: true}
search: {trials: 4, time: 30m}
"""
VALUES = [
    *"""0 -1 1 2 .5 1e400 1e308 -0.0 .nan .inf -.inf nan inf true null ~ auto off "" [] {} [[]] [{}]
    [null] [1,2] [a,b] [1,a] [[1],[2]] [.nan] 0x 0o9 0b_ 1_ _ 2020-13-45 2020-01-01 12:30:45 =
    << *a &a ! !! !x "\\0" "a\\0b" "\\ud800" "\\UFFFFFFFF" ~nobody/x ../..
    a://b http://[ 1e999h nanm 5GB 1e400GB 0s idna hex undefined punycode""".split(),  # noqa: SIM905
    *("9" * 400, "9" * 5000, "a" * 5000, "[" * 600, "{low: 1, high: 0}", "{low: 0, high: 1e308, log: true}"),
    *("{low: a, high: b}", "{a: {b: 1}}", "{[1]: 2}", "{[[1]]: 2}", "{1: 2}", "{null: 1}", "&r [*r]", "? "),
    *(
        f"!!{tag} {value}"
        for tag in ("int", "float", "bool", "timestamp", "binary", "set", "omap", "pairs", "map", "str")
        for value in ("''", "x", "[{a: 1}, {a: 1}]", "{a: 1}")
    ),
]
TOKENS = [
    text.encode() for text in (*VALUES, *"\n\t :-,#'\"{}[]|>\ufeff", "%YAML 1.1\n---\n", "%YAML 1.9\n---\n")
]


def dotted_keys():
    sections = Study.model_json_schema()["$defs"].values()
    leaves = sorted({key for section in sections for key in section.get("properties", ())})
    study = Study.model_validate(deepcopy(STUDY)).model_dump(mode="json")

    def walk(section, prefix):
        for key, value in section.items():
            yield prefix + key
            if isinstance(value, dict):
                yield from walk(value, f"{prefix}{key}.")

    keys = list(walk(study, ""))
    return keys + [key.replace("recipe.", "space.") for key in keys if key.startswith("recipe.")], leaves


KEYS, LEAVES = dotted_keys()


def run_case(rng):
    if rng.random() < 0.4:
        source, changes = Path("study.yaml"), []
        source.write_bytes(mutate(rng, rng.choice([YAML, json.dumps(STUDY, indent=1).encode()]), TOKENS))
    else:
        source = deepcopy(STUDY)
        keys = [rng.choice(KEYS) + rng.choice(["", "", "", f".{rng.choice(LEAVES)}"]) for _ in range(2)]
        changes = [f"{key}={rng.choice(VALUES)}" for key in keys[: rng.choice([1, 1, 2])]]
    study, _ = load_study(source, changes)
    stored = json.dumps(study.model_dump(mode="json"), ensure_ascii=False, allow_nan=False).encode()
    assert Study.model_validate(json.loads(stored)) == study, changes


if __name__ == "__main__":
    fuzz(run_case)
