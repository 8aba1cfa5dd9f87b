"""Choose and combine models from their predictions. Importing this package does not import torch.

`fit` gives an `Ensemble` for one task, and `fit_tasks` one for each `Problem` under a shared limit.
`COMBINERS` has the ways of combining, by name.

Example:
    >>> from tunesemble.ensembling import fit
    >>> dev_predictions = [[0.6, 0.4, 0.5, 0.5], [0.1, 0.9, 0.2, 0.8]]  # two models' probability of class 1
    >>> ensemble = fit(dev_predictions, [0, 1, 0, 1], metric="accuracy")
    >>> ensemble.predict([[0.5, 0.5], [0.7, 0.2]]).tolist()
    [1, 0]
"""

from tunesemble.ensembling.combine.combiners import COMBINERS
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.fitting import Problem, fit, fit_tasks

__all__ = ["COMBINERS", "Ensemble", "Problem", "fit", "fit_tasks"]
