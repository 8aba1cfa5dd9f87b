"""Watching torch's operations: to count them, to add up live memory, and to replay them as a graph would."""

import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.training import make_spec, train_data
from tunesemble.core.data.tokens import Ragged, Sequences
from tunesemble.core.models.model import Model
from tunesemble.core.training.trainer import Trainer

META = torch.device("meta")
BERT_BASE = {"vocabulary": 30522, "width": 768, "layers": 12, "heads": 12, "inner_width": 3072}
MINILM = {"vocabulary": 30522, "width": 384, "layers": 6, "heads": 12, "inner_width": 1536}


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Watch(TorchDispatchMode):
    """Counts the operations that are no views, those that mix devices, and the bytes on `device`."""

    def __init__(self, device=META):
        super().__init__()
        self.device, self.counts, self.mixed, self.live, self.peak = device, Counter(), [], {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and operation.__name__ != "_unsafe_view.default":
            self.counts[operation.__name__] += 1
        # A single number on the host is passed by value.
        if len({tensor.device for tensor in tensors_in((args, kwargs)) if tensor.ndim}) > 1:
            self.mixed.append(operation.__name__)
        for tensor in tensors_in(result):
            if tensor.device == self.device and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                if id(storage) not in self.live:
                    self.live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


class Trace(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, with all Python values as they were."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value was read back during capture")
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            new = operation(*args, **kwargs)
            for place, value in zip(tensors_in(result), tensors_in(new), strict=True):
                if place is not value:
                    place.copy_(value)


def traced(work, generator):
    """A capture for devices that have no graphs."""
    with Trace() as trace:
        result = work()
    return trace.replay, result


def never_replayed(work, generator):
    raise AssertionError


def fixed_shape_trainer(spec, initial, data, device):
    """Set up as for graphs, but running each pass eagerly."""
    trainer = Trainer(spec, initial, data, device, never_replayed)
    trainer.compute = trainer.compute.compute
    return trainer


def large_spec(encoder, values, shape=BERT_BASE, max_length=64):
    spec = make_spec(encoder, {"precision": "bfloat16", "batch_size": 32} | values)
    architecture = spec.architecture.model_copy(update=shape | {"max_length": 512})
    recipe = spec.recipe.with_values({"max_length": max_length})
    return spec.model_copy(update={"architecture": architecture, "recipe": recipe})


def longest_data(spec):
    """Every sequence reaches `max_length`, and every word is used."""
    data = []
    for split in train_data(spec):
        labels = np.resize(split.labels, 1024)
        lengths = np.full(len(labels), spec.recipe.max_length)
        ids = np.arange(lengths.sum()) % spec.architecture.vocabulary
        side = Sequences(Ragged(ids, lengths), lengths, np.zeros(len(labels), bool))
        data.append(replace(split, sides=[side] * len(split.sides), labels=labels))
    return data


def meta_trainer(spec, data, monkeypatch):
    """It has shapes and no values, so reading one back raises."""
    with torch.device(META):
        initial = {name: value.detach() for name, value in Model(spec).named_parameters()}
    generator = torch.Generator()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "Generator", lambda device: generator)
        return fixed_shape_trainer(spec, initial, data, META)
