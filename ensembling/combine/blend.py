"""A fitted combination of members' predictions."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tunesemble.core.probabilities import SMALLEST_PROBABILITY, log_odds, sigmoid, softmax

TIE_BREAK = 1e-6  # the share of a vote that is left to the probabilities, too small to outweigh a member


@dataclass(frozen=True)
class Blend:
    members: list[int]
    coefficients: list[float]
    # sum: of scores or probabilities. vote: of predicted classes. logistic: a softmax of log probabilities.
    # voted_mean: the mean probabilities, in which the class that wins the vote takes the highest.
    # For sets of labels, label_logistic: a sigmoid of log odds. label_vote: a member votes above `bias`.
    rule: Literal["sum", "vote", "voted_mean", "logistic", "label_vote", "label_logistic"] = "sum"
    bias: list[float] | None = None  # one for each class, or one for scores

    def apply(self, predictions: np.ndarray) -> np.ndarray:
        """Combine the members' share of every model's predictions."""
        return self.combine(predictions[self.members])

    def combine(self, member_predictions: np.ndarray) -> np.ndarray:
        if self.rule == "voted_mean":
            winners = replace(self, rule="vote").combine(member_predictions).argmax(1)
            return _put_first(replace(self, rule="sum").combine(member_predictions), winners)
        if self.rule == "label_vote":
            ballots = TIE_BREAK * member_predictions.astype(np.float64)
            ballots += (1 - TIE_BREAK) * (member_predictions > np.array(self.bias))
            return replace(self, rule="sum", bias=None).combine(ballots)
        # Member by member, because a matrix product rounds a row differently from one batch size to the next.
        total = np.zeros(member_predictions.shape[1:]) + (self.bias or 0.0)
        for coefficient, given in zip(self.coefficients, member_predictions, strict=True):
            total += coefficient * _TERMS[self.rule](given.astype(np.float64))
        return _LINKS[self.rule](total) if self.rule in _LINKS else total


def running_totals(blend: Blend, member_predictions: np.ndarray) -> np.ndarray:
    """What the first member gives, then the first two and so on, if they take over the others' weight."""
    weights = np.array(blend.coefficients, np.float32)[:, None, None]
    totals = (weights * _TERMS[blend.rule](member_predictions)).cumsum(0)
    totals *= weights.sum() / weights.cumsum(0)
    totals += np.float32(blend.bias or 0)
    return _LINKS[blend.rule](totals) if blend.rule in _LINKS else totals


def log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, SMALLEST_PROBABILITY))


def label_log_loss(logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Summed over flat arrays, with its gradient by each logit."""
    softplus = np.maximum(logits, 0).sum() + np.log1p(np.exp(-abs(logits))).sum()
    return float(softplus - targets @ logits), sigmoid(logits) - targets


def _put_first(probabilities: np.ndarray, winners: np.ndarray) -> np.ndarray:
    rows, likeliest = np.arange(len(winners)), probabilities.argmax(1)
    own, highest = probabilities[rows, winners], probabilities[rows, likeliest]
    probabilities[rows, likeliest], probabilities[rows, winners] = own, highest
    probabilities *= 1 - TIE_BREAK
    probabilities[rows, winners] += TIE_BREAK
    return probabilities


def _ballots(probabilities: np.ndarray) -> np.ndarray:
    ballots = TIE_BREAK * probabilities
    ballots[np.arange(len(ballots)), probabilities.argmax(1)] += 1 - TIE_BREAK
    return ballots


_TERMS = {
    "sum": lambda given: given,
    "vote": _ballots,
    "logistic": log_probabilities,
    "label_logistic": log_odds,
}
_LINKS = {"logistic": softmax, "label_logistic": sigmoid}
