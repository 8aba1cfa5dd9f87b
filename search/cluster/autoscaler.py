"""Waiting for a node that does not exist yet: always aloud, and only while one may come."""

import json
import os
import time
from pathlib import Path

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get
from ruamel.yaml import YAML

from tunesemble.core.errors import InputError, RunError
from tunesemble.search.cluster.nodes import live_nodes
from tunesemble.search.cluster.notes import NODE_STARTING, Note, Tell
from tunesemble.search.cluster.placement import describe, shortfall

# An autoscaler looks at the demand every five seconds.
PATIENCE_SECONDS = 20
LONGEST_WAIT_SECONDS = 1800


def launchable_workers() -> list[dict[str, float]]:
    """The resources of each kind of worker. Only a head started by `ray up` knows them in advance."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = YAML(typ="safe").load(path) if path.is_file() else {}
    return [
        kind.get("resources", {})
        for name, kind in config.get("available_node_types", {}).items()
        if kind.get("max_workers", name != config.get("head_node_type"))
    ]


def is_launching() -> bool:
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    # The older autoscaler, which KubeRay may still run, reports elsewhere.
    older = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report", {})
    return any(
        (
            status.pending_launches,
            status.pending_nodes,
            older.get("pending_launches"),
            older.get("pending_nodes"),
        )
    )


def wait_for_node(cpus: int, gpus: float, tell: Tell) -> bool:
    """Returns once a live node is large enough, saying whether an autoscaler had to start it."""
    if not shortfall(live_nodes(), cpus, gpus):
        return False
    patience = _patience()
    tell(
        Note(text=f"No node has {describe(cpus, gpus)}. Waiting up to {patience:g} s for one to be started.")
    )
    demand = ray.util.placement_group([{"CPU": cpus, "GPU": gpus}])
    started = time.time()
    launched = False
    try:
        while lack := shortfall(live_nodes(), cpus, gpus):
            if not launched and (launched := is_launching()):
                tell(NODE_STARTING)
            if time.time() > started + max(patience, LONGEST_WAIT_SECONDS):
                raise RunError(f"{lack} None came up in time; `ray status` on the head says why.")
            # A launch that failed, as for lack of spot capacity, is tried again after a pause.
            if not launched and time.time() > started + patience:
                raise InputError(f"{lack} No autoscaler is starting a node that has more.")
            time.sleep(1)
    finally:
        ray.util.remove_placement_group(demand)
    return launched


def _patience() -> float:
    given = os.environ.get("TUNESEMBLE_NODE_WAIT", PATIENCE_SECONDS)
    try:
        return float(given)
    except ValueError:
        raise InputError(f"TUNESEMBLE_NODE_WAIT must be a number of seconds, not {given!r}.") from None


def until_nodes_are_gone(cpus: int, gpus: float, tell: Tell) -> RunError:
    """Blocks while a search has a node to run on, or may hope for one. Tune itself would wait for ever."""
    lost, known = None, {node.id: node for node in live_nodes()}
    while True:
        nodes = {node.id: node for node in live_nodes()}
        for key in known.keys() ^ nodes.keys():
            change = "joined" if key in nodes else "left"
            tell(Note(text=f"The node {(known | nodes)[key].address} has {change}."))
        known, lack = nodes, shortfall(list(nodes.values()), cpus, gpus)
        if lack and not lost:
            tell(Note(text=f"No node has {describe(cpus, gpus)} any more. Waiting for one to join."))
        lost = (lost or time.time()) if lack else None
        if lost and time.time() > lost + LONGEST_WAIT_SECONDS:
            return RunError(f"{lack} None has joined in time. Run again to resume.")
        time.sleep(5)
