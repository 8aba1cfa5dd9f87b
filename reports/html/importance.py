"""Which settings explain the differences between trials, and whether that is more than luck.

A sampler moves all settings together, so one that merely came along with a good one looks good alone.
Settings therefore enter a linear model of the trials' ranks one at a time, and each is credited only with
what those already in it do not explain. Ranks keep one diverged trial from deciding everything.
"""

import numpy as np
import pandas as pd

FEWEST_TRIALS = 12
FEWEST_SPARE_TRIALS = 6  # beyond those that the model's own terms use up
MOST_LEVELS = 5  # a number with more values than this is fitted by a curve
FALSE_ALARMS = 0.05  # the chance of calling any setting clear when none matters


def importance(settings: pd.DataFrame, signed_scores: pd.Series) -> pd.DataFrame:
    """`setting`, `share` and `clear`, most important first; empty if there are too few trials.

    `settings` has a row for each trial, missing where a setting had no effect in that trial.
    """
    if len(signed_scores) < FEWEST_TRIALS:
        return pd.DataFrame(columns=["setting", "share", "clear"])
    ranks = (signed_scores.rank() - signed_scores.rank().mean()).to_numpy()
    terms = {key: _terms(values) for key, values in settings.items()}
    clear: list[str] = []

    def added_by(key: str) -> tuple[float, float]:
        return _added(ranks, [terms[other] for other in clear if other != key], terms[key])

    while chances := {key: added_by(key)[1] for key in terms if key not in clear}:
        likeliest = min(chances, key=chances.__getitem__)
        if chances[likeliest] > FALSE_ALARMS / len(terms):
            break
        clear.append(likeliest)
    rows = [(key, added_by(key)[0], key in clear) for key in terms]
    table = pd.DataFrame(rows, columns=["setting", "share", "clear"])
    return table.sort_values(["clear", "share"], ascending=False, ignore_index=True)


def _terms(values: pd.Series) -> np.ndarray:
    """[trials, terms], centred, and zero where the setting had no effect."""
    used = values.dropna()
    if pd.api.types.is_numeric_dtype(used) and used.nunique() > MOST_LEVELS:
        place = used.rank(pct=True)
        terms = pd.DataFrame({"slope": place, "bend": place**2})
    else:
        terms = pd.get_dummies(used, dtype=float)
    return (terms - terms.mean()).reindex(values.index, fill_value=0.0).to_numpy()


def _unexplained(ranks: np.ndarray, terms: list[np.ndarray]) -> tuple[float, int]:
    """The sum of squared residuals and its degrees of freedom."""
    design = np.column_stack([np.ones(len(ranks)), *terms])
    coefficients, _, rank, _ = np.linalg.lstsq(design, ranks, rcond=1e-9)
    return float(((ranks - design @ coefficients) ** 2).sum()), len(ranks) - int(rank)


def _added(ranks: np.ndarray, known: list[np.ndarray], new: np.ndarray) -> tuple[float, float]:
    """The share of variance that `new` explains beyond luck, and the chance of as much (an F test)."""
    from scipy.special import fdtrc  # slow to import, and a small study never gets here

    (before, free_before), (after, free) = _unexplained(ranks, known), _unexplained(ranks, [*known, new])
    used, total = free_before - free, float(ranks @ ranks)
    if not used or free < FEWEST_SPARE_TRIALS or before <= 1e-9 * total:
        return 0.0, 1.0
    luck = max(after, 1e-12 * total) / free
    explained = max(before - after, 0.0)
    return max(explained - used * luck, 0.0) / total, float(fdtrc(used, free, explained / used / luck))
