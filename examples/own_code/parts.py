"""A metric, a head and a regulariser for study.yaml. docs/plugins.md has the rules for each."""

from torch import nn

from tunesemble.plugins import (
    ClassHead,
    Metric,
    Regulariser,
    register_head,
    register_metric,
    register_regulariser,
)


def f2(probabilities, labels, weights):
    """Like F1 of class 1, but a miss costs four times as much as a false alarm."""
    predicted, actual = probabilities.argmax(1) == 1, labels == 1
    most = weights @ (4 * actual + predicted)
    return 5 * (weights @ (predicted & actual)) / most if most else 0.0


register_metric(Metric.of(f2, "classification", bounds=(0, 1), threshold=True, two_classes_only=True))


@register_head("mlp", "classification", options={"hidden": 64})
class HiddenLayer(ClassHead):
    def __init__(self, task, recipe, inputs):
        super().__init__(task, recipe, inputs)
        hidden = recipe.options["hidden"]
        self.layers = nn.Sequential(
            nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, len(task.classes))
        )

    def forward(self, pooled, dropout):
        return self.layers(dropout(self.features(pooled), self.SITE))


@register_regulariser("logit_decay")
class LogitDecay(Regulariser):
    """Keeps outputs small, which works against overconfidence."""

    def penalty(self, clean):
        return self.strength * clean.output.square().mean()
