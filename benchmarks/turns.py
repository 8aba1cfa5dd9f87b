"""Contenders that each have a process, so that a peak of memory is their own.

They take turns, and rotate who goes first, so that a change in the machine's speed falls on all alike.
"""

import platform
import resource
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch

from tunesemble.core.hardware import best_device

_contender: Any  # Of this worker process.


class Timed(NamedTuple):
    result: Any
    wall: float
    cpu: float


def device_name() -> str:
    device = best_device()
    return torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} {device.type}"


def _create(build: Callable[[], Any]) -> None:
    global _contender
    _contender = build()


def _now() -> float:
    if best_device().type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def _call(method: str, *arguments: Any) -> Timed:
    wall, cpu = _now(), time.process_time()
    result = getattr(_contender, method)(*arguments)
    return Timed(result, _now() - wall, time.process_time() - cpu)


def _peak_bytes() -> int:
    if best_device().type == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Contenders:
    def __init__(self, processes: dict[str, ProcessPoolExecutor]) -> None:
        self.processes = processes
        self.order = deque(processes)

    def in_turn(self, method: str, *arguments: Any) -> dict[str, Timed]:
        timed = {name: self.processes[name].submit(_call, method, *arguments).result() for name in self.order}
        self.order.rotate(-1)
        return {name: timed[name] for name in self.processes}

    def at_once(self, method: str, count: int | None = None) -> Timed:
        """Of the first `count`: the sum of the results, and the time until the last has ended."""
        started = time.perf_counter()
        calls = [each.submit(_call, method) for each in [*self.processes.values()][:count]]
        results, _, cpu = zip(*(call.result() for call in calls), strict=True)
        return Timed(sum(results), time.perf_counter() - started, sum(cpu))

    def peak_bytes(self) -> dict[str, int]:
        return {name: each.submit(_peak_bytes).result() for name, each in self.processes.items()}


@contextmanager
def started(builders: Mapping[str, Callable[[], Any]], together: bool = False) -> Iterator[Contenders]:
    """Each builder makes the object whose methods are then timed; one after another, unless `together`."""
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in builders
        }
        calls = (processes[name].submit(_create, build) for name, build in builders.items())
        for call in list(calls) if together else calls:
            call.result()
        yield Contenders(processes)
