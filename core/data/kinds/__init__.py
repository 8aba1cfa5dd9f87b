"""How each kind of task reads its labels, and turns them into arrays."""

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Kind, Task
from tunesemble.core.data.kinds.base import LabelReader
from tunesemble.core.data.kinds.label_sets import LabelSets
from tunesemble.core.data.kinds.single import Classes, Numbers

READERS: dict[Kind, LabelReader] = {
    "classification": Classes(),
    "regression": Numbers(),
    "multilabel": LabelSets(),
}


def label_array(examples: pd.DataFrame, task: Task) -> np.ndarray:
    """As heads and metrics take them: class indices or scores [rows], or 0 and 1 [rows, labels]."""
    return READERS[task.kind].to_array(examples["label"], task)
