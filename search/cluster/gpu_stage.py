"""Runs a stage that follows the search, such as the export, on a worker's GPU."""

import io
import json
from contextlib import redirect_stderr, suppress
from pathlib import Path
from pkgutil import resolve_name

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.storage import StorageError
from tunesemble.search.cluster.autoscaler import wait_for_node
from tunesemble.search.cluster.joining import encoder_sources, join_cluster
from tunesemble.search.cluster.nodes import open_on_this_node
from tunesemble.search.cluster.notes import Note, Stage, Tell, Verdict
from tunesemble.search.cluster.watchdog import end_when_cut_off

ATTEMPTS = 3
# For a GPU that other work is using.
ROOM_SECONDS = 600
WATCH_SECONDS = 5


def run_stage(address: str, folder: StudyFolder, stage: Stage, scratch: Path, tell: Tell) -> Verdict:
    """The stage's result or its own error. With neither, no worker could run it, and a note says why."""
    try:
        join_cluster(address, folder, encoder_sources(folder, folder.trials()), scratch)
        for _ in range(ATTEMPTS):
            with suppress(ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError):
                if verdict := _attempt(folder, stage, tell):
                    return verdict
            tell(Note(text="The worker was lost."))
    except (InputError, RunError, ray.exceptions.RayError) as error:
        cause = getattr(error, "cause", None) or error
        tell(Note(text=(str(cause).strip() or repr(cause)).splitlines()[0]))
    tell(Note(text="Going on without a GPU, on this machine, which is slower."))
    return Verdict()


def _attempt(folder: StudyFolder, stage: Stage, tell: Tell) -> Verdict | None:
    """None if the node is lost."""
    cpus = folder.study.resources.cpus_per_trial or 1
    wait_for_node(cpus, 1, tell)
    room = ray.util.placement_group([{"CPU": cpus, "GPU": 1}])
    try:
        if not room.wait(ROOM_SECONDS):
            raise RunError(f"No GPU came free in {ROOM_SECONDS // 60} minutes.")
        tell(Note(text="This machine has no GPU, so a worker does that."))
        call = ray.remote(num_cpus=cpus, num_gpus=1, max_calls=1, max_retries=0)(_call)
        answer = call.options(scheduling_strategy=PlacementGroupSchedulingStrategy(room)).remote(
            folder.storage.url(), folder.manifest["id"], stage
        )
        while not ray.wait([answer], timeout=WATCH_SECONDS)[0]:
            if ray.util.placement_group_table(room)["state"] != "CREATED":  # Ray would wait for a new node.
                return None
        printed, verdict = ray.get(answer)
    finally:
        ray.util.remove_placement_group(room)
    for line in printed.splitlines():
        tell(Note(text=line))
    return verdict


def _call(location: str, study_id: str, stage: Stage) -> tuple[str, Verdict]:
    """Returns what the stage printed too. Raises if the fault may be this node's."""
    end_when_cut_off()
    folder = open_on_this_node(location, study_id)
    with redirect_stderr(io.StringIO()) as printed:
        try:
            verdict = Verdict(result=json.dumps(resolve_name(stage.function)(folder, *stage.arguments)))
        except StorageError:
            raise
        except (InputError, RunError) as error:
            verdict = Verdict.of(error)
    return printed.getvalue(), verdict
