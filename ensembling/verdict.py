"""Whether any combiner's out-of-fold lead is large enough to unseat the default."""

from typing import NamedTuple

import numpy as np

from tunesemble.core.intervals import ROUNDING, paired_jackknife
from tunesemble.ensembling.combine.combiners import DEFAULT
from tunesemble.ensembling.combine.sample import Sample


class Verdict(NamedTuple):
    winner: str
    reason: str


def judge(
    sample: Sample, predictions: dict[str, np.ndarray], rows: np.ndarray | slice = slice(None)
) -> Verdict:
    """The winner's out-of-fold lead on `rows` is furthest beyond one paired standard error."""
    default, labels, groups = predictions[DEFAULT][rows], sample.labels[rows], sample.groups[rows]
    score = sample.metric.score(default, labels)
    least_lead = ROUNDING * (abs(score) or 1)
    leads, errors = {DEFAULT: 0.0}, {DEFAULT: 0.0}
    for name, challenger in predictions.items():
        if sample.metric.sign * (sample.metric.score(challenger[rows], labels) - score) > least_lead:
            leads[name], errors[name], _ = paired_jackknife(
                sample.metric.name, challenger[rows], default, labels, groups
            )

    winner = max(leads, key=lambda name: leads[name] - errors[name])
    if leads[winner] - errors[winner] > least_lead:
        lead = f"{winner} beat {DEFAULT} by {leads[winner]:.2g} out of fold"
        return Verdict(winner, f"{lead}, more than one paired standard error ({errors[winner]:.2g}).")
    if (leader := max(leads, key=lambda name: leads[name])) != DEFAULT:
        lead = f"{leader} led by only {leads[leader]:.2g}, within one paired standard error"
        return Verdict(DEFAULT, f"{DEFAULT} is the default, and {lead} ({errors[leader]:.2g}).")
    return Verdict(DEFAULT, f"{DEFAULT} is the default, and nothing scored better out of fold.")


def judged_out_of_fold(sample: Sample, predictions: dict[str, np.ndarray], folds: np.ndarray) -> np.ndarray:
    """Each fold as predicted by the combiner that wins on the other folds.

    The winner's own score would include the luck that made it the winner among a dozen.
    """
    combined = np.empty_like(predictions[DEFAULT])
    for fold in np.unique(folds):
        held_out = folds == fold
        combined[held_out] = predictions[judge(sample, predictions, ~held_out).winner][held_out]
    return combined
