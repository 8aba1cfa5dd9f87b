"""A Ray actor that runs one trial after another."""

import gc
from typing import Any

import ray
import torch
from ray import tune

from tunesemble.core.folder import StudyFolder
from tunesemble.core.hardware import best_device
from tunesemble.core.storage import StorageError
from tunesemble.core.trial import run_trial


class Worker(tune.Trainable):
    """A step is one checkpoint, stored before Tune hears of it. Tune's own checkpoints are unused."""

    def setup(self, config: dict[str, Any]) -> None:
        torch.set_num_threads(config["cpus"])
        # A trial that was given no GPU may still see all of them.
        device = best_device() if ray.get_gpu_ids() else torch.device("cpu")
        self.checkpoints = run_trial(
            StudyFolder(config["folder"]), config["number"], device, config["deadline"]
        )

    def step(self) -> dict[str, Any]:
        try:
            return {"done": next(self.checkpoints, None) is None}
        except StorageError as error:
            return {"done": True, "storage_error": str(error)}

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.checkpoints.close()
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        self.setup(config)
        return True
