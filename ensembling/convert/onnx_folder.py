"""Writes an export's members as ONNX graphs, beside the predictor that runs them."""

import hashlib
import io
import json
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from safetensors.torch import load

from tunesemble.core.config.architecture import BertArchitecture
from tunesemble.core.config.exported import SEEN, tokenizer_file
from tunesemble.core.models.model import Model
from tunesemble.core.models.tfidf import ANALYSERS, HASHES, MOST_CHARS
from tunesemble.core.probabilities import log_odds
from tunesemble.core.store.folder import FORMAT
from tunesemble.core.store.storage import Storage
from tunesemble.core.store.stored_model import StoredModel, StoredTfidf
from tunesemble.core.store.token_store import read_tokenizer
from tunesemble.core.user_code import plugin_file
from tunesemble.ensembling.convert.bundle import predictor_source
from tunesemble.ensembling.convert.graph_files import shrink, store, store_graph
from tunesemble.ensembling.convert.minbert_graph import MinbertGraph
from tunesemble.ensembling.convert.traced import head_graph, transformers_graph
from tunesemble.ensembling.export.manifest import write_manifest
from tunesemble.ensembling.export.seen_rows import read_record
from tunesemble.ensembling.export.serving import Export

REQUIREMENTS = "numpy>=2.6\nonnxruntime>=1.32\ntokenizers>=0.23,<1\n"


def float32_model(member: StoredModel) -> Model:
    return Model(member.spec).adopt(load(member.read_weights()), torch.device("cpu"), torch.float32)


def write_onnx(export: Export, members: Mapping[str, StoredModel], folder: Path, int8: bool) -> None:
    """`members` are the export's own, or stand in for them."""
    writer, files = _Writer(folder, int8), Storage(folder)
    served = {
        name: [task for task, entry in export.manifest["tasks"].items() if name in entry["members"]]
        for name in members
    }
    for name, member in members.items():
        writer.survey(member, served[name])
    entries = {}
    for name, member in members.items():
        plans = writer.plans(member, served[name])
        entries[name] = {"tasks": plans, "sha256": hashlib.sha256(json.dumps(plans).encode()).hexdigest()}
    for plugin in export.plugins:  # For `evaluate`, since one may hold a task's metric.
        files.write(plugin_file(plugin.sha256), plugin.source)
    if checksum := export.manifest.get("files", {}).get(SEEN):
        files.write(SEEN, read_record(export.storage, SEEN, checksum).tobytes())
    files.write("predictor.py", predictor_source().encode())
    files.write("requirements.txt", REQUIREMENTS.encode())
    runtime = {"int8": int8, "weights": writer.weights, "tfidf": writer.tfidf}
    write_manifest(folder, export.manifest | {"format": FORMAT, "members": entries, "onnx": runtime})


class _Writer:
    """It holds one member in memory at a time."""

    def __init__(self, folder: Path, int8: bool) -> None:
        self.folder, self.int8 = folder, int8
        self.weights: dict[str, list[str]] = {}
        self.tfidf: dict[str, dict[str, Any]] = {}
        self.fingerprints: dict[tuple[str, str], list[bytes]] = {}
        self.sharers: Counter[tuple[str, bytes]] = Counter()

    def survey(self, member: StoredModel, tasks: list[str]) -> None:
        """Counts the members of each task that begin with the same layers."""
        if isinstance(getattr(member.spec, "architecture", None), BertArchitecture):
            weights = _arrays(float32_model(member))
            for task in tasks:
                own = self.fingerprints[member.sha256, task] = MinbertGraph(
                    member.spec, weights, task
                ).fingerprints()
                self.sharers.update((task, fingerprint) for fingerprint in own)

    def plans(self, member: StoredModel, tasks: list[str]) -> dict[str, dict[str, Any]]:
        if isinstance(member, StoredTfidf):
            return {task: {"tfidf": self._tfidf(member, task)} for task in tasks}
        spec, model = member.spec, float32_model(member)
        Storage(self.folder).write(
            tokenizer_file(spec.tokenizer), read_tokenizer(member.storage, spec.tokenizer)
        )
        return {
            task: {
                "tokenizer": tokenizer_file(spec.tokenizer),
                "pairs": spec.recipe.pairs,
                "max_length": spec.recipe.max_length,
                "encoder": [self._graph(graph, self.int8) for graph in self._encoder(member, model, task)],
                "head": self._graph(head_graph(model, spec.place(task)), False),
            }
            for task in tasks
        }

    def _encoder(self, member: StoredModel, model: Model, task: str) -> list[ModelProto]:
        """minBERT is cut wherever a member that had the same layers so far goes another way."""
        if not isinstance(member.spec.architecture, BertArchitecture):
            return [transformers_graph(model, member.spec.place(task))]
        graph = MinbertGraph(member.spec, _arrays(model), task)
        sharers = [self.sharers[task, each] for each in self.fingerprints[member.sha256, task]]
        cuts = [part for part in range(2, graph.parts) if sharers[part] < sharers[part - 1]]
        return [graph.build(start, stop) for start, stop in pairwise([0, *cuts, graph.parts])]

    def _graph(self, graph: ModelProto, int8: bool) -> str:
        file, weights = store_graph(self.folder, shrink(graph, int8))
        self.weights[file] = weights
        return file

    def _tfidf(self, member: StoredTfidf, name: str) -> str:
        """With all that is linear in `Linear.predict` folded into the weights."""
        place = member.spec.place(name)
        model, task = member.models[place], member.spec.tasks[place]
        weight, bias = model.linear.weight.T, model.linear.bias.astype(np.float64)
        if task.kind == "multilabel":
            bias += log_odds(task.shares)
        elif task.kind == "regression":
            weight, bias = weight.astype(np.float64) * task.std, bias * task.std + task.mean
        elif len(bias) == 1:
            weight, bias = np.pad(weight, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
        data, weight = io.BytesIO(), np.ascontiguousarray(weight).reshape(-1, len(model.terms), len(bias))
        np.savez(data, terms=model.terms, idf=model.idf, weight=weight, bias=bias)
        file = store(self.folder, data.getvalue(), "tfidf/{}.npz")
        self.tfidf[file] = {"kind": task.kind, "hashes": HASHES, "most_chars": MOST_CHARS, **dict(ANALYSERS)}
        return file


def _arrays(model: Model) -> dict[str, np.ndarray]:
    return {name: value.numpy() for name, value in model.named_parameters()}
