"""Small per-task additions to the shared encoder."""

import torch.nn.functional as F
from torch import Tensor, nn

from tunesemble.core.config.architecture import Architecture
from tunesemble.core.config.recipe_rules import PAL_HEADS
from tunesemble.core.models.backbone import Branch, Collated, Role
from tunesemble.core.models.minbert.attention import attend
from tunesemble.core.models.minbert.dropout import NO_DROPOUT
from tunesemble.core.models.minbert.encoder import Dense
from tunesemble.core.models.minbert.packing import Packed


class Adapter(nn.Module):
    """The base class adds nothing."""

    role = Role()

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__()

    def branch(self, inputs: Collated) -> Branch | None:
        """What to add inside the encoder's layers."""
        return None

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled


class Bottleneck(Adapter):
    """Down, ReLU and back, between the pooled vector and the head."""

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(architecture, size)
        self.down = Dense(architecture.width, size)
        self.up = Dense(size, architecture.width)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.up(F.relu(self.down(pooled)))


class ProjectedAttention(Adapter):
    """Stickland and Murray's PAL: gelu(V_D attention(V_E h)), with V_E and V_D shared by all layers."""

    role = Role(runs_in_half=True)

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(architecture, size)
        self.encode = Dense(architecture.width, size)
        self.qkv = nn.ModuleList(Dense(size, 3 * size) for _ in range(architecture.layers))
        self.decode = Dense(size, architecture.width)

    def branch(self, inputs: Collated) -> Branch:
        assert isinstance(inputs, Packed)  # Recipes refuse PALs on any other encoder than minBERT.

        def term(layer: int, hidden: Tensor) -> Tensor:
            qkv = self.qkv[layer](self.encode(hidden))
            return F.gelu(self.decode(attend(qkv, inputs, PAL_HEADS, NO_DROPOUT, 0)))

        return term


ADAPTERS: dict[str, type[Adapter]] = {"none": Adapter, "bottleneck": Bottleneck, "pal": ProjectedAttention}
