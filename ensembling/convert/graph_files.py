"""Makes a graph's weights small, and stores each under its own digest, so that equal ones share a file."""

import hashlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

from tunesemble.ensembling.convert.minbert_graph import FUSED

LEAST_VALUES = 1024  # A smaller tensor stays in its graph as it is.
# Of int8's 127. Without VNNI a CPU adds pairs of products in 16 bits, which the whole range would overflow.
LARGEST_WEIGHT = 63


def shrink(model: ModelProto, int8: bool) -> ModelProto:
    """Matrices become int8 if asked. Other weights become float16 where that loses nothing."""
    graph, users, casts = model.graph, defaultdict(list), []
    for node in graph.node:
        for name in node.input:
            users[name].append(node)
    tables, matrices = set(), set()
    for tensor in list(graph.initializer):
        if tensor.data_type != TensorProto.FLOAT or np.prod(tensor.dims) < LEAST_VALUES:
            continue
        name, value = tensor.name, numpy_helper.to_array(tensor)
        uses = {(node.op_type, list(node.input).index(name)) for node in users[name]}
        if int8 and uses == {("MatMul", 1)} and value.ndim == 2:
            scale = np.maximum(
                abs(value).max(0) / LARGEST_WEIGHT, np.finfo(np.float32).tiny
            )  # for each output
            tensor.CopyFrom(numpy_helper.from_array(np.rint(value / scale).astype(np.int8), name))
            graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
            matrices.add(name)
        elif np.array_equal(half := value.clip(-6e4, 6e4).astype(np.float16), value):
            if uses == {("Gather", 0)}:  # Only the rows that are looked up are widened.
                tables.add(name)
            else:
                casts.append(helper.make_node("Cast", [f"{name}.half"], [name], to=TensorProto.FLOAT))
            tensor.CopyFrom(numpy_helper.from_array(half, name if name in tables else f"{name}.half"))
    nodes, small, merged = casts, {t.name for t in graph.initializer if len(t.dims) == 1}, set()
    small |= {cast.output[0] for cast in casts if cast.input[0] in small}
    for node in graph.node:
        inputs, output = list(node.input), node.output[0]
        if tables.intersection(inputs):
            node.output[0] = f"{output}.half"
            nodes += [node, helper.make_node("Cast", node.output, [output], to=TensorProto.FLOAT)]
        elif matrices.intersection(inputs):
            inputs.append(f"{inputs[1]}.scale")
            after = users[output]
            if len(after) == 1 and after[0].op_type == "Add" and (bias := small.intersection(after[0].input)):
                inputs, output = [*inputs, "", *bias], after[0].output[0]
                merged.add(output)
            nodes.append(helper.make_node("DynamicQuantizeMatMul", inputs, [output], domain=FUSED))
        elif output not in merged:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    if all(opset.domain != FUSED for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(FUSED, 1))
    return model


def store(folder: Path, data: bytes, name: str) -> str:
    """`name` has {} for the digest."""
    name = name.format(hashlib.sha256(data).hexdigest()[:16])
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)
    return name


def store_graph(folder: Path, model: ModelProto) -> tuple[str, list[str]]:
    """Its file, and those of its weights as it names them."""
    weights = set()
    for tensor in model.graph.initializer:
        if np.prod(tensor.dims) >= LEAST_VALUES and tensor.raw_data:
            name = store(folder / "graphs", tensor.raw_data, "{}.bin")
            set_external_data(tensor, name, 0, len(tensor.raw_data))
            tensor.ClearField("raw_data")
            weights.add(name)
    return store(folder, model.SerializeToString(), "graphs/{}.onnx"), sorted(weights)
