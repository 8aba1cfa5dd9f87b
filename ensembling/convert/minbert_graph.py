"""minBERT as ONNX graphs, built directly from onnxruntime's fused operators. No sequence is padded."""

import hashlib
from itertools import accumulate
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tunesemble.core.config.architecture import BertArchitecture
from tunesemble.core.config.recipe_rules import PAL_HEADS
from tunesemble.core.models.spec import ModelSpec

OPSET, IR_VERSION, FUSED = 20, 10, "com.microsoft"


class MinbertGraph:
    """Of one task's encoder. Its parts are numbered: 0 the embeddings, then the layers, and last pooling."""

    def __init__(self, spec: ModelSpec, weights: dict[str, np.ndarray], task: str) -> None:
        assert isinstance(spec.architecture, BertArchitecture)
        self.shape, self.weights = spec.architecture, weights
        self.pooling = spec.pooling(spec.tasks[spec.place(task)])
        self.pal = f"adapters.{spec.place(task)}" if spec.recipe.adapter == "pal" else None
        self.parts = self.shape.layers + 2
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}

    def fingerprints(self) -> list[bytes]:
        """For each part, a digest of all the work up to its end."""
        digests = (
            hashlib.sha256(self.build(n, n + 1).SerializeToString()).digest() for n in range(self.parts)
        )
        return list(accumulate(digests))

    def build(self, start: int, stop: int) -> ModelProto:
        self.nodes, self.constants = [], {}
        values = "hidden"
        for part in range(start, stop):
            if part == 0:
                values = self._embed()
            else:
                values = self._pool(values) if part == self.parts - 1 else self._layer(values, part - 1)
        if start:
            inputs = [
                helper.make_tensor_value_info(
                    "hidden", TensorProto.FLOAT, ["rows", "length", self.shape.width]
                )
            ]
        else:
            names = ["ids", "segments"] if self.shape.segments > 1 else ["ids"]
            inputs = [helper.make_tensor_value_info(n, TensorProto.INT64, ["rows", "length"]) for n in names]
        output = helper.make_tensor_value_info(values, TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "minbert", inputs, [output], list(self.constants.values()))
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(FUSED, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def _node(self, operator: str, *inputs: str, outputs: int = 1, **attributes: Any) -> Any:
        names = [f"value.{len(self.nodes)}.{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def _constant(self, name: str, value: np.ndarray | None = None) -> str:
        self.constants[name] = numpy_helper.from_array(self.weights[name] if value is None else value, name)
        return name

    def _product(self, values: str, dense: str) -> str:
        """Without the bias, which the next operator adds."""
        return self._node(
            "MatMul", values, self._constant(f"{dense}.weight", self.weights[f"{dense}.weight"].T)
        )

    def _bias(self, dense: str) -> str:
        return self._constant(f"{dense}.bias")

    def _dense(self, values: str, dense: str) -> str:
        return self._node("Add", self._product(values, dense), self._bias(dense))

    def _gelu(self, values: str, dense: str) -> str:
        return self._node("BiasGelu", self._product(values, dense), self._bias(dense), domain=FUSED)

    def _norm(self, values: str, norm: str) -> str:
        scale, epsilon = self._constant(f"{norm}.weight"), self.shape.norm_epsilon
        return self._node("LayerNormalization", values, scale, self._bias(norm), epsilon=epsilon)

    def _attend(self, values: str, qkv: str, heads: int) -> str:
        parts = self._node("Split", self._dense(values, qkv), outputs=3, axis=-1, num_outputs=3)
        return self._node("MultiHeadAttention", *parts, num_heads=heads, domain=FUSED)

    def _embed(self) -> str:
        length = self._node("Squeeze", self._node("Shape", "ids", start=1))
        zero, one = (self._constant(str(number), np.array(number, np.int64)) for number in (0, 1))
        lookups = {"positions": self._node("Range", zero, length, one)}
        lookups |= {"segments": "segments"} if self.shape.segments > 1 else {}
        values = self._node("Gather", self._constant("encoder.words"), "ids")
        for table, indices in lookups.items():
            values = self._node(
                "Add", values, self._node("Gather", self._constant(f"encoder.{table}"), indices)
            )
        return self._norm(values, "encoder.embedding_norm")

    def _layer(self, hidden: str, number: int) -> str:
        layer = f"encoder.layers.{number}"
        context = self._attend(hidden, f"{layer}.qkv", self.shape.heads)
        attended = self._node("Add", self._dense(context, f"{layer}.attention_out"), hidden)
        attended = self._norm(attended, f"{layer}.attention_norm")
        output = self._node(
            "Add", self._dense(self._gelu(attended, f"{layer}.expand"), f"{layer}.contract"), attended
        )
        if self.pal:
            context = self._attend(
                self._dense(hidden, f"{self.pal}.encode"), f"{self.pal}.qkv.{number}", PAL_HEADS
            )
            output = self._node("Add", output, self._gelu(context, f"{self.pal}.decode"))
        return self._norm(output, f"{layer}.output_norm")

    def _pool(self, hidden: str) -> str:
        if self.pooling == "mean":
            return self._node(
                "ReduceMean", hidden, self._constant("tokens", np.array([1], np.int64)), keepdims=0
            )
        first = self._node("Gather", hidden, self._constant("0", np.array(0, np.int64)), axis=1)
        return self._node("Tanh", self._dense(first, "encoder.pooler")) if self.pooling == "pooler" else first
