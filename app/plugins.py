"""What a plugin imports. docs/plugins.md describes each name.

They are imported on first use, so that a file with only a metric does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunesemble.core.config.step_cost import StepCost as StepCost
    from tunesemble.core.metrics import Metric as Metric
    from tunesemble.core.metrics import register_metric as register_metric
    from tunesemble.core.models.heads import ClassHead as ClassHead
    from tunesemble.core.models.heads import Head as Head
    from tunesemble.core.models.heads import LabelSetHead as LabelSetHead
    from tunesemble.core.models.heads import ScoreHead as ScoreHead
    from tunesemble.core.models.heads import register_head as register_head
    from tunesemble.core.training.regularisers import Regulariser as Regulariser
    from tunesemble.core.training.regularisers import register_regulariser as register_regulariser

_HOMES = {
    "config.step_cost": ("StepCost",),
    "metrics": ("Metric", "register_metric"),
    "models.heads": ("ClassHead", "Head", "LabelSetHead", "ScoreHead", "register_head"),
    "training.regularisers": ("Regulariser", "register_regulariser"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tunesemble.core.{home}"), name)
    raise AttributeError(f"module 'tunesemble.plugins' has no attribute {name!r}")
