"""ONNX graphs of what only torch describes: heads, and the encoders that transformers runs."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from tunesemble.core.errors import RunError
from tunesemble.core.models.model import Model
from tunesemble.ensembling.convert.minbert_graph import OPSET

SAMPLE_ROWS = 3


class _Call(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(*inputs)


def head_graph(model: Model, place: int) -> onnx.ModelProto:
    """From pooled vectors [sides, rows, width] to predictions."""
    spec, head = model.spec, model.head(place)
    sides = 2 if spec.tasks[place].is_pair and spec.recipe.pairs != "cross" else 1
    call = _Call(
        nn.ModuleList([model.adapters[place], head]),
        lambda pooled: head.predict(model.output(place, pooled).double()),
    )
    sample = torch.ones(sides, SAMPLE_ROWS, spec.architecture.width)
    return _trace(call, {"pooled": sample}, {1: "rows"}, f"The head {type(head).__name__}")


def transformers_graph(model: Model, place: int) -> onnx.ModelProto:
    """From unpadded sequences of one length to pooled vectors."""
    backbone: Any = model.encoder
    backbone.model.set_attn_implementation("eager")

    def pool(ids: Tensor, segments: Tensor) -> Tensor:
        embedded = backbone.model.get_input_embeddings()(ids)
        return backbone.pool_group(model.poolings[place], embedded, segments, torch.ones_like(ids))

    # Of the longest length, since some models skip a window's mask for a sequence that fits inside it.
    shape = SAMPLE_ROWS, model.spec.recipe.max_length
    inputs = {"ids": torch.ones(shape, dtype=torch.int64), "segments": torch.zeros(shape, dtype=torch.int64)}
    return _trace(
        _Call(backbone, pool), inputs, {0: "rows", 1: "length"}, f"The encoder {model.spec.recipe.encoder}"
    )


def _trace(call: _Call, inputs: dict[str, Tensor], axes: dict[int, str], what: str) -> onnx.ModelProto:
    """The tracer takes a fraction of the time of torch.export. What it gets wrong, the proof catches."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"), torch.no_grad():
        file = Path(scratch, "graph.onnx")
        try:
            torch.onnx.export(
                call.eval(),
                tuple(inputs.values()),
                str(file),
                input_names=list(inputs),
                dynamic_axes=dict.fromkeys(inputs, axes),
                opset_version=OPSET,
                dynamo=False,
            )
        except Exception as error:  # A user's own layers fail in ways of their own.
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            raise RunError(f"{what} cannot be written as ONNX. {cause}") from error
        graph = onnx.load(file)
    for node in graph.graph.node:
        node.doc_string = ""  # A traceback, with this machine's paths.
    return graph
