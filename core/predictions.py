"""A checkpoint's dev predictions, stored with the keys of their rows and read back by key."""

import numpy as np
import pandas as pd

from tunesemble.core.errors import RunError
from tunesemble.core.folder import StudyFolder, checkpoint_file
from tunesemble.core.records import Checkpoint


def _file(folder: StudyFolder, checkpoint: Checkpoint, task: str) -> str:
    return checkpoint_file(checkpoint, f"dev-{folder.place(task)}.parquet")


def write_predictions(
    folder: StudyFolder, checkpoint: Checkpoint, task: str, keys: pd.Series, values: np.ndarray
) -> None:
    table = pd.DataFrame(values.reshape(len(keys), -1)).rename(columns=str)
    table.insert(0, "key", keys.to_numpy())
    folder.storage.write_table(_file(folder, checkpoint, task), table)


def read_predictions(folder: StudyFolder, checkpoint: Checkpoint, task: str, keys: pd.Series) -> np.ndarray:
    """In the order of `keys`: [rows, classes] or [rows]."""
    table = folder.storage.read_table(_file(folder, checkpoint, task))
    stored = table.pop("key")
    values = table.to_numpy()
    if not stored.equals(keys):
        places = pd.Index(stored).get_indexer(keys) if stored.is_unique else np.array([-1])
        if (places < 0).any():
            raise RunError(
                f"The predictions of {checkpoint.name} for {task!r} are not for this study's dev rows."
            )
        values = values[places]
    return values if folder.tasks[task].classes else values[:, 0]
