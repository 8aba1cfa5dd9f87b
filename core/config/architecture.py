"""An encoder's shape, on which a recipe's defaults, limits and costs depend."""

import json
from abc import abstractmethod
from typing import ClassVar

from tunesemble.core.config.schema import Section


class Architecture(Section):
    """What every encoder has. Each backbone has a subclass, with what it needs to rebuild the encoder."""

    # The packages that its backbone adds to an export's requirements.
    requirements: ClassVar[tuple[str, ...]] = ()

    vocabulary: int
    width: int
    layers: int
    heads: int
    inner_width: int
    max_length: int
    segments: int
    pooler: bool

    # Roughly the tokens in a training batch for each real one.
    padding: ClassVar[float] = 1.0

    @property
    @abstractmethod
    def parameters(self) -> int: ...

    @property
    @abstractmethod
    def products_per_token(self) -> int:
        """Multiplications by a weight in one forward pass."""

    @property
    def is_divisible(self) -> bool:
        """Whether its backbone can stop after any layer, and go on from there."""
        return True

    def activations_per_token(self, length: int) -> int:
        """The numbers that a backward pass needs kept, for sequences of that length."""
        return self.layers * (8 * self.width + 2 * self.inner_width + 2 * self.heads * length)


class BertArchitecture(Architecture):
    """An encoder that minBERT runs."""

    norm_epsilon: float

    @property
    def parameters(self) -> int:
        """Of the embeddings and the layers' matrices, which is nearly all."""
        return (self.vocabulary + self.max_length) * self.width + self.products_per_token

    @property
    def products_per_token(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.inner_width)


class TransformersArchitecture(Architecture):
    """An encoder that transformers runs."""

    requirements: ClassVar[tuple[str, ...]] = ("transformers",)

    # Its config.json, so that an export needs nothing from the hub.
    config: str
    all_parameters: int
    linear_parameters: int

    padding: ClassVar[float] = 1.7

    @property
    def parameters(self) -> int:
        return self.all_parameters

    @property
    def products_per_token(self) -> int:
        return self.linear_parameters

    @property
    def is_divisible(self) -> bool:
        return json.loads(self.config)["model_type"] == "mpnet"

    def activations_per_token(self, length: int) -> int:
        """Twice minBERT's, since norms stay in float32 and dropout keeps a mask for each use."""
        return 2 * super().activations_per_token(length)
