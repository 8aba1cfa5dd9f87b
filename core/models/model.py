"""The multitask model: one encoder, and an adapter and a head for each task."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tunesemble.core.config.architecture import BertArchitecture
from tunesemble.core.config.exported import Member
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.task import Task
from tunesemble.core.models.adapters import ADAPTERS, Adapter
from tunesemble.core.models.backbone import Backbone, Collated, Role
from tunesemble.core.models.heads import Head, build_head
from tunesemble.core.models.minbert.dropout import NO_DROPOUT, Dropout
from tunesemble.core.models.minbert.encoder import Dense, Encoder
from tunesemble.core.models.pretrained import Pretrained
from tunesemble.core.models.spec import ModelSpec

# The name of `Backbone.words` among a model's weights.
WORDS = "encoder.words"


class Model(nn.Module):
    """Tasks are addressed by their place in `spec.tasks`."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        recipe, architecture = spec.recipe, spec.architecture
        self.spec = spec
        self.encoder = _backbone(spec)
        self.poolings = [spec.pooling(task) for task in spec.tasks]
        adapter = ADAPTERS[recipe.adapter]
        self.adapters = nn.ModuleList(adapter(architecture, recipe.adapter_size or 0) for _ in spec.tasks)
        self.heads = _heads(spec)
        # Of every parameter, in the order of `named_parameters`.
        self.roles = {f"encoder.{name}": role for name, role in self.encoder.roles().items()}
        self.roles |= {name: adapter.role for name, _ in self.adapters.named_parameters("adapters")}
        self.roles |= {name: Role() for name, _ in self.heads.named_parameters("heads")}

    def head(self, task: int) -> Head:
        return self.heads[task]  # type: ignore[return-value]

    def frozen_depth(self, name: str) -> int | None:
        """The layer of a parameter that is never trained, counted from 1; the embeddings are 0."""
        role, spec = self.roles[name], self.spec
        depth = spec.architecture.layers + 1 - role.depth
        is_frozen = spec.recipe.frozen or (spec.recipe.frozen_layers and depth <= spec.frozen_layers)
        return depth if role.in_encoder and is_frozen else None

    def pool(
        self,
        task: int,
        inputs: Collated,
        dropout: Dropout = NO_DROPOUT,
        values: Tensor | None = None,
        start: int = 0,
    ) -> Tensor:
        """[sequences, width]. `values` are the embeddings, or the states after `start` layers.

        Frozen layers are a fixed function, so they run without dropout.
        """
        adapter: Adapter = self.adapters[task]  # type: ignore[assignment]
        values = self.encoder.embed(inputs) if values is None else values
        if self.spec.recipe.frozen:
            dropout = NO_DROPOUT
        if dropout is not NO_DROPOUT and start < (fixed := self.spec.fixed_layers):
            values, start = self.encoder.lower(values, inputs, start, fixed), fixed
        return self.encoder.pool(self.poolings[task], values, inputs, dropout, adapter.branch(inputs), start)

    def output(self, task: int, pooled: Tensor, dropout: Dropout = NO_DROPOUT) -> Tensor:
        """From [sides, rows, width]."""
        return self.heads[task](self.adapters[task](pooled), dropout)

    def adopt(self, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> "Model":
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(False)
            value = weights[name].to(device, dtype if self.roles[name].runs_in_half else torch.float32)
            torch.utils.swap_tensors(parameter, nn.Parameter(value, requires_grad=False))
        return self.to(device)  # For buffers.


def _heads(spec: ModelSpec) -> nn.ModuleList:
    width, plugin = spec.architecture.width, spec.code.get("head")
    return nn.ModuleList(build_head(task, spec.recipe, width, plugin) for task in spec.tasks)


def _backbone(spec: ModelSpec) -> Backbone:
    with_pooler = "pooler" in map(spec.pooling, spec.tasks)
    if isinstance(spec.architecture, BertArchitecture):
        return Encoder(spec.architecture, with_pooler)
    from tunesemble.core.models.transformers_backbone import TransformersBackbone

    return TransformersBackbone(spec.architecture, with_pooler, spec.recipe.dropout)


def initial_weights(spec: ModelSpec, pretrained: Pretrained) -> dict[str, Tensor]:
    """Pretrained values where there are any, and new ones for the rest."""
    model = Model(spec)
    if member := pretrained.source.member:
        weights = _inherited_weights(model, member)
    else:
        weights = {f"encoder.{name}": v for name, v in model.encoder.read_pretrained(pretrained).items()}
    return new_weights(model) | weights


def new_weights(model: Model) -> dict[str, Tensor]:
    """BERT's own initialisation for adapters and heads. A user's layers keep what their constructors draw."""
    spec, weights = model.spec, {}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(spec.recipe.seed)
        heads = _heads(spec)
    for name, parameter in (*model.adapters.named_parameters("adapters"), *heads.named_parameters("heads")):
        if name.startswith("heads.") and not isinstance(model.get_submodule(name.rpartition(".")[0]), Dense):
            weights[name] = parameter.detach()
        else:
            # Seeded by name, so that adding an adapter does not change how the heads start.
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), spec.recipe.seed))
            scale = 0.02 if parameter.ndim > 1 else 0.0
            weights[name] = scale * torch.randn(parameter.shape, generator=generator)
    return weights


def _inherited_weights(model: Model, member: Member) -> dict[str, Tensor]:
    """An export's encoder, and each task's adapter and head where it had the same under that task's name."""
    spec, stored = model.spec, member.tensors()
    weights = {name: stored[name] for name, _ in model.encoder.named_parameters("encoder")}

    def below(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}

    def adapter(recipe: Recipe) -> tuple:
        return recipe.adapter, recipe.adapter != "none" and recipe.adapter_size

    def head_kind(task: Task, recipe: Recipe) -> tuple:
        """Without a plugin's code, which an export that is only an encoder never gets to run."""
        return recipe.head, type(build_head(task, recipe, spec.architecture.width))

    for place, task in enumerate(spec.tasks):
        old = member.place(task, spec.recipe)
        if old is None or adapter(spec.recipe) != adapter(member.recipe):
            continue
        weights |= {f"adapters.{place}.{name}": value for name, value in below(f"adapters.{old}.").items()}
        stored_head = below(f"heads.{old}.")
        if (
            head_kind(member.tasks[old], member.recipe) == head_kind(task, spec.recipe)
            and stored_head.keys() == dict(model.head(place).named_parameters()).keys()
            and spec.pooling(task) == member.poolings[task.name]
        ):
            head = model.head(place).inherit(member.tasks[old], stored_head)
            weights |= {f"heads.{place}.{name}": value for name, value in head.items()}
    return weights
