"""minBERT: the one encoder behind BERT, DistilBERT, RoBERTa and XLM-RoBERTa, on packed batches."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunesemble.core.config.architecture import BertArchitecture
from tunesemble.core.data.tokens import Sequences
from tunesemble.core.models.backbone import Backbone, Branch, Role
from tunesemble.core.models.minbert.attention import attend, attend_from_first
from tunesemble.core.models.minbert.dropout import NO_DROPOUT, Dropout
from tunesemble.core.models.minbert.packing import Packed, lengths_of, pack
from tunesemble.core.models.minbert.pretrained_weights import read_encoder_weights
from tunesemble.core.models.minbert.shapes import plan_shapes
from tunesemble.core.models.pretrained import Pretrained


def empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = empty(outputs, inputs), empty(outputs)

    def forward(self, values: Tensor, gelu: bool = False) -> Tensor:
        if self.weight.is_mkldnn:
            fused, approximation = ("gelu", "none") if gelu else ("none", "")
            return torch.ops.mkldnn._linear_pointwise(
                values, self.weight, self.bias, fused, [], approximation
            )
        output = F.linear(values, self.weight, self.bias)
        return F.gelu(output) if gelu else output

    def prepack(self, rows: int) -> None:
        """For prediction on a CPU: lays the weight out once as oneDNN otherwise does at every product.

        These two operators are what torch.compile emits. Torch has no public call for either.
        """
        self.weight = nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(self.weight, rows), False)


class Norm(nn.Module):
    def __init__(self, architecture: BertArchitecture) -> None:
        super().__init__()
        self.weight, self.bias = empty(architecture.width), empty(architecture.width)
        self.epsilon = architecture.norm_epsilon

    def forward(self, values: Tensor) -> Tensor:
        return F.layer_norm(values, self.weight.shape, self.weight, self.bias, self.epsilon)


class Layer(nn.Module):
    def __init__(self, architecture: BertArchitecture, number: int) -> None:
        super().__init__()
        width = architecture.width
        self.heads, self.number = architecture.heads, number
        self.qkv = Dense(width, 3 * width)
        self.attention_out = Dense(width, width)
        self.attention_norm = Norm(architecture)
        self.expand = Dense(width, architecture.inner_width)
        self.contract = Dense(architecture.inner_width, width)
        self.output_norm = Norm(architecture)

    def forward(
        self, hidden: Tensor, packed: Packed, dropout: Dropout, branch: Branch | None, first_only: bool
    ) -> Tensor:
        def narrow(values: Tensor) -> Tensor:
            return values.index_select(0, packed.starts[:-1]) if first_only else values

        site, qkv = 1 + 3 * self.number, self.qkv
        # The shortcut gives each sequence a whole row, and a fixed width is that of a trial's longest.
        if first_only and not packed.fixed_shape:
            context = attend_from_first(hidden, qkv.weight, qkv.bias, packed, self.heads, dropout, site)
        else:
            context = narrow(attend(qkv(hidden), packed, self.heads, dropout, site))
        attended = self.attention_norm(dropout.add(narrow(hidden), self.attention_out(context), site + 1))
        output = dropout.add(attended, self.contract(self.expand(attended, gelu=True)), site + 2)
        if branch is not None:
            output = output + narrow(branch(self.number, hidden))
        return self.output_norm(output)


class Encoder(Backbone[Packed]):
    capturable = True

    def __init__(self, architecture: BertArchitecture, with_pooler: bool) -> None:
        super().__init__()
        width = architecture.width
        self.segment_count, self.with_pooler = architecture.segments, with_pooler
        self.words = empty(architecture.vocabulary, width)
        self.positions = empty(architecture.max_length, width)
        if architecture.segments > 1:
            self.segments = empty(architecture.segments, width)
        self.embedding_norm = Norm(architecture)
        self.layers = nn.ModuleList(Layer(architecture, number) for number in range(architecture.layers))
        if with_pooler:
            self.pooler = Dense(width, width)

    def roles(self) -> dict[str, Role]:
        layers = len(self.layers)
        roles: dict[nn.Parameter, Role] = {}
        for number, layer in enumerate(self.layers):
            role = Role(layers - number, in_encoder=True, runs_in_half=True)
            roles |= dict.fromkeys(layer.parameters(), role)
        if self.with_pooler:
            roles |= dict.fromkeys(self.pooler.parameters(), Role(in_encoder=True))
        embedding = Role(layers + 1, in_encoder=True, is_embedding=True)
        return {name: roles.get(parameter, embedding) for name, parameter in self.named_parameters()}

    def read_pretrained(self, pretrained: Pretrained) -> dict[str, Tensor]:
        return read_encoder_weights(pretrained, [name for name, _ in self.named_parameters()])

    def collate(
        self, sides: Sequence[Sequences], rows: np.ndarray, device: torch.device, share_rows: bool = True
    ) -> Packed:
        return pack(sides, rows, device, share_rows)

    def fixed_collator(
        self, sides: Sequence[Sequences], batches: np.ndarray, device: torch.device
    ) -> Callable[[np.ndarray], Packed]:
        shapes = plan_shapes(lengths_of(sides, batches))
        return lambda rows: pack(sides, rows, device, shapes=shapes)

    def prepack(self, rows: int) -> None:
        last = self.layers[-1].qkv  # `attend_from_first` reads this weight itself.
        for module in self.layers.modules():
            if isinstance(module, Dense) and module is not last:
                module.prepack(rows)

    def embed(self, packed: Packed) -> Tensor:
        """[tokens, width] in float32, so that a small perturbation survives until the first norm."""
        # A sparse gradient spares the CPU a table of zeros at every step.
        embedded = F.embedding(packed.ids, self.words, sparse=self.words.is_cpu)
        # Not index_select, whose gradient CUDA adds up in no fixed order.
        embedded = embedded + F.embedding(packed.positions, self.positions)
        if self.segment_count > 1:
            one_hot = packed.segments[:, None] == torch.arange(self.segment_count, device=embedded.device)
            embedded = torch.addmm(embedded, one_hot.float(), self.segments)
        return embedded

    def _enter(self, values: Tensor, start: int, dropout: Dropout) -> Tensor:
        if start:
            return values
        return dropout(self.embedding_norm(values).to(next(self.layers.parameters()).dtype), 0)

    def lower(self, values: Tensor, packed: Packed, start: int, stop: int) -> Tensor:
        hidden = self._enter(values, start, NO_DROPOUT)
        for layer in islice(self.layers, start, stop):
            hidden = layer(hidden, packed, NO_DROPOUT, None, False)
        return hidden

    def forward(
        self,
        values: Tensor,
        packed: Packed,
        dropout: Dropout = NO_DROPOUT,
        branch: Branch | None = None,
        first_only: bool = False,
        start: int = 0,
    ) -> Tensor:
        """The last hidden states, [tokens, width]; or only that of each sequence's first token."""
        hidden = self._enter(values, start, dropout)
        if first_only and start == len(self.layers):
            return hidden.index_select(0, packed.starts[:-1])
        for number, layer in islice(enumerate(self.layers, 1), start, None):
            hidden = layer(hidden, packed, dropout, branch, first_only and number == len(self.layers))
        return hidden

    def pool(
        self,
        pooling: str,
        values: Tensor,
        packed: Packed,
        dropout: Dropout,
        branch: Branch | None,
        start: int = 0,
    ) -> Tensor:
        """One float32 vector for each sequence."""
        hidden = self(values, packed, dropout, branch, pooling != "mean", start).float()
        if pooling == "mean":
            tokens = torch.arange(len(hidden), device=hidden.device)
            return F.embedding_bag(tokens, hidden, packed.starts, mode="mean")[:-1]
        return torch.tanh(self.pooler(hidden)) if pooling == "pooler" else hidden
