"""A Ray actor that runs one trial after another. The driver imports this too, and has no use for torch."""

import gc
from collections.abc import Generator
from functools import cache
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from tunesemble.core.errors import InputError
from tunesemble.core.garbage import freeze_imports
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.store.storage import StorageError
from tunesemble.search.cluster.nodes import open_on_this_node
from tunesemble.search.cluster.watchdog import end_when_cut_off

if TYPE_CHECKING:
    from tunesemble.core.training.trial import Reusable


@cache
def _reusable(device: object) -> "Reusable":
    from tunesemble.core.training.trial import Reusable

    return Reusable()


def _train(config: dict[str, Any]) -> Generator[Checkpoint, None, None]:
    import torch

    from tunesemble.core.hardware import best_device
    from tunesemble.core.training.trial import run_trial

    freeze_imports()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    torch.set_num_threads(config["cpus"])
    # A trial that was given no GPU may still see all of them.
    device = best_device() if ray.get_gpu_ids() else torch.device("cpu")
    # A node that joined late has not been checked yet.
    folder = open_on_this_node(config["folder"])
    yield from run_trial(folder, config["number"], device, config["deadline"], reusable=_reusable(device))


class Worker(tune.Trainable):
    """A step is one checkpoint, stored before Tune hears of it. Tune's own checkpoints are unused."""

    def setup(self, config: dict[str, Any]) -> None:
        end_when_cut_off()
        self.checkpoints = _train(config)

    def step(self) -> dict[str, Any]:
        try:
            return {"done": next(self.checkpoints, None) is None}
        except (StorageError, InputError) as error:
            return {"done": True, "storage_error": str(error)}

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.checkpoints.close()
        self.setup(config)
        return True
