"""A converted folder's members, run by onnxruntime.

An encoder is a chain of graphs from token ids to pooled vectors, and then a graph for the head. Files are
named by their content, so what members have in common is stored, loaded and computed once.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from tunesemble.core.data.tokens import Sequences, Tokenizer
from tunesemble.core.errors import InputError, RunError
from tunesemble.core.texts import Texts, text_columns
from tunesemble.ensembling.standalone.tfidf import TfidfModel

RUN_TOKENS = 512  # so that a run's values stay in the cache
MOST_KEPT_BYTES = 2**28  # of shared states, for one chunk; the rest are computed again


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read once, at the import.
    import onnxruntime

    return onnxruntime


class Runtime:
    """Each file is checked and loaded at its first use."""

    def __init__(self, manifest: dict[str, Any], read: Callable[[str], bytes], threads: int | None) -> None:
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise InputError(f"threads must be a whole number above 0, not {threads!r}.")
        self.manifest, self._read, self._asked_threads = manifest, read, threads
        self.threads = threads or getattr(os, "process_cpu_count", os.cpu_count)() or 1
        self.session = cache(self._session)
        self.tokenizer = cache(lambda file: Tokenizer(self.read(file).decode()))
        self.tfidf = cache(lambda file: TfidfModel(self.read(file), manifest["onnx"]["tfidf"][file]))
        self.members = {
            name: OnnxMember(self, entry["sha256"], entry["tasks"])
            for name, entry in manifest["members"].items()
        }
        self.uses = Counter(
            (task, graph)
            for member in self.members.values()
            for task, plan in member.plans.items()
            for graph in plan.get("encoder", ())
        )

    def __reduce__(self) -> tuple:
        """Sessions cannot be sent to another process, so it makes its own."""
        return Runtime, (self.manifest, self._read, self._asked_threads)

    def read(self, file: str) -> bytes:
        try:
            data = self._read(file)
        except FileNotFoundError:
            data = b""
        if hashlib.sha256(data).hexdigest() != self.manifest["files"][file]:
            raise RunError(f"{file} is missing or damaged. Restore it, or convert the export again.")
        return data

    def _session(self, graph: str, threads: int) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # Each graph has threads of its own, which must not spin while the next one runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # Hardly two runs have one shape.
        names = self.manifest["onnx"]["weights"][graph]
        data = [self.read(f"graphs/{name}") for name in names]
        options.add_external_initializers_from_files_in_memory(names, data, list(map(len, data)))
        session = onnxruntime.InferenceSession(self.read(graph), options, ["CPUExecutionProvider"])
        inputs = [each.name for each in session.get_inputs()]
        return lambda values: session.run(None, {name: values[name] for name in inputs})[0]


@dataclass(frozen=True)
class OnnxMember:
    runtime: Runtime
    sha256: str
    plans: dict[str, dict[str, Any]]  # by task

    def predict(
        self, task: str, examples: Texts, shared: dict[Any, Any] | None = None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        plan, shared = self.plans[task], {} if shared is None else shared
        rows = np.arange(len(text_columns(examples)[0])) if rows is None else rows
        if "tfidf" in plan:
            return self.runtime.tfidf(plan["tfidf"]).predict(examples, rows)
        reading = plan["tokenizer"], plan["pairs"], plan["max_length"]
        if reading not in shared:
            tokenizer = self.runtime.tokenizer(plan["tokenizer"])
            shared[reading] = tokenizer.sequences(
                tokenizer.tokenise(examples, plan["max_length"]), *reading[1:]
            )
        pooled = [
            self._pool(task, side, rows, shared, (reading, number))
            for number, side in enumerate(shared[reading])
        ]
        return self.runtime.session(plan["head"], 1)({"pooled": np.stack(pooled)})

    def _pool(
        self, task: str, side: Sequences, rows: np.ndarray, shared: dict[Any, Any], key: tuple
    ) -> np.ndarray:
        """[rows, width]. Only sequences of one length run together, so nothing is padded."""
        runtime, graphs = self.runtime, self.plans[task]["encoder"]
        lengths, batches = side.tokens.lengths[rows], []
        for length in sorted(set(lengths.tolist()), reverse=True):
            alike = np.flatnonzero(lengths == length)
            # int8 takes its scale from all of a run's values, so there a sequence runs alone.
            size = 1 if runtime.manifest["onnx"]["int8"] else max(1, RUN_TOKENS // length)
            batches += [alike[start : start + size] for start in range(0, len(alike), size)]
        # Threads gain most by taking a batch each, if there are enough to go round.
        side_by_side = runtime.threads > 1 and len(batches) >= 2 * runtime.threads
        steps = [
            (
                runtime.session(graph, 1 if side_by_side else runtime.threads),
                shared.setdefault((key, *graphs[: place + 1]), {}) if runtime.uses[task, graph] > 1 else None,
            )
            for place, graph in enumerate(graphs)
        ]
        run, groups = partial(_run_steps, steps, side, shared), [rows[batch] for batch in batches]
        if side_by_side:
            with ThreadPoolExecutor(runtime.threads) as pool:
                made = list(pool.map(run, groups))
        else:
            made = list(map(run, groups))
        return np.concatenate(made)[np.concatenate(batches).argsort()]


def _run_steps(steps: list[tuple], side: Sequences, shared: dict[Any, Any], rows: np.ndarray) -> np.ndarray:
    """A step is a graph, and its outputs by row if another member has the same chain up to there."""
    positions, numbers = np.arange(side.tokens.lengths[rows[0]]), rows.tolist()
    values = {
        "ids": side.tokens.ids[side.tokens.starts[rows, None] + positions].astype(np.int64),
        "segments": (positions >= side.boundaries[rows, None]).astype(np.int64),
    }
    for run, kept in steps:
        if kept and all(row in kept for row in numbers):
            values["hidden"] = np.stack([kept[row] for row in numbers])
            continue
        values["hidden"] = run(values)
        if kept is not None and (used := shared.get("kept_bytes", 0)) < MOST_KEPT_BYTES:
            shared["kept_bytes"] = used + values["hidden"].nbytes
            kept.update(zip(numbers, values["hidden"], strict=True))
    return values["hidden"]
