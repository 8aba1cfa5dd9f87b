import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from tunesemble.core.metrics import METRICS, class_report

ORACLES = {
    "accuracy": lambda p, y: reference.accuracy_score(y, p.argmax(1)),
    "macro_f1": lambda p, y: reference.f1_score(y, p.argmax(1) if y.ndim == 1 else p > 0.5, average="macro"),
    "micro_f1": lambda p, y: reference.f1_score(y, p > 0.5, average="micro"),
    "mean_average_precision": lambda p, y: reference.average_precision_score(y, p),
    "matthews": lambda p, y: reference.matthews_corrcoef(y, p.argmax(1)),
    "average_precision": lambda p, y: reference.average_precision_score(y, p[:, 1]),
    "quadratic_kappa": lambda p, y: reference.cohen_kappa_score(
        y, p.argmax(1), labels=range(p.shape[1]), weights="quadratic"
    ),
    "roc_auc": lambda p, y: reference.roc_auc_score(y, p[:, 1]),
    "mae": lambda p, y: reference.mean_absolute_error(y, p),
    "log_loss": lambda p, y: reference.log_loss(y, p, labels=range(p.shape[1])),
    "pearson": lambda p, y: stats.pearsonr(p, y)[0],
    "spearman": lambda p, y: stats.spearmanr(p, y)[0],
    "rmse": lambda p, y: reference.root_mean_squared_error(y, p),
}


EVERY_METRIC = pytest.mark.parametrize(
    "metric", [*METRICS.values(), METRICS["macro_f1"].for_label_sets], ids=lambda m: f"{m.name}-{m.kind}"
)


def with_ties(metric, seed, rows=60):
    random = np.random.default_rng(seed)
    if metric.kind == "regression":
        labels = random.integers(6, size=rows) * 1.0
        return (labels + random.normal(size=rows)).round(1), labels
    classes = 2 if metric.two_classes_only else 2 + seed % 4
    if metric.kind == "multilabel":
        return random.random((rows, classes)).round(1), random.random((rows, classes)) < 0.3
    counts = random.integers(1, 5, size=(rows, classes))
    return counts / counts.sum(1, keepdims=True), random.integers(classes, size=rows)


@EVERY_METRIC
def test_scores_match_scikit_learn_and_scipy(metric):
    for seed in range(8):
        predictions, labels = with_ties(metric, seed)
        expected = ORACLES[metric.name](predictions, labels)
        assert METRICS[metric.name].score(predictions, labels) == pytest.approx(expected)


@EVERY_METRIC
def test_a_row_weight_is_a_number_of_copies(metric):
    for seed in range(8):
        predictions, labels = with_ties(metric, seed)
        copies = np.random.default_rng(seed).integers(3, size=len(labels))
        expected = ORACLES[metric.name](predictions.repeat(copies, axis=0), labels.repeat(copies, axis=0))
        assert metric.scorer(predictions, labels)(copies * 1.0) == pytest.approx(expected)


@EVERY_METRIC
def test_sign_prefers_perfect_predictions(metric):
    predictions, labels = with_ties(metric, 0)
    perfect = np.eye(2)[labels] if metric.kind == "classification" else labels
    assert metric.sign * metric.score(perfect, labels) > metric.sign * metric.score(predictions, labels)
    assert metric.score(perfect, labels) == pytest.approx(metric.bounds[metric.sign > 0])


@pytest.mark.parametrize("name", ["pearson", "spearman"])
def test_a_correlation_with_a_constant_is_zero(name):
    assert METRICS[name].score(np.full(7, 0.1), np.arange(7)) == 0
    assert METRICS[name].score(np.arange(7), np.full(7, 0.1)) == 0


def test_degenerate_classes_give_finite_scores():
    always_first = np.array([[1.0, 0.0]] * 4)
    assert METRICS["matthews"].score(always_first, [0, 1, 0, 1]) == 0
    assert METRICS["average_precision"].score(always_first, [0, 0, 0, 0]) == 0
    assert METRICS["roc_auc"].score(always_first, [0, 0, 0, 0]) == 0.5
    assert METRICS["quadratic_kappa"].score(always_first, [0, 0, 0, 0]) == 0
    assert METRICS["macro_f1"].score(always_first, [0, 0, 0, 0]) == 1
    assert METRICS["log_loss"].score(always_first, [1, 1, 1, 1]) == pytest.approx(-np.log(1e-7))


def test_under_kappa_a_class_that_the_model_lacks_is_the_furthest_miss():
    predictions, labels = np.eye(3)[[0, 1, 2, 2]], [0, 1, 2, 3]
    costs = np.vstack([np.subtract.outer(range(3), range(3)) ** 2, [4, 4, 4]])  # [label, decision]
    by_chance = costs[np.ix_(labels, [0, 1, 2, 2])].mean()
    assert METRICS["quadratic_kappa"].score(predictions, labels) == pytest.approx(1 - 1 / by_chance)


def test_class_report_matches_scikit_learn():
    predictions, labels = with_ties(METRICS["accuracy"], 2)
    labels[labels == 3] = 0
    report, decided, classes = class_report(predictions, labels), predictions.argmax(1), range(4)
    expected = reference.precision_recall_fscore_support(labels, decided, labels=classes, zero_division=0)
    np.testing.assert_allclose([report[key] for key in ("precision", "recall", "f1", "support")], expected)
    assert report["confusion"] == reference.confusion_matrix(labels, decided, labels=classes).tolist()
