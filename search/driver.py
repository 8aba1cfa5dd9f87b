"""The process that runs Ray Tune for `launch`. It talks to its parent only through the study folder."""

import json
import os
import sys
import threading
from pathlib import Path

import psutil
import ray

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.folder import StudyFolder
from tunesemble.core.processes import end_descendants
from tunesemble.search.launch import VERDICT
from tunesemble.search.local_ray import private_home
from tunesemble.search.placement import Node, place
from tunesemble.search.space import Space
from tunesemble.search.tuning import run_tune


def _start_local_ray(scratch: Path) -> list[Node]:
    import torch

    from tunesemble.core.hardware import best_device

    memory = psutil.virtual_memory().available
    cards = [
        torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())
    ]
    # Ray does not know Apple's GPU, and counts NVIDIA cards that this build of torch may be unable to use.
    gpus = len(cards) or int(best_device().type == "mps")
    with private_home(scratch / "home") as real_home:
        ray.init(
            address="local",
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=80 * 2**20,  # The least allowed. All data goes through the study folder.
            runtime_env={"env_vars": {"HOME": real_home}},
            _temp_dir=str(scratch),
        )
    return [Node(ray.cluster_resources()["CPU"], gpus, memory, min(cards, default=None))]


def drive(location: str, budget_end: float, scratch: Path) -> None:
    folder = StudyFolder(location)
    space = Space(folder.study, folder.tasks)
    nodes = _start_local_ray(scratch)
    placement = place(folder.study.resources, nodes, space.specimens, space.planned_trials())
    run_tune(folder, space, placement, False, budget_end, str(scratch))


def _end_with_parent() -> None:
    """The parent holds our standard input open, so it closes however the parent ends."""
    while os.read(0, 1):
        pass
    end_descendants(psutil.Process())
    os._exit(1)


def main() -> None:
    location, budget_end, scratch = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    verdict = {}
    try:
        drive(location, budget_end, scratch)
    except (InputError, RunError) as error:
        verdict = {"input" if isinstance(error, InputError) else "run": str(error)}
    (scratch / VERDICT).write_text(json.dumps(verdict))
    # Nothing of Ray's is worth the seconds that an orderly shutdown takes.
    end_descendants(psutil.Process())
    os._exit(0)


if __name__ == "__main__":
    main()
