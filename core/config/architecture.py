"""An encoder's shape, on which some of a recipe's defaults and limits depend."""

from tunesemble.core.config.schema import Section


class Architecture(Section):
    vocabulary: int
    width: int
    layers: int
    heads: int
    inner_width: int
    max_length: int
    segments: int
    norm_epsilon: float
    pooler: bool

    @property
    def parameters(self) -> int:
        """Of the embeddings and the layers' matrices, which is nearly all."""
        per_layer = self.width * (4 * self.width + 2 * self.inner_width)
        return (self.vocabulary + self.max_length) * self.width + self.layers * per_layer
