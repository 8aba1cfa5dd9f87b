"""What `check` says about a study before anything is trained."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pandas as pd

from tunesemble.core.config.recipe_rules import unmet_need
from tunesemble.core.config.study import Study
from tunesemble.core.data.dataset import Dataset, TaskData
from tunesemble.core.data.tokens import Sequences, load_tokenizer
from tunesemble.core.models.pretrained import Find
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder_setup import describe_rows
from tunesemble.core.training.cost import checkpoint_bytes, product_speed, resume_bytes, training_seconds


def preflight(
    study: Study,
    dataset: Dataset,
    sample_specs: Sequence[ModelSpec],
    trials: int | None,
    find: Find,
    shortlist: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """`sample_specs` are recipes that the search may run, with the first encoder of any `shortlist`."""
    tasks = dataset.definitions
    # The recipe that cuts most: the shortest limit, on pairs as one sequence.
    tightest = min(sample_specs, key=lambda spec: (spec.recipe.max_length, spec.recipe.pairs != "cross"))
    growth = max((each["bytes"] / shortlist[0]["bytes"] for each in shortlist), default=1)
    checkpoint = round(growth * max(map(checkpoint_bytes, sample_specs)))
    all_weights = checkpoint * study.search.checkpoints * trials if trials else study.search.disk
    idle = {
        key: needs
        for key in study.recipe
        if all(needs := [unmet_need(key, s.recipe, tasks) for s in sample_specs])
    }
    result: dict[str, Any] = {
        "name": study.name,
        "tasks": {
            name: {
                "kind": data.task.kind,
                "metric": data.task.metric,
                **describe_rows(data),
                **_lengths(data, tightest, find),
            }
            for name, data in dataset.tasks.items()
        },
        "encoders": list(shortlist),
        "trials": trials,
        "disk_bytes": {
            "checkpoint": checkpoint,
            "weights": min(all_weights, study.search.disk),
            "running_trial": round(growth * max(map(resume_bytes, sample_specs))),
            "export": checkpoint * (study.ensemble.max_total or study.ensemble.max_members * len(tasks)),
        },
        "notes": [f"recipe.{key} has no effect: it needs {needs[0]}." for key, needs in idle.items()],
    }
    seconds = _forecast(study, result["tasks"], sample_specs, trials)
    if seconds["trial"] > (study.search.time or math.inf):
        result["notes"].append(
            "One trial may take longer than search.time. Raise it, or use a smaller encoder."
        )
    return result | {"seconds": seconds}


def _forecast(
    study: Study, tasks: dict[str, Any], sample_specs: Sequence[ModelSpec], trials: int | None
) -> dict[str, float]:
    """On this machine, if no trial were pruned."""
    rows = {name: task["rows"]["train"] for name, task in tasks.items()}
    tokens = {name: task["mean_tokens"] for name, task in tasks.items()}
    speed = product_speed(sample_specs[0])
    trial = fmean(training_seconds(spec, rows, tokens, speed) for spec in sample_specs)
    return {"trial": trial, "search": min(trial * (trials or math.inf), study.search.time or math.inf)}


def _lengths(data: TaskData, spec: ModelSpec, find: Find) -> dict[str, Any]:
    tokenizer = load_tokenizer(find(spec.recipe.encoder).tokenizer_json)
    limit = spec.recipe.max_length

    def sides(examples: pd.DataFrame) -> list[Sequences]:
        return tokenizer.sequences(tokenizer.tokenise(examples, limit), spec.recipe.pairs, limit)

    def truncated(examples: pd.DataFrame) -> int:
        doubtful = sides(examples[~tokenizer.surely_fits(examples, limit)])
        return int((doubtful[0].truncated | doubtful[-1].truncated).sum())

    return {
        "max_length": limit,
        "mean_tokens": sum(float(side.tokens.lengths.mean()) for side in sides(data.sample)),
        "truncated": {"train": truncated(data.train), "dev": truncated(data.dev)},
    }
