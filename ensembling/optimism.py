"""How much a score flatters because it was the best of several: BBC-CV (Tsamardinos et al., 2018)."""

from collections.abc import Iterable

import numpy as np

from tunesemble.ensembling.combine.sample import Sample

MOST_DRAWS, FEWEST_DRAWS = 200, 30
ROW_VISITS = 100_000_000  # between those limits, draws x contenders x rows stays below this


def selection_bias(sample: Sample, contenders: Iterable[np.ndarray], winner: int) -> float:
    """Choose on a bootstrap draw, score on the rows left out, and see how far short of `winner` that falls.

    Scoring the winner on the same left-out rows cancels most of the draws' noise.
    """
    scorers = [sample.metric.scorer(sample.as_ranked(each), sample.labels) for each in contenders]
    draws = np.clip(ROW_VISITS // (len(scorers) * sample.labels.size), FEWEST_DRAWS, MOST_DRAWS)
    random, sign = np.random.default_rng(sample.seed), sample.metric.sign
    shortfalls = []
    for _ in range(draws):
        drawn = sample.resample(random)
        left_out = (drawn == 0) * 1.0
        if left_out.any():
            choice = np.argmax(sign * np.array([score(drawn) for score in scorers]))
            shortfalls.append(sign * (scorers[winner](left_out) - scorers[choice](left_out)))
    return float(np.mean(shortfalls)) if shortfalls else 0.0
