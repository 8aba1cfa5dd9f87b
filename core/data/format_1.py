"""How the first release read and split data, where that differs from today.

A study folder of format 1 keeps these rules, since its trials were trained and scored under them. Beside
what is here, only case and spacing made two texts one example, and the holdout left out unknown classes.
"""

from collections.abc import Collection, Mapping

import pandas as pd

from tunesemble.core.data.labels import MISSING_MARKS, are_numbers, class_key


def missing_marks(labels: Collection[str]) -> frozenset[str]:
    """Marks were blanks among numbers, and classes among words."""
    return MISSING_MARKS if are_numbers(set(map(class_key, labels)) - MISSING_MARKS - {""}) else frozenset()


def dev_queues(queues: Mapping[str, pd.Series], trains: Mapping[str, pd.DataFrame]) -> dict[str, pd.Series]:
    """Each task spread its own classes, and a group counted for the first class in it."""
    ordered = dict(queues)
    for name, train in trains.items():
        groups = train.sort_values(["group_hash", "label"]).drop_duplicates("group_hash")
        classes = groups.set_index("group_hash").groupby("label")["label"]
        place = (classes.cumcount() + 0.5) / classes.transform("size")
        ordered[name] = queues[name].loc[place.sort_values(kind="stable").index]
    return ordered
