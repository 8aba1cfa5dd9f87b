"""CUDA graphs of a batch's forward and backward passes, whose kernels take longer to launch than to run.

Each task and shape has a graph, which is trusted once its first replays have matched the eager passes.
Surgery and the optimiser are a few large operations, and stay outside.
"""

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tunesemble.core.training.learner import Batch

SWITCH = "TUNESEMBLE_CUDA_GRAPHS"
# The second is on other data than was captured, and so finds a value that the graph has frozen.
CHECKED_REPLAYS = 2
# As a share of the gradient's norm. Some kernels add up in no fixed order.
TOLERANCE = 0.01

# (work, the generator that it draws from) -> (what repeats its kernels, where they leave its result)
Capture = Callable[[Callable[[], Tensor], torch.Generator], tuple[Callable[[], None], Tensor]]


class CudaCapture:
    """Its graphs share their memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(
        self, work: Callable[[], Tensor], generator: torch.Generator
    ) -> tuple[Callable[[], None], Tensor]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        graph.register_generator_state(generator)
        gc.disable()  # Freeing an earlier trial's graph would spoil this one.
        # A capture begins by resetting the generator's tensors, which replays in the queue have yet to read.
        self.stream.wait_stream(main := torch.cuda.current_stream(self.stream.device))
        try:
            # Not torch.cuda.graph, which empties the allocator's cache each time.
            with torch.cuda.stream(self.stream):
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    return graph.replay, work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
            main.wait_stream(self.stream)


def default_capture(device: torch.device) -> Capture | None:
    return CudaCapture(device) if device.type == "cuda" and os.environ.get(SWITCH) == "1" else None


@dataclass
class _Graph:
    inputs: list[Tensor]
    launch: Callable[[], None]
    loss: Tensor
    checks_left: int = CHECKED_REPLAYS

    def replay(self, batch: Batch) -> Tensor:
        torch._foreach_copy_(self.inputs, list(_tensors(batch)))
        self.launch()
        return self.loss.clone()


class Graphs:
    """Stands in for `compute`, which returns a batch's loss and changes nothing but `gradient`."""

    def __init__(
        self,
        compute: Callable[[Batch], Tensor],
        gradient: Tensor,
        generator: torch.Generator,
        capture: Capture,
    ) -> None:
        self.compute, self.gradient, self.generator, self.capture = compute, gradient, generator, capture
        self.graphs: dict[object, _Graph] = {}
        self.failed = False

    def __call__(self, batch: Batch) -> Tensor:
        if self.failed:
            return self.compute(batch)
        key = (batch.task, *(tensor.shape for tensor in _tensors(batch)))
        if key in self.graphs and not self.graphs[key].checks_left:
            return self.graphs[key].replay(batch)
        return self._checked(key, batch)

    def _checked(self, key: object, batch: Batch) -> Tensor:
        """Leaves the eager result, whatever the graph gives."""
        before = self.generator.get_state()
        loss = self.compute(batch)
        expected, after = self.gradient.clone(), self.generator.get_state()
        try:
            if key not in self.graphs:
                static = _cloned(batch)
                captured = self.capture(lambda: self.compute(static), self.generator)
                self.graphs[key] = _Graph(list(_tensors(static)), *captured)
            self.generator.set_state(before)
            self.gradient.fill_(torch.nan)
            self.graphs[key].replay(batch)
            if (norm := expected.norm()).isfinite():  # An overflow in float16 proves nothing.
                if not self.gradient.sub_(expected).norm() <= TOLERANCE * norm:
                    raise RuntimeError("a replay gave another gradient than the eager pass")
                self.graphs[key].checks_left -= 1
        except RuntimeError as error:
            self.failed = True
            self.graphs.clear()
            reason = str(error).partition("\n")[0]
            warnings.warn(f"Training goes on without CUDA graphs, more slowly: {reason}", stacklevel=1)
        self.gradient.copy_(expected)
        self.generator.set_state(after)
        return loss


def _parts(value: Any) -> dict[str, Any]:
    """Fields that are no arguments are caches, which a graph must fill for itself."""
    return {f.name: getattr(value, f.name) for f in fields(value) if f.init} if is_dataclass(value) else {}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for part in _parts(value).values():
        yield from _tensors(part)


def _cloned(value: Any) -> Any:
    if parts := _parts(value):
        return replace(value, **{name: _cloned(part) for name, part in parts.items()})
    return value.clone() if isinstance(value, Tensor) else value
