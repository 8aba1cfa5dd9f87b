"""The process that talks to Ray for `launch`. A search's results reach it through the study folder."""

import json
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from unittest.mock import DEFAULT, patch

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.search.cluster.autoscaler import until_nodes_are_gone
from tunesemble.search.cluster.gpu_stage import run_stage
from tunesemble.search.cluster.joining import encoder_sources, join_cluster, place_on_cluster
from tunesemble.search.cluster.nodes import UNUSABLE_GPUS, gpu_memories, live_nodes
from tunesemble.search.cluster.notes import Note, Stage, Verdict
from tunesemble.search.cluster.placement import Node, largest_batches, place
from tunesemble.search.cluster_use import cluster_address
from tunesemble.search.space import Space
from tunesemble.search.tune.launch import NOTES, RAY_STARTING, VERDICT, end_session
from tunesemble.search.tune.local_ray import REAL_HOME, prepare_worker, private_home
from tunesemble.search.tune.tuning import run_tune

# `ray.init` has no option to leave out the autoscaler, the log forwarder and the dashboard's server. A search
# on one machine uses none of them, and each is a Python process that imports Ray.
UNUSED_SERVICES: dict[str, Any] = dict.fromkeys(
    ["start_monitor", "start_log_monitor", "start_api_server"], DEFAULT
)


def _has_apple_gpu() -> bool:
    """Ray does not know this one. Elsewhere the seconds that importing torch takes are spared."""
    if sys.platform != "darwin":
        return False
    from tunesemble.core.hardware import best_device

    return best_device().type == "mps"


@contextmanager
def _starting(scratch: Path) -> Iterator[None]:
    """If this process ends inside the block, its parent tries again."""
    (scratch / RAY_STARTING).touch()
    try:
        yield
    except Exception as error:  # Ray raises the base class itself.
        raise RunError(str(error).strip().partition("\n")[0] or repr(error)) from None
    (scratch / RAY_STARTING).unlink()


def _start_local_ray(scratch: Path) -> Node:
    apple = _has_apple_gpu()
    with (
        _starting(scratch),
        private_home(scratch / "home") as real_home,
        # With `create`, a Ray that has renamed one of them only starts more slowly.
        patch.multiple("ray._private.node.Node", create=True, **UNUSED_SERVICES),
    ):
        # Not through `runtime_env`, with which each worker would start Python and import Ray twice.
        os.environ[WORKER_PROCESS_SETUP_HOOK_ENV_VAR] = f"{prepare_worker.__module__}.prepare_worker"
        os.environ[REAL_HOME] = real_home
        ray.init(
            address="local",
            num_gpus=1 if apple else None,
            include_dashboard=False,
            object_store_memory=80 * 2**20,  # The least allowed. All data goes through the study folder.
            _temp_dir=str(scratch),
        )
        [node] = live_nodes()
    if apple or not node.gpus:
        return node
    # Ray also counts cards that this build of torch is unable to use.
    if not (cards := gpu_memories()):
        _tell(scratch, Note(text=UNUSABLE_GPUS))
    return replace(node, gpus=min(node.gpus, len(cards)), gpu_memory=min(cards, default=None))


def drive(folder: StudyFolder, budget_end: float, scratch: Path, local: Node | None) -> None:
    """On the `local` Ray, or else on the cluster."""
    space, tell = Space.of_folder(folder), partial(_tell, scratch)
    if local is None:
        # An unfinished trial may be from before the study changed encoders.
        sources = encoder_sources(folder, [trial for trial in folder.trials() if not trial.outcome])
        sources |= {encoder.source for encoder in space.encoders()}
        join_cluster(str(cluster_address()), folder, sources, scratch)
        placement = place_on_cluster(folder, space, tell)
        threading.Thread(
            target=lambda: _end(
                scratch, Verdict.of(until_nodes_are_gone(placement.cpus, placement.gpus, tell))
            ),
            daemon=True,
        ).start()
    else:
        nodes = [local]
        batches = largest_batches(folder, space.sample_specs)
        placement = place(folder.study.resources, nodes, space.sample_specs, space.planned_trials(), batches)
        # Tune would otherwise start one worker after another, at some seconds each.
        os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(placement.slots)
    run_tune(folder, space, placement, local is None, budget_end, str(scratch))


def _tell(scratch: Path, note: Note) -> None:
    with (scratch / NOTES).open("a") as notes:
        notes.write(f"{note.model_dump_json()}\n")


def _end(scratch: Path, verdict: Verdict) -> None:
    (scratch / VERDICT).write_text(verdict.model_dump_json())
    # Nothing of Ray's is worth the seconds that an orderly shutdown takes.
    end_session(os.getpid())
    os._exit(0)


def _listen_to_parent(scratch: Path, orders: SimpleQueue[bytes]) -> None:
    """The parent holds our standard input open, so it closes however the parent ends."""
    # Unbuffered, since Python cannot exit while a thread holds the lock of `sys.stdin`.
    with open(0, "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            orders.put(line)
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    scratch, orders = Path(sys.argv[1]), SimpleQueue[bytes]()
    threading.Thread(target=_listen_to_parent, args=[scratch, orders], daemon=True).start()
    verdict = Verdict()
    try:
        local = None if cluster_address() else _start_local_ray(scratch)
        location, work, argument = json.loads(orders.get())
        folder = StudyFolder(location).with_plugins(trusted=True)  # The parent has run them.
        if work == "search":
            drive(folder, float(argument), scratch, local)
        else:
            stage, tell = Stage.model_validate_json(argument), partial(_tell, scratch)
            verdict = run_stage(str(cluster_address()), folder, stage, scratch, tell)
    except (InputError, RunError) as error:
        verdict = Verdict.of(error)
    _end(scratch, verdict)


if __name__ == "__main__":
    main()
