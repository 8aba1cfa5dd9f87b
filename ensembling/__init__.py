"""Choose and combine models from their predictions. Importing this package does not import torch."""

from tunesemble.ensembling.combine.combiners import COMBINERS
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.fitting import Problem, fit, fit_tasks

__all__ = ["COMBINERS", "Ensemble", "Problem", "fit", "fit_tasks"]
