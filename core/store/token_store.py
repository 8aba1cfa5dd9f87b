"""Train and dev as token ids in the study folder: made once for each tokenizer, read by every trial."""

from typing import Literal

from safetensors.numpy import load, save

from tunesemble.core.data.tokens import Encoded, Ragged, load_tokenizer
from tunesemble.core.models.pretrained import Pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder

SPLITS: tuple[Literal["train", "dev"], ...] = ("train", "dev")


def tokenizer_file(digest: str) -> str:
    return f"tokens/{digest}/tokenizer.json"


def _tokens_file(folder: StudyFolder, digest: str, task: str, split: str) -> str:
    return f"tokens/{digest}/{folder.place(task)}-{split}.safetensors"


def store_tokens(folder: StudyFolder, pretrained: Pretrained) -> None:
    digest = pretrained.tokenizer_digest
    if folder.storage.exists(tokenizer_file(digest)):
        return
    tokenizer = load_tokenizer(pretrained.tokenizer_json)
    for task in folder.tasks:
        for split in SPLITS:
            examples = folder.examples(task, split)
            arrays = {"labels": examples["label"].to_numpy()}
            for side, text in enumerate(tokenizer.tokenise(examples)):
                arrays |= {f"ids.{side}": text.ids, f"lengths.{side}": text.lengths}
            folder.storage.write(_tokens_file(folder, digest, task, split), save(arrays))
    folder.storage.write(
        tokenizer_file(digest), pretrained.tokenizer_json.encode()
    )  # Last: it is the marker.


def read_encoded(folder: StudyFolder, spec: ModelSpec, split: Literal["train", "dev"]) -> list[Encoded]:
    """For each of the model's tasks."""
    tokenizer = load_tokenizer(folder.storage.read(tokenizer_file(spec.tokenizer)).decode())
    encoded = []
    for task in spec.tasks:
        arrays = load(folder.storage.read(_tokens_file(folder, spec.tokenizer, task.name, split)))
        texts = [Ragged(arrays[f"ids.{side}"], arrays[f"lengths.{side}"]) for side in range(len(task.text))]
        encoded.append(
            Encoded(tokenizer.sequences(texts, spec.recipe.pairs, spec.recipe.max_length), arrays["labels"])
        )
    return encoded
