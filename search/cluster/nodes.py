"""What Ray's live nodes have, and whether each can take part in this study."""

from importlib.util import find_spec
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.models.pretrained import locate
from tunesemble.core.store.folder import StudyFolder
from tunesemble.search.cluster.placement import Node
from tunesemble.search.cluster.shared_encoders import fetch_encoders

# Long enough for a node to download a large encoder.
CHECK_SECONDS = 900
UNUSABLE_GPUS = (
    "This build of torch cannot use the GPUs: it needs a newer driver, or has no kernels for them. "
    "Install a build that suits them."
)


def live_nodes() -> list[Node]:
    return [_node(entry) for entry in ray.nodes() if entry["Alive"]]


def _node(entry: dict[str, Any]) -> Node:
    has = entry["Resources"]
    return Node(
        cpus=has.get("CPU", 0),
        gpus=has.get("GPU", 0),
        memory=has.get("memory", 0),  # Unlike the kernel's figure, this respects a container's limit.
        id=entry["NodeID"],
        address=entry["NodeManagerAddress"],
        has_cards=any(key.startswith("accelerator_type:") for key in has),
    )


def gpu_memories() -> list[int]:
    """Of the cards that this build of torch can use."""
    import torch

    from tunesemble.core.hardware import usable_cards

    return [torch.cuda.get_device_properties(card).total_memory for card in usable_cards()]


def open_on_this_node(location: str, study_id: str | None = None) -> StudyFolder:
    """The folder, with the encoders ready. Raises InputError, naming the node, if either is out of reach."""
    node = f"The node {ray.util.get_node_ip_address()}"
    try:
        folder = StudyFolder(location)
        if study_id not in (None, folder.manifest["id"]):
            raise InputError("it has another study at that path.")
    except Exception as error:  # Each file system's client has exceptions of its own.
        raise InputError(
            f"{node} cannot see the study folder {location}: {str(error).rstrip('.')}. Give --out a mount "
            "that all nodes share, or a bucket for which all of them have credentials."
        ) from None
    try:
        for name in fetch_encoders():
            locate(name)
    except Exception as error:
        raise InputError(f"{node} cannot get the encoder from {location}: {error}") from None
    try:
        return folder.with_plugins(trusted=True)  # The command that started this search has run them.
    except (InputError, RunError) as error:
        raise InputError(f"{node} cannot run the study's {error}") from None


def _check_this_node(location: str, study_id: str, node: Node) -> int | None:
    """Returns the memory of the node's smallest GPU."""
    folder = open_on_this_node(location, study_id)
    storage = folder.storage
    storage.write(f".write-check-{node.id}", b"\n")
    storage.remove(f".write-check-{node.id}")
    if find_spec("torch") is None:
        raise ModuleNotFoundError("No module named 'torch'")
    if not (node.gpus and node.has_cards) or folder.study.resources.gpus_per_trial == 0:
        return None
    if not (memories := gpu_memories()):
        raise RuntimeError(f"{UNUSABLE_GPUS} Or set resources.gpus_per_trial to 0.")
    return min(memories)


def check_nodes(folder: StudyFolder, nodes: list[Node]) -> list[int | None]:
    """Raises InputError unless trials can run on all. Returns the memory of each one's smallest GPU."""
    # A process that has touched CUDA cannot be held to one card later, so it must not become a worker.
    check = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_check_this_node)
    answers = [
        check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(
            folder.storage.url(), folder.manifest["id"], node
        )
        for node in nodes
    ]
    return [_answer(node, answer) for node, answer in zip(nodes, answers, strict=True)]


def _answer(node: Node, answer: Any) -> int | None:
    try:
        return ray.get(answer, timeout=CHECK_SECONDS)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, InputError):
            raise cause from None
        entry = next(entry for entry in ray.nodes() if entry["NodeID"] == node.id)
        if not entry["Alive"]:  # Nodes come and go; that is no reason to give up.
            return None
        reason = (str(cause).strip() or repr(cause)).splitlines()[-1]
        raise InputError(f"The node {entry['NodeManagerAddress']} cannot run trials: {reason}") from None
