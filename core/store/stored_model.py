"""A model as files: weights and a tokenizer, in a study folder or in an export."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from safetensors.torch import load

from tunesemble.core.data.tokens import Ragged, Tokenizer, load_tokenizer
from tunesemble.core.errors import RunError
from tunesemble.core.hardware import best_device
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.model import Model
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.store.storage import Storage
from tunesemble.core.store.token_store import read_tokenizer, restore_tokenizer


@dataclass
class StoredModel:
    """The weights are read at the first prediction, and then kept."""

    spec: ModelSpec
    storage: Storage
    file: str
    sha256: str

    @classmethod
    def of_checkpoint(cls, folder: StudyFolder, checkpoint: Checkpoint) -> "StoredModel":
        spec = folder.trial(checkpoint.trial).spec
        restore_tokenizer(folder, spec)
        return cls(
            spec, folder.storage, checkpoint_file(checkpoint, "safetensors"), checkpoint.weights_sha256
        )

    def read_weights(self) -> bytes:
        try:
            data = self.storage.read(self.file)
        except FileNotFoundError:
            raise RunError(f"{self.storage.url(self.file)} is missing.") from None
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise RunError(
                f"{self.storage.url(self.file)} is damaged or was swapped: it does not match its checksum."
            )
        return data

    def read_tokenizer(self) -> bytes:
        return read_tokenizer(self.storage, self.spec.tokenizer)

    @cached_property
    def model(self) -> Model:
        return load_model(self.spec, load(self.read_weights()), best_device())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.read_tokenizer().decode())

    def predict(
        self, task: str, examples: pd.DataFrame, tokens: dict[str, list[Ragged]] | None = None
    ) -> np.ndarray:
        """`tokens` lets models that share a tokenizer share its work on these examples."""
        tokens = {} if tokens is None else tokens
        recipe, place = self.spec.recipe, self.spec.place(task)
        key = f"{self.spec.tokenizer}-{recipe.max_length}"
        if key not in tokens:
            tokens[key] = self.tokenizer.tokenise(examples, recipe.max_length)
        sides = self.tokenizer.sequences(tokens[key], recipe.pairs, recipe.max_length)
        return predict_pooled(self.model, place, pool_all(self.model, place, sides))
