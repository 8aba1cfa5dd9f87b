"""A model as files: weights and a tokenizer, in a study folder or in an export."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load as load_arrays
from safetensors.torch import load

from tunesemble.core.data.tokens import Tokenizer, load_tokenizer
from tunesemble.core.errors import RunError
from tunesemble.core.hardware import best_device
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.model import Model
from tunesemble.core.models.spec import AnySpec, ModelSpec, TfidfSpec
from tunesemble.core.models.tfidf import Tfidf
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.store.storage import Storage
from tunesemble.core.store.token_store import read_tokenizer, restore_tokenizer
from tunesemble.core.texts import Texts


@dataclass
class StoredModel[S: AnySpec](ABC):
    """The weights are read at the first prediction, and then kept."""

    spec: S
    storage: Storage
    file: str
    sha256: str

    @staticmethod
    def of(spec: AnySpec, storage: Storage, file: str, sha256: str) -> "StoredModel":
        if isinstance(spec, TfidfSpec):
            return StoredTfidf(spec, storage, file, sha256)
        return StoredEncoder(spec, storage, file, sha256)

    @staticmethod
    def of_checkpoint(folder: StudyFolder, checkpoint: Checkpoint) -> "StoredModel":
        spec = folder.trial(checkpoint.trial).spec
        if isinstance(spec, ModelSpec):
            restore_tokenizer(folder, spec)
        return StoredModel.of(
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

    @abstractmethod
    def load(self, device: torch.device) -> None:
        """Reads the files now, for that device. Otherwise the first prediction does, for the best one."""

    @abstractmethod
    def predict(
        self, task: str, examples: Texts, shared: dict[Any, Any] | None = None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """For those rows, or all. Models keep in `shared` the work on these examples that others can use."""


class StoredTfidf(StoredModel[TfidfSpec]):
    @cached_property
    def models(self) -> list[Tfidf]:
        arrays = load_arrays(self.read_weights())
        return [Tfidf.from_arrays(arrays, str(place)) for place in range(len(self.spec.tasks))]

    def load(self, device: torch.device) -> None:
        _ = self.models

    def predict(
        self, task: str, examples: Texts, shared: dict[Any, Any] | None = None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        place = self.spec.place(task)
        examples = pd.DataFrame(examples)
        return self.models[place].predict(
            examples if rows is None else examples.iloc[rows], self.spec.tasks[place]
        )


class StoredEncoder(StoredModel[ModelSpec]):
    def load(self, device: torch.device) -> None:
        self.model = load_model(self.spec, load(self.read_weights()), device)
        _ = self.tokenizer

    @cached_property
    def model(self) -> Model:
        return load_model(self.spec, load(self.read_weights()), best_device())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(read_tokenizer(self.storage, self.spec.tokenizer).decode())

    def predict(
        self, task: str, examples: Texts, shared: dict[Any, Any] | None = None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        tokens = {} if shared is None else shared
        recipe, place = self.spec.recipe, self.spec.place(task)
        key = f"{self.spec.tokenizer}-{recipe.max_length}"
        if key not in tokens:
            tokens[key] = self.tokenizer.tokenise(examples, recipe.max_length)
        texts = tokens[key] if rows is None else [text.take(rows) for text in tokens[key]]
        sides = self.tokenizer.sequences(texts, recipe.pairs, recipe.max_length)
        return predict_pooled(self.model, place, pool_all(self.model, place, sides))
