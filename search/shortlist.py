"""The encoders that `recipe.encoder: auto` stands for, given the language, the hardware and the time."""

import math
from dataclasses import dataclass
from typing import Any

from tunesemble.core.config.recipe import AUTO
from tunesemble.core.config.study import Study
from tunesemble.core.config.training_length import suited_epochs
from tunesemble.core.data.dataset import Dataset
from tunesemble.core.models.pretrained import Find
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.starter.hints import is_foreign, mean_tokens
from tunesemble.core.store.folder import MANIFEST, StudyFolder
from tunesemble.core.store.storage import Storage
from tunesemble.core.training.cost import product_speed, training_seconds
from tunesemble.search.defaults import frozen_shares

# What a study of format 1 that names no encoder was trained with.
FORMER_DEFAULT = "google-bert/bert-base-uncased"
# What a study with no time budget is taken to have.
USUAL_SECONDS = 3600
# A larger encoder is listed if its quickest trial, with the machine to itself, takes at most this share of
# the budget; or if its heads are good and a whole trial would fit in the budget.
TRIAL_SHARE = 0.4


@dataclass(frozen=True)
class Candidate:
    name: str
    download_bytes: int
    # Its training time over that of the first on its list.
    cost: float
    # Whether its fitted heads are good by themselves, as a sentence encoder's are.
    has_good_heads: bool = True


# Cheapest first.
ENGLISH = (
    Candidate("sentence-transformers/all-MiniLM-L6-v2", 91_000_000, 1),
    Candidate("sentence-transformers/all-mpnet-base-v2", 439_000_000, 7),
    Candidate("FacebookAI/roberta-base", 502_000_000, 7, has_good_heads=False),
)
MULTILINGUAL = (
    Candidate("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 485_000_000, 1),
    Candidate("FacebookAI/xlm-roberta-base", 1_130_000_000, 3.5, has_good_heads=False),
)
CANDIDATES = {candidate.name: candidate for candidate in (*ENGLISH, *MULTILINGUAL)}


def uses_shortlist(study: Study) -> bool:
    return study.fixed.encoder == AUTO and "encoder" not in (study.space or {})


def shortlist(study: Study, dataset: Dataset, storage: Storage, find: Find, on_cluster: bool) -> list[str]:
    """Empty if the study names its encoders. One that a study has used stays on its list.

    A cluster's hardware is unknown until trials run, so there the search alone decides what can finish.
    """
    if not uses_shortlist(study):
        return []
    manifest = storage.read_json(MANIFEST) if storage.exists(MANIFEST) else {}
    if "encoder" not in study.recipe and (
        manifest.get("format") == 1 or manifest.get("encoders") == [FORMER_DEFAULT]
    ):
        return [FORMER_DEFAULT]
    known = (
        {trial.spec.recipe.encoder for trial in StudyFolder(storage.url()).trials()} if manifest else set()
    )
    first, *larger = MULTILINGUAL if any(map(is_foreign, dataset.tasks.values())) else ENGLISH
    if study.search.is_ablation:  # It compares recipes, so all have one encoder.
        return [first.name]
    whole, quickest = (0.0, 0.0) if on_cluster else _trial_seconds(study, dataset, first.name, find)
    budget = study.search.time or USUAL_SECONDS

    def fits(each: Candidate) -> bool:
        return each.cost * min(quickest / TRIAL_SHARE, whole if each.has_good_heads else math.inf) <= budget

    return [first.name, *(each.name for each in larger if each.name in known or fits(each))]


def needs_fine_tuning(encoder: str) -> bool:
    return encoder in CANDIDATES and not CANDIDATES[encoder].has_good_heads


def _trial_seconds(study: Study, dataset: Dataset, encoder: str, find: Find) -> tuple[float, float]:
    """Of the default recipe: as it is, and with as many layers frozen as a time budget may freeze."""
    rows = {name: len(data.train) for name, data in dataset.tasks.items()}
    values = {"encoder": encoder, "epochs": study.recipe.get("epochs", suited_epochs(study.fixed, rows))}
    shares = frozen_shares(study, [find(encoder).architecture]) if study.search.time else []
    whole, quickest = (
        ModelSpec.of(study.fixed.with_values(values | more), dataset.definitions, find)
        for more in ({}, {"frozen_layers": shares[-1]} if shares else {})
    )
    tokens = {name: min(mean_tokens(data), whole.recipe.max_length) for name, data in dataset.tasks.items()}
    speed = product_speed(whole)
    return training_seconds(whole, rows, tokens, speed), training_seconds(quickest, rows, tokens, speed)


def describe_shortlist(names: list[str]) -> list[dict[str, Any]]:
    """For `check`: each encoder's size, and whether it has yet to be downloaded."""
    from huggingface_hub import try_to_load_from_cache

    def is_at_hand(name: str) -> bool:
        return isinstance(try_to_load_from_cache(name, "model.safetensors"), str)

    return [
        {"name": name, "bytes": CANDIDATES[name].download_bytes, "to_download": not is_at_hand(name)}
        for name in names
        if name in CANDIDATES
    ]
