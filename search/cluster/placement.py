"""What each trial asks of Ray, given what the machines have."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunesemble.core.config.study import Resources
from tunesemble.core.config.task import Task
from tunesemble.core.data.tokens import Encoded
from tunesemble.core.errors import InputError
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.token_store import read_encoded
from tunesemble.core.training.cost import (
    PROCESS_BYTES,
    LargestBatch,
    checkpoint_bytes,
    cpu_memory_need,
    gpu_memory_need,
    largest_batch,
    resume_bytes,
)

# More at once would each be proposed knowing little about the others.
MOST_AT_ONCE = 4


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    memory: float
    # Of its smallest GPU; None where Ray's GPUs are only logical or their size is unknown.
    gpu_memory: float | None = None
    id: str = ""
    address: str = ""
    # Whether Ray found real GPUs there.
    has_cards: bool = False

    def fits(self, cpus: int, gpus: float) -> bool:
        return self.cpus >= cpus and self.gpus >= gpus


@dataclass(frozen=True)
class Placement:
    cpus: int
    gpus: float
    slots: int


def describe(cpus: float, gpus: float) -> str:
    return f"{cpus:g} CPU{'s' * (cpus != 1)} and {gpus:g} GPU{'s' * (gpus != 1)}"


def shortfall(nodes: Sequence[Node], cpus: int, gpus: float) -> str | None:
    """Why no node could ever run such a trial, if so."""
    if any(node.fits(cpus, gpus) for node in nodes):
        return None
    have = "; ".join(dict.fromkeys(describe(node.cpus, node.gpus) for node in nodes))
    return f"resources: a trial needs {describe(cpus, gpus)}, but the nodes have {have}."


def largest_batches(folder: StudyFolder, specs: Sequence[ModelSpec]) -> list[LargestBatch]:
    """Of each spec, on the study's own rows. Specs that read a task alike share one reading."""
    readings: dict[object, Encoded] = {}

    def read(spec: ModelSpec, task: Task) -> Encoded:
        key = (
            task.name,
            spec.tokenizer,
            task.is_pair and spec.recipe.pairs == "cross",
            spec.recipe.max_length,
        )
        if key not in readings:
            [readings[key]] = read_encoded(folder, spec.model_copy(update={"tasks": (task,)}), "train")
        return readings[key]

    return [largest_batch(spec, [read(spec, task) for task in spec.tasks]) for spec in specs]


def place(
    wanted: Resources,
    nodes: Sequence[Node],
    specs: Sequence[ModelSpec],
    trials: int | None,
    batches: Sequence[LargestBatch] = (),
) -> Placement:
    """Raises InputError if no node could ever run a trial, since Ray would wait for ever."""
    batches = batches or [largest_batch(spec) for spec in specs]
    gpus = wanted.gpus_per_trial
    if gpus is None:
        gpus = 0.0
        if any(node.gpus for node in nodes):
            need = max(map(gpu_memory_need, specs, batches))
            gpus = max(_gpu_share(nodes, need, trials), _host_share(nodes, max(map(host_need, specs))))
    if lack := shortfall(nodes, wanted.cpus_per_trial or 1, gpus):
        raise InputError(lack)
    usable = [node for node in nodes if node.fits(wanted.cpus_per_trial or 1, gpus)]
    if gpus:
        cpus = wanted.cpus_per_trial or 1
        return Placement(cpus, gpus, sum(int(min(n.cpus // cpus, n.gpus * int(1 / gpus))) for n in usable))
    need = max(map(cpu_memory_need, specs, batches))
    smallest = min(usable, key=lambda node: node.cpus)
    at_once = max(
        1, min(MOST_AT_ONCE, -(-(trials or MOST_AT_ONCE) // len(usable)), int(smallest.memory // need))
    )
    # Ray starts as many trials as a node has cores for, so each asks for enough to keep one too many out.
    fewest = max(int(node.cpus // (max(1, node.memory // need) + 1)) + 1 for node in usable)
    cpus = wanted.cpus_per_trial or int(min(smallest.cpus, max(fewest, smallest.cpus // at_once)))
    slots = [int(node.cpus // cpus) for node in usable]
    return Placement(cpus, 0.0, sum(slots) if wanted.cpus_per_trial else sum(min(n, at_once) for n in slots))


def host_need(spec: ModelSpec) -> float:
    """The main memory, in bytes, of a trial on a GPU."""
    # CUDA's libraries double the process. The initial weights are twice a checkpoint's size, and a checkpoint
    # and a resume state are each held as tensors and as a file's bytes.
    return 2 * PROCESS_BYTES + 4 * checkpoint_bytes(spec) + 2 * resume_bytes(spec)


def _host_share(nodes: Sequence[Node], need: float) -> float:
    """The smallest share of a card at which a node's trials all fit in its main memory."""
    fitting = min(node.memory // need // node.gpus for node in nodes if node.gpus)
    return next((1 / n for n in (4, 2) if n <= fitting), 1.0)


def _gpu_share(nodes: Sequence[Node], need: float, trials: int | None) -> float:
    """Ray does not limit a fraction's memory, so trials share a card only if the largest would fit."""
    with_gpus = [node for node in nodes if node.gpus]
    fitting = min(int((node.gpu_memory or 0) // need) for node in with_gpus)
    # Ray fills one card before it starts on the next, so share only as far as every card still gets work.
    cores_each = min(int(node.cpus // node.gpus) for node in with_gpus)
    trials_each = (trials or 10**9) // int(sum(node.gpus for node in with_gpus))
    return next((1 / n for n in (4, 2) if n <= min(fitting, cores_each, trials_each)), 1.0)
