"""A checkpoint's dev predictions, stored with the keys of their rows and read back by key."""

import numpy as np
import pandas as pd

from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.store.storage import Damaged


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
    try:
        table = folder.storage.read_arrow(_file(folder, checkpoint, task))
        places = _places(table["key"].to_pandas(), keys)
        if places is None:
            raise Damaged(
                f"The predictions of {checkpoint.name} for {task!r} are not for this study's dev rows."
            )
    except Damaged as error:
        weights = folder.storage.url(checkpoint_file(checkpoint, "safetensors"))
        raise Damaged(f"{error} Delete {weights} to go on without that checkpoint.") from None
    values = np.column_stack([column.to_numpy() for column in table.drop_columns("key").columns])[places]
    return values if folder.tasks[task].classes else values[:, 0]


def _places(stored: pd.Series, keys: pd.Series) -> np.ndarray | slice | None:
    """Where each key is stored; None if one is not."""
    if stored.equals(keys):
        return slice(None)
    if not stored.is_unique:
        return None
    places = pd.Index(stored).get_indexer(keys)
    return None if (places < 0).any() else places
