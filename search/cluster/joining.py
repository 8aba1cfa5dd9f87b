"""Joins the cluster that RAY_ADDRESS names, and makes sure that this study can run there."""

import json
import os
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import ray

from tunesemble.core.errors import InputError
from tunesemble.core.models.pretrained import Source
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.own_code import copy_code
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Trial
from tunesemble.core.store.study_encoders import StudyEncoders
from tunesemble.search.cluster.autoscaler import launchable_workers, wait_for_node
from tunesemble.search.cluster.nodes import check_nodes, live_nodes
from tunesemble.search.cluster.notes import JOB_CONFIG, Note, Tell
from tunesemble.search.cluster.placement import Placement, describe, largest_batches, place
from tunesemble.search.cluster.shared_encoders import share_encoders
from tunesemble.search.space import Space

# Each waiting trial can bring a node, but is proposed before the running ones have been heard.
WAITING_TRIALS_WHEN_AUTOSCALING = 4


def join_cluster(address: str, folder: StudyFolder, sources: set[Source], scratch: Path) -> None:
    _refuse_unusable_address(address)
    if folder.storage.is_local and "runtime_resources" in Path(folder.storage.root).parts:
        raise InputError(
            f"{folder.storage.url()} is inside the job's temporary folder, which Ray deletes. "
            "Give --out a shared mount or a bucket."
        )
    environment: dict = {"env_vars": share_encoders(folder.storage, sources)}
    # Ray refuses to merge two lists of modules. A job that brings its own may well bring ours.
    if "py_modules" not in json.loads(os.environ.get(JOB_CONFIG, "{}")).get("runtime_env", {}):
        copy_code(scratch / "code")
        environment["py_modules"] = [str(scratch / "code" / "tunesemble")]
    try:
        ray.init(address=address, runtime_env=environment)
    except Exception as error:  # Ray has no one exception for a wrong token, version or address.
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None


def _refuse_unusable_address(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}. From outside a cluster use `tunesemble submit`; on one of its nodes, "
            "set RAY_ADDRESS to auto or the head's HOST:PORT; for this machine alone, unset it."
        )
    if address == "auto":
        return
    try:  # Ray would try for many minutes.
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 6379), timeout=20).close()
    except (OSError, ValueError) as error:
        raise InputError(f"RAY_ADDRESS is {address}, where no Ray head answers: {error}") from None


def encoder_sources(folder: StudyFolder, trials: list[Trial]) -> set[Source]:
    """Without any that cannot be found. Then only the work that needs it fails, and says why."""
    sources, encoders = set(), StudyEncoders(folder.storage)
    for name in {trial.spec.recipe.encoder for trial in trials if isinstance(trial.spec, ModelSpec)}:
        with suppress(InputError):
            sources.add(encoders.find(name).source)
    return sources


def place_on_cluster(folder: StudyFolder, space: Space, tell: Tell) -> Placement:
    wanted, launchable = folder.study.resources, launchable_workers()
    cpus, gpus = wanted.cpus_per_trial or 1, wanted.gpus_per_trial
    if gpus is None:
        # A head's few cores must not get the search just because the GPU workers are scaled to zero.
        gpus = float(any(has.get("GPU") for has in (*launchable, ray.cluster_resources())))
    if wait_for_node(cpus, gpus, tell) or launchable:
        os.environ.setdefault("TUNE_MAX_PENDING_TRIALS_PG", str(WAITING_TRIALS_WHEN_AUTOSCALING))
    nodes = [node for node in live_nodes() if node.fits(cpus, gpus)]
    memories = check_nodes(folder, nodes)
    nodes = [replace(node, gpu_memory=memory) for node, memory in zip(nodes, memories, strict=True)]
    batches = largest_batches(folder, space.sample_specs)
    placement = place(wanted, nodes, space.sample_specs, space.planned_trials(), batches)
    share = describe(placement.cpus, placement.gpus)
    text = (
        f"The nodes see the study folder and the encoder. A trial takes {share}; {placement.slots} fit now."
    )
    tell(Note(text=text, accepts_job=True))
    free = ray.available_resources()
    if free.get("CPU", 0) < placement.cpus or free.get("GPU", 0) < placement.gpus:
        tell(Note(text="Other work is using the cluster. The first trial waits for room."))
    return placement
