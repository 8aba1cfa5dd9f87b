"""An order of groups in which any first part holds its share of every class of every task."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd


def stratified_places(trains: Mapping[str, pd.DataFrame], last: Collection[int]) -> pd.Series:
    """A place from 0 to 1 for each `group_hash`. The groups in `last` come at the end.

    This is iterative stratification, on places instead of fixed shares: the rarest class spreads its groups
    evenly, and each commoner class fills the gaps with those of its own that are left.
    """
    classes = {
        (len(groups), name, label): np.sort(groups)
        for name, rows in trains.items()
        for label, groups in rows.groupby("label")["group_hash"].unique().items()
    }
    hashes = pd.Index(np.unique(np.concatenate([np.empty(0, np.uint64), *classes.values()])))
    places = np.where(hashes.isin(last), 1.0, np.nan)
    for key in sorted(classes):
        members = hashes.get_indexer(classes[key])
        count, is_free = len(members), np.isnan(places[members])
        # Each placed group takes the slot that it falls in, or else the next that is empty.
        slots = np.sort((places[members[~is_free]] * count).astype(np.intp))
        rank = np.arange(len(slots))
        taken = np.minimum(np.maximum.accumulate(slots - rank), count - len(slots)) + rank
        places[members[is_free]] = (np.setdiff1d(np.arange(count), taken, assume_unique=True) + 0.5) / count
        first = members[places[members].argmin()]
        if 1 / count <= places[first] < 1:  # rarer classes placed all its groups, and none of them early
            places[first] = 0.5 / count
    return pd.Series(places, hashes)
