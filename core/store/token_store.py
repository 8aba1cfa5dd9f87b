"""Train and dev as token ids in the study folder: made once for each tokenizer, read by every trial."""

import hashlib
from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd

from tunesemble.core.config.exported import tokenizer_file
from tunesemble.core.data.kinds import label_array
from tunesemble.core.data.tokens import Encoded, Ragged, Tokenizer, load_tokenizer
from tunesemble.core.data.weights import row_weights
from tunesemble.core.models.pretrained import Pretrained, find_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.cache import REMAKE, read_arrays, write_arrays
from tunesemble.core.store.folder import MANIFEST, StudyFolder
from tunesemble.core.store.storage import Damaged, Storage

SPLITS: tuple[Literal["train", "dev"], ...] = ("train", "dev")


def _tokens_file(folder: StudyFolder, digest: str, task: str, split: str) -> str:
    return f"tokens/{digest}/{folder.place(task)}-{split}.safetensors"


def read_tokenizer(storage: Storage, digest: str) -> bytes:
    """From a study folder or an export. Its folder's name is its checksum."""
    file = tokenizer_file(digest)
    try:
        data = storage.read(file)
        if hashlib.sha256(data).hexdigest().startswith(digest):
            return data
        fault = "is damaged: it does not match its checksum"
    except FileNotFoundError:
        fault = "is missing"
    advice = REMAKE if storage.exists(MANIFEST) else "Restore it, or export again."
    raise Damaged(f"{storage.url(file)} {fault}. {advice}")


def restore_tokenizer(folder: StudyFolder, spec: ModelSpec) -> None:
    """If it has been deleted, it is taken from the encoder again."""
    file = tokenizer_file(spec.tokenizer)
    if folder.storage.exists(file):
        return
    pretrained = find_pretrained(spec.recipe.encoder)
    if pretrained.tokenizer_digest != spec.tokenizer:
        raise Damaged(
            f"{folder.storage.url(file)} is missing, and {spec.recipe.encoder} now has another tokenizer. "
            "Copy it from the same place in an export, or delete the trials that used it."
        )
    folder.storage.write(file, pretrained.tokenizer_json.encode())


def store_tokens(folder: StudyFolder, pretrained: Pretrained) -> None:
    """Makes what is missing and checks the rest, so that damage stops the command and not each trial."""
    digest = pretrained.tokenizer_digest
    if not folder.storage.exists(tokenizer_file(digest)):
        folder.storage.write(tokenizer_file(digest), pretrained.tokenizer_json.encode())
    tokenizer = load_tokenizer(read_tokenizer(folder.storage, digest).decode())
    for task in folder.tasks:
        for split in SPLITS:
            folder.examples(task, split)  # Trials and the report read the rows themselves.
            _arrays(folder, tokenizer, digest, task, split, pretrained.architecture.max_length)


def _arrays(
    folder: StudyFolder,
    tokenizer: Tokenizer,
    digest: str,
    task: str,
    split: Literal["train", "dev"],
    max_length: int,
) -> dict[str, np.ndarray]:
    """Encoders that share a tokenizer share the file, so one that reads longer texts makes it again."""
    file = _tokens_file(folder, digest, task, split)
    stored = read_arrays(folder.storage, file)
    if stored is not None and stored.get("max_length", 0) >= max_length:
        return stored
    examples = folder.examples(task, split)
    arrays = {"labels": label_array(examples, folder.tasks[task]), "max_length": np.array([max_length])}
    for side, text in enumerate(tokenizer.tokenise(examples, max_length)):
        arrays |= {f"ids.{side}": text.ids, f"lengths.{side}": text.lengths}
    write_arrays(folder.storage, file, arrays)
    return arrays


def read_encoded(folder: StudyFolder, spec: ModelSpec, split: Literal["train", "dev"]) -> list[Encoded]:
    """For each of the model's tasks."""
    restore_tokenizer(folder, spec)
    tokenizer = load_tokenizer(read_tokenizer(folder.storage, spec.tokenizer).decode())
    encoded = []
    for task in spec.tasks:
        arrays = _arrays(folder, tokenizer, spec.tokenizer, task.name, split, spec.architecture.max_length)
        texts = [Ragged(arrays[f"ids.{side}"], arrays[f"lengths.{side}"]) for side in range(len(task.text))]
        weights = row_weights(folder.examples(task.name, split)) if task.weight else None
        encoded.append(
            Encoded(
                tokenizer.sequences(texts, spec.recipe.pairs, spec.recipe.max_length),
                arrays["labels"],
                weights=weights,
            )
        )
    return encoded


def encode(folder: StudyFolder, spec: ModelSpec, examples: Mapping[str, pd.DataFrame]) -> list[Encoded]:
    """Like `read_encoded`, for any examples of each task."""
    restore_tokenizer(folder, spec)
    tokenizer, recipe = load_tokenizer(read_tokenizer(folder.storage, spec.tokenizer).decode()), spec.recipe
    return [
        Encoded(
            tokenizer.sequences(tokenizer.tokenise(rows, recipe.max_length), recipe.pairs, recipe.max_length),
            label_array(rows, task),
            weights=row_weights(rows),
        )
        for task, rows in ((task, examples[task.name]) for task in spec.tasks)
    ]
