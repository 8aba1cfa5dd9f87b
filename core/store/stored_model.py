"""A model as files: weights and a tokenizer, in a study folder or in an export."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load as load_arrays
from safetensors.torch import load, save
from torch import Tensor

from tunesemble.core.config.exported import frozen_digests, frozen_file
from tunesemble.core.data.tokens import Sequences, Tokenizer, load_tokenizer
from tunesemble.core.errors import RunError
from tunesemble.core.hardware import best_device
from tunesemble.core.models.frozen.files import join_weights, split_weights
from tunesemble.core.models.frozen.states import States
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.model import Model, initial_weights
from tunesemble.core.models.spec import AnySpec, ModelSpec, TfidfSpec
from tunesemble.core.models.tfidf import Tfidf
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.store.storage import Storage, StorageError
from tunesemble.core.store.study_encoders import StudyEncoders
from tunesemble.core.store.token_store import read_tokenizer, restore_tokenizer
from tunesemble.core.texts import Texts

# For one depth of one chunk. Beyond it, each model runs the frozen layers for itself.
MOST_KEPT_NUMBERS = 1 << 28


def write_weights(storage: Storage, file: str, weights: dict[str, Tensor], model: Model) -> dict[str, Any]:
    """Writes the trained tensors, after any frozen layer that is not there yet. Returns a record's fields."""
    trained, frozen = split_weights(weights, model)
    for digest, data in frozen.items():
        if not storage.exists(frozen_file(digest)):
            storage.write(frozen_file(digest), data)
    return _write(storage, file, trained) | {"frozen_bytes": {digest: len(d) for digest, d in frozen.items()}}


def write_whole(storage: Storage, file: str, weights: bytes, spec: AnySpec) -> dict[str, Any]:
    """The same, from what `read_weights` gives."""
    if isinstance(spec, ModelSpec) and (spec.recipe.frozen or spec.recipe.frozen_layers):
        return write_weights(storage, file, load(weights), Model(spec))
    return _write(storage, file, weights)


def _write(storage: Storage, file: str, data: bytes) -> dict[str, Any]:
    storage.write(file, data)
    return {"weights_sha256": hashlib.sha256(data).hexdigest(), "weights_bytes": len(data)}


def _pretrained_layers(folder: StudyFolder, spec: ModelSpec) -> dict[str, bytes]:
    initial = initial_weights(spec, StudyEncoders(folder.storage).find(spec.recipe.encoder))
    return split_weights({name: value.half() for name, value in initial.items()}, Model(spec))[1]


@dataclass
class StoredModel[S: AnySpec](ABC):
    """The weights are read at the first prediction, and then kept."""

    spec: S
    storage: Storage
    file: str
    sha256: str
    # In a study: makes the frozen layers' files again, by digest. Every trial of an encoder may need them.
    remake: Callable[[], dict[str, bytes]] | None = None
    # By task, the other members of its ensemble.
    peers: dict[str, list[AnySpec]] = field(default_factory=dict)

    @staticmethod
    def of(spec: AnySpec, storage: Storage, file: str, sha256: str) -> "StoredModel":
        if isinstance(spec, TfidfSpec):
            return StoredTfidf(spec, storage, file, sha256)
        return StoredEncoder(spec, storage, file, sha256)

    @staticmethod
    def of_checkpoint(folder: StudyFolder, checkpoint: Checkpoint) -> "StoredModel":
        spec = folder.trial(checkpoint.trial).spec
        model = StoredModel.of(
            spec, folder.storage, checkpoint_file(checkpoint, "safetensors"), checkpoint.weights_sha256
        )
        if isinstance(spec, ModelSpec):
            restore_tokenizer(folder, spec)
            model.remake = partial(_pretrained_layers, folder, spec)
        return model

    def read_files(self) -> dict[str, bytes]:
        """Its own file, and then its frozen layers', by name. Each matches its checksum."""
        own = self._read(self.file, self.sha256)
        return {self.file: own} | {frozen_file(d): self._read_frozen(d) for d in frozen_digests(own)}

    def read_weights(self) -> bytes:
        """The whole model, as one safetensors file."""
        files = [*self.read_files().values()]
        return save(join_weights(files)) if len(files) > 1 else files[0]

    def copy_to(self, storage: Storage, file: str) -> None:
        for name, data in self.read_files().items():
            if name == self.file or not storage.exists(name):
                storage.write(file if name == self.file else name, data)

    def _read(self, file: str, checksum: str) -> bytes:
        try:
            data = self.storage.read(file)
        except FileNotFoundError:
            raise RunError(f"{self.storage.url(file)} is missing.") from None
        if not (checksum and hashlib.sha256(data).hexdigest().startswith(checksum)):
            raise RunError(
                f"{self.storage.url(file)} is damaged or was swapped: it does not match its checksum."
            )
        return data

    def _read_frozen(self, digest: str) -> bytes:
        try:
            return self._read(frozen_file(digest), digest)
        except StorageError:
            raise
        except RunError:
            if not self.remake or digest not in (remade := self.remake()):
                raise
        self.storage.write(frozen_file(digest), remade[digest])
        return remade[digest]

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
        self.model = self._load(device)
        _ = self.tokenizer

    @cached_property
    def model(self) -> Model:
        return self._load(best_device())

    def _load(self, device: torch.device) -> Model:
        files = self.read_files()
        self.frozen_files = tuple(files)[1:]
        return load_model(self.spec, join_weights(files.values()), device)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(read_tokenizer(self.storage, self.spec.tokenizer).decode())

    def predict(
        self, task: str, examples: Texts, shared: dict[Any, Any] | None = None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        shared = {} if shared is None else shared
        model, recipe, place = self.model, self.spec.recipe, self.spec.place(task)
        key = f"{self.spec.tokenizer}-{recipe.max_length}"
        if key not in shared:
            shared[key] = self.tokenizer.tokenise(examples, recipe.max_length)
        sides = self.tokenizer.sequences(shared[key], recipe.pairs, recipe.max_length)
        kept = self._shared_states(task, sides, shared)
        return predict_pooled(model, place, pool_all(model, place, sides, kept, rows))

    def _shared_states(self, task: str, sides: Sequence[Sequences], shared: dict[Any, Any]) -> list[States]:
        """At each depth where a peer's fixed layers end or ours do. The layers' checksums name them."""
        spec, key = self.spec, self.spec.sharing_key(task)
        numbers = spec.architecture.width * sum(len(side.tokens.ids) for side in sides)
        if not self.frozen_files or numbers > MOST_KEPT_NUMBERS:
            return []
        alike = (
            p for p in self.peers.get(task, ()) if isinstance(p, ModelSpec) and p.sharing_key(task) == key
        )
        depths = sorted({min(spec.fixed_layers, peer.fixed_layers) for peer in alike} - {0})
        return [shared.setdefault((key, self.frozen_files[: d + 1]), States(sides, d)) for d in depths]
