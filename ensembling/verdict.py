"""Whether any combiner's out-of-fold lead is large enough to unseat the default."""

from typing import NamedTuple

import numpy as np

from tunesemble.core.intervals import paired_jackknife
from tunesemble.ensembling.combiners import DEFAULT
from tunesemble.ensembling.sample import Sample

# Among a dozen challengers, one often leads by a standard error through luck. The smooth loss is a steadier
# witness than the metric, so a lead that it contradicts must be one that a dozen tries rarely give.
ERRORS_IF_CONTRADICTED = 2.5
ROUNDING = 1e-9


class Verdict(NamedTuple):
    winner: str
    reason: str
    margins: np.ndarray  # the lead that each combiner needed


def judge(sample: Sample, predictions: dict[str, np.ndarray], losses: dict[str, float]) -> Verdict:
    """The winner is the combiner furthest beyond its margin. Both dicts are out of fold, by combiner."""
    default = predictions[DEFAULT]
    least_lead = ROUNDING * (abs(sample.merit(default)) or 1)
    leads, margins, wording = {}, {}, {}
    for name, challenger in predictions.items():
        leads[name], error, _ = paired_jackknife(
            sample.metric.name, challenger, default, sample.labels, sample.groups
        )
        margins[name], wording[name] = error, f"one paired standard error ({error:.2g})"
        if losses[name] > losses[DEFAULT]:
            margins[name] *= ERRORS_IF_CONTRADICTED
            wording[name] = (
                f"the {ERRORS_IF_CONTRADICTED} paired standard errors ({margins[name]:.2g}) "
                "asked of a combiner with a worse smooth loss"
            )

    winner = max(leads, key=lambda name: leads[name] - margins[name])
    leader = max(leads, key=lambda name: leads[name])
    if leads[winner] - margins[winner] > least_lead:
        reason = f"{winner} beat {DEFAULT} by {leads[winner]:.2g} out of fold, more than {wording[winner]}."
    elif leads[leader] > least_lead:
        winner = DEFAULT
        lead = f"{leader} led by only {leads[leader]:.2g}"
        reason = f"{DEFAULT} is the default, and {lead}, within {wording[leader]}."
    else:
        winner, reason = DEFAULT, f"{DEFAULT} is the default, and nothing scored better out of fold."
    return Verdict(winner, reason, np.array(list(margins.values())))
