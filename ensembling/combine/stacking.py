"""Linear models on members' outputs, shrunk towards the weighted mean that they start from."""

import numpy as np

from tunesemble.core.probabilities import log_odds
from tunesemble.ensembling.combine.blend import Blend, label_log_loss, log_probabilities, softmax
from tunesemble.ensembling.combine.sample import Sample

# A Gaussian prior with a standard deviation of a third: a member's weight should lie in about 0 to 1.
PRIOR_PRECISION = 9.0


def stack_scores(sample: Sample, start: Blend) -> Blend:
    """Ridge regression with a free intercept."""
    outputs = sample.predictions[start.members].astype(np.float64)  # [members, rows]
    centred = outputs - outputs.mean(1, keepdims=True)
    residual = sample.labels - start.apply(sample.predictions)
    penalty = PRIOR_PRECISION * residual.var() * np.eye(len(outputs))
    change = np.linalg.lstsq(centred @ centred.T + penalty, centred @ (residual - residual.mean()))[0]
    coefficients = start.coefficients + change
    bias = sample.labels.mean() - coefficients @ outputs.mean(1)
    return Blend(start.members, coefficients.tolist(), bias=[float(bias)])


def stack_classes(sample: Sample, start: Blend) -> Blend:
    """Logistic regression on log probabilities, with one weight a member and one bias a class.

    A full class-by-class matrix for each member, as scikit-learn would fit, has more parameters than a dev
    set can settle, and has no answer for a class that is absent from the sample.
    """
    from scipy.optimize import minimize  # slow to import, and serving does not need it

    outputs = log_probabilities(sample.predictions[start.members].astype(np.float64))
    members, rows, classes = outputs.shape
    outputs = outputs.reshape(members, -1)
    prior = np.concatenate([start.coefficients, np.zeros(classes)])
    truth = np.arange(rows), sample.labels

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        error = softmax((parameters[:members] @ outputs).reshape(rows, classes) + parameters[members:])
        shift = parameters - prior
        loss = PRIOR_PRECISION * shift @ shift / 2 - np.log(error[truth] + 1e-300).sum()
        error[truth] -= 1
        gradient = PRIOR_PRECISION * shift + np.concatenate([outputs @ error.ravel(), error.sum(0)])
        return loss / rows, gradient / rows

    fitted = minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B").x.tolist()
    return Blend(start.members, fitted[:members], "logistic", fitted[members:])


def stack_labels(sample: Sample, start: Blend) -> Blend:
    """Logistic regression on log odds, with one weight a member and one bias a label."""
    from scipy.optimize import minimize

    outputs = log_odds(sample.predictions[start.members].astype(np.float64))
    members, rows, labels = outputs.shape
    outputs, truth = outputs.reshape(members, -1), sample.labels.ravel() * 1.0
    prior = np.concatenate([start.coefficients, np.zeros(labels)])
    # In these units every parameter has a like curvature, however rare its label, so few steps are needed.
    mean = start.apply(sample.predictions)
    variance = mean * (1 - mean)
    units = (PRIOR_PRECISION + np.concatenate([outputs**2 @ variance.ravel(), variance.sum(0)])) ** -0.5

    def loss_and_gradient(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        shift = scaled * units
        weights, bias = np.split(prior + shift, [members])
        loss, error = label_log_loss(((weights @ outputs).reshape(rows, labels) + bias).ravel(), truth)
        gradient = np.concatenate([outputs @ error, error.reshape(rows, labels).sum(0)])
        return loss + PRIOR_PRECISION * shift @ shift / 2, (gradient + PRIOR_PRECISION * shift) * units

    options = {"gtol": 0.01}  # a hundredth of a standard error
    scaled = minimize(loss_and_gradient, 0 * prior, jac=True, method="L-BFGS-B", options=options).x
    fitted = (prior + scaled * units).tolist()
    return Blend(start.members, fitted[:members], "label_logistic", fitted[members:])
