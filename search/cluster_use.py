"""Whether this command has a cluster, and whether the work after a search goes to one of its GPUs."""

import os

from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Trial


def cluster_address() -> str | None:
    """Ray sets it in every job."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def trains_on_cluster_gpus(folder: StudyFolder, trials: list[Trial]) -> bool:
    address, wanted = cluster_address(), folder.study.resources.gpus_per_trial
    if not address or "://" in address:  # A URL is the dashboard's, for `submit` from outside.
        return False
    if wanted is not None:
        return wanted > 0
    return any(checkpoint.device != "cpu" for trial in trials for checkpoint in trial.checkpoints)
