"""The files of an export, and the member that stands for it when it is a recipe's encoder."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from tunesemble.core.config.architecture import BertArchitecture, TransformersArchitecture
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import pooling_of
from tunesemble.core.config.task import Task
from tunesemble.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

EXPORT_MANIFEST = "export.json"
SEEN = "seen.bin"
FROZEN = "frozen"
# An export proves itself on this many dev rows of each task. They are in random order, so the first will do.
PROOF_ROWS = 200


def member_file(name: str) -> str:
    return f"members/{name}.safetensors"


def frozen_file(digest: str) -> str:
    """The embeddings or one layer, for all the models that left them untrained. Its name is its checksum."""
    return f"{FROZEN}/{digest}.safetensors"


def read_metadata(data: bytes) -> dict[str, str]:
    """safetensors reads it only from a path. Its header is a length, then that much JSON."""
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__", {})


def frozen_digests(weights: bytes) -> list[str]:
    """Of the files that hold the rest of a model: its embeddings, then each frozen layer."""
    return read_metadata(weights).get(FROZEN, "").split()


def frozen_files(manifest: dict[str, Any]) -> list[str]:
    return [name for name in manifest.get("files", ()) if name.startswith(f"{FROZEN}/")]


def tokenizer_file(digest: str) -> str:
    return f"tokens/{digest}/tokenizer.json"


def export_folder(place: Path) -> Path | None:
    """A study folder stands for its export."""
    return next((each for each in (place, place / "export") if (each / EXPORT_MANIFEST).is_file()), None)


@dataclass(frozen=True)
class Member:
    folder: Path
    name: str
    sha256: str
    recipe: Recipe
    tasks: tuple[Task, ...]
    poolings: dict[str, str]
    architecture: BertArchitecture | TransformersArchitecture
    tokenizer: str
    frozen: tuple[str, ...]

    @classmethod
    def of(cls, folder: Path) -> "Member":
        """The fine-tuned member with most weight over all tasks, or failing that a frozen one."""
        manifest = json.loads((folder / EXPORT_MANIFEST).read_bytes())
        if "onnx" in manifest:
            raise InputError(
                f"{folder} is in ONNX, which cannot be trained. Name the export that it came from."
            )
        weights: Counter[str] = Counter()
        for task in manifest["tasks"].values():
            weights.update(dict(zip(task["members"], task["combiner"]["blend"]["coefficients"], strict=True)))
        specs = {name: m["spec"] for name, m in manifest["members"].items() if "architecture" in m["spec"]}
        if not specs:
            raise InputError(f"{folder} has only TF-IDF models, so it cannot be an encoder.")
        name = max(specs, key=lambda name: (not specs[name]["recipe"]["frozen"], weights[name], name))
        spec = specs[name]
        recipe, tasks = Recipe.model_validate(spec["recipe"]), tuple(map(Task.model_validate, spec["tasks"]))
        poolings = {task.name: pooling_of(task, recipe) for task in tasks} | spec.get("poolings", {})
        shape = spec["architecture"] | {"pooler": "pooler" in poolings.values()}  # It is stored only if used.
        architecture: Any = TypeAdapter(BertArchitecture | TransformersArchitecture).validate_python(shape)
        sha256 = manifest["members"][name]["sha256"]
        frozen = tuple(frozen_files(manifest))
        return cls(folder, name, sha256, recipe, tasks, poolings, architecture, spec["tokenizer"], frozen)

    @property
    def files(self) -> list[Path]:
        """All that a copy needs, to serve as an encoder."""
        names = (EXPORT_MANIFEST, SEEN, member_file(self.name), *self.frozen, tokenizer_file(self.tokenizer))
        return [self.folder / name for name in names]

    def place(self, task: Task, recipe: Recipe) -> int | None:
        """Of its task of that name, if that has the same kind of input."""
        for place, own in enumerate(self.tasks):
            if (own.name, own.is_pair) == (task.name, task.is_pair):
                return place if not task.is_pair or recipe.pairs == self.recipe.pairs else None
        return None

    def read_tokenizer(self) -> str:
        return self._read(tokenizer_file(self.tokenizer), self.tokenizer).decode()

    def read_weights(self) -> list[bytes]:
        own = self._read(member_file(self.name), self.sha256)
        return [own, *(self._read(frozen_file(digest), digest) for digest in frozen_digests(own))]

    def tensors(self) -> "dict[str, Tensor]":
        from safetensors.torch import load

        return {name: value.float() for data in self.read_weights() for name, value in load(data).items()}

    def _read(self, file: str, checksum: str) -> bytes:
        data = (self.folder / file).read_bytes()
        if not hashlib.sha256(data).hexdigest().startswith(checksum):
            raise InputError(f"{self.folder / file} is damaged: it does not match its checksum.")
        return data
