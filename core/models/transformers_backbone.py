"""Any encoder that transformers has, as a backbone. Only the encoders that need it import this module."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunesemble.core.config.architecture import TransformersArchitecture
from tunesemble.core.data.tokens import Ragged, Sequences, spans
from tunesemble.core.errors import InputError
from tunesemble.core.hardware import to_device
from tunesemble.core.models.backbone import WIDTH_STEP, Backbone, Branch, Collated, Role, paddings
from tunesemble.core.models.minbert.dropout import NO_DROPOUT, Dropout
from tunesemble.core.models.minbert.encoder import Dense
from tunesemble.core.models.pretrained import Pretrained, Source
from tunesemble.core.models.transformers_loading import empty_model, plain_config, pretrained_model

# For an encoder whose positions are all relative, so that it states no limit.
USUAL_MAX_LENGTH = 512
# What one more pass through the encoder costs a CPU, in tokens: it reads every weight again.
PASS_TOKENS = 96


@dataclass(frozen=True)
class Padded(Collated):
    """Sequences in groups of like length, each padded to its own width and given a pass of its own."""

    # [cells]: one group after another.
    ids: Tensor
    segments: Tensor
    mask: Tensor
    # Of each group: (sequences, width).
    shapes: list[tuple[int, int]]
    # [sequences]: where each lies among the groups' rows.
    places: Tensor


class _PrepackedLinear(Dense):
    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__(0, 0)
        for name in ("weight", "bias"):  # The bias may be None.
            self.register_parameter(name, getattr(linear, name))
        self.prepack(rows)

    def forward(self, values: Tensor, gelu: bool = False) -> Tensor:
        return super().forward(values.to(self.weight.dtype), gelu)


class TransformersBackbone(Backbone[Padded]):
    """Linear layers are held in the recipe's precision and the rest in float32; autocast joins the two."""

    def __init__(self, architecture: TransformersArchitecture, with_pooler: bool, dropout: float) -> None:
        super().__init__()
        self.architecture = architecture
        settings = json.loads(architecture.config)
        self.model = _with_dropout(settings, dropout).eval()
        if not with_pooler and getattr(self.model, "pooler", None) is not None:
            self.model.pooler = nn.Identity()  # Not every model can do without one.
        table = self.model.get_input_embeddings()
        table.padding_idx = None  # Training renumbers the ids.
        self.words = table.weight
        self.first_linear = next(name for name, role in self.roles().items() if role.runs_in_half)

    def roles(self) -> dict[str, Role]:
        layers = self.architecture.layers
        depths = {
            parameter: layers - number
            for stack in self.model.modules()
            if isinstance(stack, nn.ModuleList) and len(stack) == layers
            for number, layer in enumerate(stack)
            for parameter in layer.parameters()
            if _has_linear(layer)
        }
        roles = {}
        for name, module in self.model.named_modules():
            for parameter in module.parameters(recurse=False):
                if isinstance(module, nn.Embedding) or name.startswith("embeddings"):
                    roles[parameter] = Role(layers + 1, in_encoder=True, is_embedding=True)
                elif name.startswith("pooler"):
                    roles[parameter] = Role(in_encoder=True)
                else:  # What lies in no one layer, such as a last norm, goes with the top one.
                    half = _has_linear(module) and (parameter in depths or isinstance(module, nn.Linear))
                    roles[parameter] = Role(depths.get(parameter, 1), in_encoder=True, runs_in_half=half)
        return {name: roles[parameter] for name, parameter in self.named_parameters()}

    def read_pretrained(self, pretrained: Pretrained) -> dict[str, Tensor]:
        loaded, _ = pretrained_model(pretrained.source.folder, json.loads(self.architecture.config))
        return self.values_in(loaded)

    def values_in(self, loaded: Any) -> dict[str, Tensor]:
        """Our parameters' values in a model that transformers has loaded."""
        theirs = dict(loaded.named_parameters("model", remove_duplicate=False))
        theirs["words"] = loaded.get_input_embeddings().weight
        return {name: theirs[name].detach() for name, _ in self.named_parameters()}

    def prepack(self, rows: int) -> None:
        for name, module in list(self.named_modules()):
            if isinstance(module, nn.Linear) and module.weight.dtype == torch.bfloat16:
                self.set_submodule(name, _PrepackedLinear(module, rows))

    def collate(
        self, sides: Sequence[Sequences], rows: np.ndarray, device: torch.device, share_rows: bool = True
    ) -> Padded:
        lengths = np.concatenate([side.tokens.lengths[rows] for side in sides])
        boundaries = np.concatenate([side.boundaries[rows] for side in sides])
        options = enumerate(paddings(lengths))
        # An accelerator's time goes to launching passes, not to padding.
        _, widths = (
            min(options, key=lambda o: o[0] * PASS_TOKENS + o[1].sum())
            if device.type == "cpu"
            else next(options)
        )
        widths = np.minimum(widths, self.architecture.max_length)
        order = np.argsort(widths, kind="stable")
        places = np.argsort(order)
        cells = spans((np.cumsum(widths[order]) - widths[order])[places], lengths)
        arrays = np.zeros((3, widths.sum()), np.int64)
        arrays[0, cells] = np.concatenate(
            [s.tokens.ids[spans(s.tokens.starts[rows], s.tokens.lengths[rows])] for s in sides]
        )
        arrays[1, cells] = spans(np.zeros_like(lengths), lengths) >= np.repeat(boundaries, lengths)
        arrays[2, cells] = 1
        ids, segments, mask = to_device(arrays, device)
        shapes = [(int(count), int(width)) for width, count in zip(*np.unique_counts(widths), strict=True)]
        return Padded(ids, segments, mask, shapes, to_device(places, device))

    def embed(self, inputs: Padded) -> Tensor:
        """[cells, size of a word]. The model adds positions and segments itself."""
        table = self.model.get_input_embeddings()  # Some scale what they look up.
        table.sparse = self.words.is_cpu  # This spares the CPU a table of zeros at every step.
        return table(inputs.ids) * inputs.mask[..., None]

    def lower(self, values: Tensor, inputs: Padded, start: int, stop: int) -> Tensor:
        with self._running(NO_DROPOUT, values.device):
            groups = _groups(values, inputs)
            return torch.cat([self._layers(own, mask, start, stop).flatten(0, 1) for own, _, mask in groups])

    def pool(
        self,
        pooling: str,
        values: Tensor,
        inputs: Padded,
        dropout: Dropout,
        branch: Branch | None,
        start: int = 0,
    ) -> Tensor:
        with self._running(dropout, values.device):
            pooled = [self.pool_group(pooling, *group, start) for group in _groups(values, inputs)]
        return torch.cat(pooled).index_select(0, inputs.places)

    @contextmanager
    def _running(self, dropout: Dropout, device: torch.device) -> Iterator[None]:
        dtype, drops = self.get_parameter(self.first_linear).dtype, dropout is not NO_DROPOUT
        if self.model.training != drops:
            self.model.train(drops)
        with (
            _seeded(dropout.start, device) if drops else nullcontext(),
            torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext(),
        ):
            yield

    def pool_group(
        self, pooling: str, values: Tensor, segments: Tensor, mask: Tensor, start: int = 0
    ) -> Tensor:
        if start:
            hidden = self._layers(values, mask, start, self.architecture.layers)
            if pooling == "pooler":
                return self.model.pooler(hidden).float()
        else:
            extra = {"token_type_ids": segments} if self.architecture.segments > 1 else {}
            output = self.model(inputs_embeds=values, attention_mask=mask, **extra)
            if pooling == "pooler":
                return output.pooler_output.float()
            hidden = output.last_hidden_state
        if pooling == "first":
            return hidden[:, 0].float()
        real = mask[..., None].bool()
        return hidden.float().where(real, 0).sum(1) / real.sum(1)

    def _layers(self, values: Tensor, mask: Tensor, start: int, stop: int) -> Tensor:
        """Some of MPNet's. transformers has no call for that, and each family runs its layers differently."""
        hidden = values if start else self.model.embeddings(inputs_embeds=values)
        bias = self.model.encoder.compute_position_bias(hidden)
        bias = bias.masked_fill(mask[:, None, None] == 0, -torch.inf)
        for layer in islice(self.model.encoder.layer, start, stop):
            hidden = layer(hidden, position_bias=bias)[0]
        return hidden


def _groups(values: Tensor, inputs: Padded) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each group's values, segments and mask, as [sequences, width, ...]."""
    sizes = [rows * width for rows, width in inputs.shapes]
    parts = (each.split(sizes) for each in (values, inputs.segments, inputs.mask))
    for shape, own, segments, mask in zip(inputs.shapes, *parts, strict=True):
        yield own.unflatten(0, shape), segments.view(shape), mask.view(shape)


def _has_linear(module: nn.Module) -> bool:
    """Also true of an attention module that holds its linear layers' biases itself, as DeBERTa's does."""
    return any(isinstance(part, nn.Linear) for part in module.modules())


def _with_dropout(settings: dict[str, Any], rate: float) -> Any:
    """An empty model with this rate wherever it was pretrained with dropout."""
    keys = [key for key in settings if "dropout" in key or key.endswith("pdrop")]
    return empty_model(settings | {key: rate for key in keys if settings[key]})


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeding each pass gives all passes of a step the same masks, and leaves no random state to resume."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        yield


def examine(source: Source, config: dict[str, Any]) -> TransformersArchitecture:
    """Loads and tries the encoder, so that one which would not work is refused before any trial."""
    model, missing = pretrained_model(source.folder, config)
    if lacking := [name for name in missing if not name.startswith(("pooler.", "decoder."))]:
        raise InputError(
            f"The encoder {source.name!r} lacks weights that a {config['model_type']!r} model has, "
            f"such as {lacking[0]}. It may be incomplete, or need code of its own, which is never run."
        )
    try:
        architecture = _describe(model, plain_config(config), has_pooler=not missing)
        fault = _fault(model, architecture)
    except Exception as error:  # Models for images or sound, say, fail in ways of their own.
        fault = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    if fault:
        raise InputError(f"{source.name!r} cannot serve as a text encoder: {fault}")
    return architecture


def _describe(model: Any, settings: dict[str, Any], has_pooler: bool) -> TransformersArchitecture:
    config, layers = model.config, model.config.num_hidden_layers
    max_length = max(getattr(config, "max_position_embeddings", 0), 0) or USUAL_MAX_LENGTH
    positions = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        max_length -= padding + 1  # As in RoBERTa, real positions start after the row for padding.
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return TransformersArchitecture(
        vocabulary=len(model.get_input_embeddings().weight),
        width=config.hidden_size,
        layers=layers,
        heads=config.num_attention_heads,
        inner_width=max((linear.out_features for linear in linears), default=config.hidden_size),
        max_length=max_length,
        segments=getattr(config, "type_vocab_size", 0),
        pooler=has_pooler and getattr(model, "pooler", None) is not None,
        # With the rates that the file leaves to defaults, so that a recipe's dropout reaches them too.
        config=json.dumps({k: v for k, v in config.to_dict().items() if "dropout" in k} | settings),
        all_parameters=sum(parameter.numel() for parameter in model.parameters()),
        linear_parameters=sum(linear.weight.numel() for linear in linears),
    )


@torch.no_grad()
def _fault(model: Any, architecture: TransformersArchitecture) -> str | None:
    # Two sequences that differ only in their last token. The first ids are often control tokens.
    last = min(architecture.vocabulary, 1000) - 1
    ids = np.tile(last - 1 - np.arange(WIDTH_STEP), (2, 1))
    ids[1, -1] = last
    expected = model(input_ids=torch.from_numpy(ids)).last_hidden_state
    if torch.equal(expected[0, 0], expected[1, 0]):
        return "it is a decoder, in which a token sees only those before it."
    backbone = TransformersBackbone(architecture, with_pooler=False, dropout=0.0)
    for name, value in backbone.values_in(model).items():
        backbone.get_parameter(name).data = value
    lengths = np.full(2, WIDTH_STEP)
    side = Sequences(Ragged(ids.ravel(), lengths), boundaries=lengths, truncated=np.zeros(2, bool))
    inputs = backbone.collate([side], np.arange(2), torch.device("cpu"))
    ours = backbone.pool("mean", backbone.embed(inputs), inputs, NO_DROPOUT, None)
    if not torch.allclose(ours, expected.mean(1), atol=1e-3 * float(expected.abs().max())):
        return "its output depends on more than its parameters and the embeddings of its tokens."
    return None
