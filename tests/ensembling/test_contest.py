import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax
from support.simulated_models import sample_of, simulate

from tunesemble.core.errors import InputError
from tunesemble.core.intervals import group_codes
from tunesemble.core.metrics import METRICS, Metric
from tunesemble.ensembling import COMBINERS, Problem, fit, fit_tasks
from tunesemble.ensembling.combine.combiners import CONTENDERS
from tunesemble.ensembling.combine.thresholds import best_threshold, recentre
from tunesemble.ensembling.folds import assign_folds
from tunesemble.ensembling.optimism import selection_bias
from tunesemble.ensembling.verdict import judge, judged_out_of_fold


def row_of(ensemble, name):
    return next(row for row in ensemble.contest["table"] if row["name"] == name)


def noise(models, rows, seed=0):
    random = np.random.default_rng(seed)
    return random.random((models, rows)), random.permutation(rows) % 2


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "chance"), [("accuracy", 0.5), ("pearson", 0.0)])
def test_pure_noise_scores_chance_out_of_fold_and_far_more_in_sample(metric, chance):
    ensembles = [fit(*noise(300, 200, seed), metric) for seed in range(5)]
    single = [each.contest["best_single"] for each in ensembles]
    error = (1 - chance) / np.sqrt(200)
    assert np.mean([row_of(each, "greedy")["in_sample"] for each in ensembles]) > chance + 3 * error
    for honest in (
        [each.contest["dev"]["score"] for each in ensembles],
        [each["score"] for each in single],
        [each["in_sample"] - each["optimism"] for each in single],
    ):
        assert np.mean(honest) == pytest.approx(chance, abs=1.2 * error)
    assert np.mean([each.contest["optimism"] for each in ensembles]) > 2 * error


def test_leaving_one_out_matches_a_refit_by_hand():
    predictions, labels = noise(30, 12)
    errors = (predictions - labels) ** 2
    experts = (errors.sum(1, keepdims=True) - errors).argmin(0)
    assert len(set(experts)) > 1
    single = fit(predictions, labels, "rmse", folds=12).contest["best_single"]
    assert single["score"] == pytest.approx(np.sqrt(errors[experts, np.arange(12)].mean()))
    assert single["in_sample"] == pytest.approx(np.sqrt(errors.mean(1).min()))
    assert single["index"] == errors.sum(1).argmin()


def test_the_contest_reports_a_real_gain_and_its_cost():
    ensemble = fit(*simulate("log_loss", rows=400), "log_loss")
    contest = ensemble.contest
    assert [row["name"] for row in contest["table"]] == [name for name in COMBINERS if name in CONTENDERS]
    assert len(fit(*simulate("log_loss", rows=20), combiner="all").contest["table"]) == len(COMBINERS)
    assert contest["gain"]["low"] > 0
    assert contest["gain"]["score"] == pytest.approx(
        contest["best_single"]["score"] - contest["dev"]["score"]
    )
    assert [row["limit"] for row in contest["by_size"]] == [1, 2, 3, 4, 5]
    assert all(len(row["members"]) <= row["limit"] for row in contest["by_size"])
    assert contest["by_size"][0]["out_of_fold"] > contest["by_size"][-1]["out_of_fold"]
    assert contest["by_size"][-1]["out_of_fold"] == row_of(ensemble, contest["winner"])["out_of_fold"]
    assert np.sum(contest["classes"]["confusion"]) == 400


@pytest.mark.parametrize(
    ("mended", "winner", "phrase"),
    [
        (10, "greedy", "nothing scored better"),
        (13, "greedy", "within one paired standard error"),
        (18, "rival", "more than one paired standard error"),
    ],
)
def test_a_challenger_must_clear_its_margin(mended, winner, phrase):
    # The rival spoils 10 rows, so its lead is (mended - 10) / sqrt(mended + 10) standard errors.
    default = np.arange(200) >= 100
    rival = default.copy()
    rival[:mended], rival[-10:] = True, False
    predictions = {"greedy": np.eye(2)[default * 1], "rival": np.eye(2)[rival * 1]}
    verdict = judge(sample_of([], np.ones(200, int), "accuracy"), predictions)
    assert verdict.winner == winner
    assert phrase in verdict.reason


def test_a_fold_is_not_scored_by_a_combiner_that_only_it_favours():
    folds, labels = np.arange(200) % 5, np.ones(200, int)
    default = np.arange(200) >= 100
    predictions = {"greedy": np.eye(2)[default * 1], "lucky": np.eye(2)[(default | (folds == 0)) * 1]}
    sample = sample_of([], labels, "accuracy")
    assert judge(sample, predictions).winner == "lucky"
    assert METRICS["accuracy"].score(judged_out_of_fold(sample, predictions, folds), labels) == 0.5


def test_a_forced_vote_is_a_mean_for_a_regression_task():
    names = [str(model) for model in range(len(simulate("accuracy")[0]))]
    problems = {metric: Problem(names, *simulate(metric), metric) for metric in ("accuracy", "rmse")}
    ensembles = fit_tasks(problems, combiner="expert_vote_50")
    assert [each.combiner for each in ensembles.values()] == ["expert_vote_50", "expert_mean_50"]


def test_stacking_wins_when_every_model_is_biased():
    predictions, labels = simulate("accuracy", rows=300)
    assert fit(softmax(np.log(predictions) + np.array([4, 0, 0]), axis=-1), labels).combiner == "stacking"


def test_a_clear_winner_has_no_selection_bias():
    predictions, labels = simulate("rmse")
    predictions[2] = labels
    assert selection_bias(sample_of(predictions, labels, "rmse"), predictions, 2) == 0


@pytest.mark.parametrize("metric", ["macro_f1", "matthews", "quadratic_kappa"])
def test_the_threshold_is_the_best_of_all_cuts(metric):
    for seed in range(5):
        (predictions,), labels = simulate(metric, models=1, rows=40, classes=2, seed=seed)
        predictions = predictions.round(1)
        decisions = [np.eye(2)[(predictions[:, 1] > cut) * 1] for cut in np.unique(predictions[:, 1])[:-1]]
        found = recentre(predictions, best_threshold(METRICS[metric], predictions, labels))
        best = max(METRICS[metric].score(each, labels) for each in decisions)
        assert METRICS[metric].score(found, labels) == pytest.approx(best)


def test_among_many_rows_a_few_cuts_come_near_the_best():
    random = np.random.default_rng(0)
    labels = (random.random(5000) < 0.01) * 1
    positive = expit(4 * labels - 7 + random.normal(size=5000))
    predictions, exact = np.stack([1 - positive, positive], axis=1), METRICS["matthews"]
    best, found = (
        exact.score(recentre(predictions, best_threshold(metric, predictions, labels)), labels)
        for metric in (exact, replace(exact, of_counts=None))
    )
    assert found == pytest.approx(best, abs=0.002)


def test_a_threshold_finds_a_rare_class():
    random = np.random.default_rng(0)
    labels = (random.random(600) < 0.15) * 1
    predictions = expit(3 * labels - 7 + random.normal(size=(3, 600)))  # never as high as a half
    ensemble = fit(predictions[:, :300], labels[:300], "matthews", combiner="greedy")
    probabilities, decided = ensemble.predict_proba(predictions), ensemble.predict(predictions)
    np.testing.assert_array_equal(
        decided, probabilities[:, 1] > ensemble.calibration.move(ensemble.threshold)
    )
    assert (
        METRICS["matthews"].score(ensemble.blend.apply(np.stack([1 - predictions, predictions], -1)), labels)
        == 0
    )
    assert METRICS["matthews"].score(ensemble.scorable(probabilities[300:]), labels[300:]) > 0.8
    assert ensemble.contest["dev"]["score"] > 0.8


def test_a_threshold_is_not_scored_on_the_rows_that_chose_it():
    # Each group alone has a perfect cut, at 0.25 or 0.75, which puts all of the other group in one class.
    positive = [0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9]
    contest = fit([positive], [0, 0, 1, 1] * 2, "matthews", groups=list("aaaabbbb")).contest
    assert contest["classes"]["confusion"] == [[2, 2], [2, 2]]
    assert contest["best_single"]["in_sample"] > 0.5


@pytest.mark.slow
def test_groups_stop_copies_of_a_row_from_leaking():
    predictions, labels = noise(200, 30)
    copies = predictions.repeat(8, axis=1), labels.repeat(8)
    assert fit(*copies, "pearson").contest["dev"]["low"] > 0.5
    assert fit(*copies, "pearson", groups=np.arange(30).repeat(8)).contest["dev"]["low"] < 0


def test_folds_are_even_ignore_row_order_and_agree_between_tasks():
    def fold_of(groups, seed=0, assigned=None):
        folds = assign_folds(group_codes(groups, len(groups)), groups, 5, seed, assigned or {})
        return dict(zip(groups, folds.tolist(), strict=True))

    groups = [f"customer {row % 20}" for row in range(70)]
    folds = fold_of(groups)
    assert np.bincount(list(folds.values())).tolist() == [4] * 5
    assert fold_of(groups[::-1]) == folds != fold_of(groups, seed=1)
    assert fold_of([*groups[3:9], "new"], assigned=dict(folds)).items() - folds.items() == {("new", 0)}


@pytest.mark.slow
def test_options_change_the_result_and_nothing_else_does():
    problem = (*simulate("rmse", rows=60), "rmse")
    plain = fit(*problem).contest
    assert fit(*problem).contest == plain
    for option in {"seed": 1}, {"folds": 3}, {"max_members": 2}, {"combiner": "expert"}:
        assert fit(*problem, **option).contest["dev"] != plain["dev"]
    many = fit(*simulate("rmse", models=25, rows=30), "rmse", combiner="average", max_members=99)
    assert [row["limit"] for row in many.contest["by_size"]] == [*range(1, 11), 20, 25]


@pytest.mark.slow
@pytest.mark.parametrize("metric", [name for name, each in METRICS.items() if each.kind != "multilabel"])
@pytest.mark.filterwarnings("error")
def test_small_and_degenerate_dev_sets(metric):
    predictions, labels = simulate(metric, models=3, rows=30)
    constant = np.full_like(predictions, 1 / predictions.shape[-1])
    lone_row = np.arange(30) == 0  # so one fold's fit never sees class 1, or any change in the labels
    cases = {
        "one": (predictions[:1], labels),
        "identical": (predictions[[0, 0, 0]], labels),
        "constant": (constant, labels),
        "absent class": (predictions, lone_row),
        "two rows": (predictions[:, :2], labels[:2]),
    }
    for calibrate in (True, False):
        options = {"combiner": "greedy", "folds": 2, "calibrate": calibrate}
        fits = {case: fit(*problem, metric, **options) for case, problem in cases.items()}
        for ensemble in fits.values():
            json.dumps([ensemble.contest, ensemble.to_dict()], allow_nan=False)
    for case in "one", "identical", "constant":
        given = cases[case][0]
        assert fits[case].members == [0]
        np.testing.assert_array_equal(fits[case].combine(given[:1]), given[0])
        assert fits[case].contest["dev"]["score"] == pytest.approx(METRICS[metric].score(given[0], labels))
        assert fits[case].contest["gain"] == {"score": 0, "low": 0, "high": 0}


def test_a_model_with_nan_is_left_out_and_the_rest_keep_their_numbers():
    predictions, labels = simulate("accuracy", rows=60)
    spoilt = np.concatenate([predictions[:2], predictions])
    spoilt[0, 5], spoilt[1, 9, 0] = np.nan, np.inf
    ensemble, clean = fit(spoilt, labels), fit(predictions, labels)
    assert ensemble.contest["excluded"] == [0, 1]
    assert ensemble.members == [member + 2 for member in clean.members]
    assert ensemble.contest["best_single"]["index"] == clean.contest["best_single"]["index"] + 2
    np.testing.assert_array_equal(ensemble.predict(spoilt), clean.predict(predictions))
    spoilt[ensemble.members[0], 3] = np.nan
    with pytest.raises(InputError, match=f"Model {ensemble.members[0]}, a member"):
        ensemble.predict(spoilt)


def test_predictions_may_come_in_any_usual_form():
    predictions, labels = simulate("log_loss", rows=60, classes=2)
    expected = fit(predictions, labels, combiner="greedy").predict_proba(predictions)
    positive = predictions[..., 1]
    for given in predictions.tolist(), predictions.astype(np.float16), positive, positive[..., None]:
        ensemble = fit(given, (labels * 1.0).tolist(), combiner="greedy")
        np.testing.assert_allclose(ensemble.predict_proba(given), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"combiner": "stack"}, "Did you mean 'stacking'"),
        ({"combiner": "majority_vote", "metric": "rmse"}, "cannot combine scores"),
        ({"max_members": 0}, "max_members must be"),
        ({"folds": 1}, "folds must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"labels": [0, 1]}, "with the 2 rows of the labels"),
        ({"labels": ["no", "yes", "no"]}, "labels must be numbers"),
        ({"labels": [0, np.nan, 1]}, "finite"),
        ({"labels": [0, 0.5, 1]}, "pearson"),
        ({"labels": [0, 1, 2]}, "3 class probabilities"),
        ({"labels": [0, 1, 2], "predictions": [[[0.5, 0.5]] * 3]}, "from 0 to 1, as predicted"),
        ({"metric": "average_precision", "predictions": [np.eye(3)]}, "two classes, not 3"),
        ({"metric": "pearson", "predictions": [np.eye(3)]}, "rows of scores"),
        ({"predictions": [[2.0, -1.0, 0.3]]}, "logits"),
        ({"predictions": [[[0.9, 0.9]] * 3]}, "summing to 1"),
        ({"predictions": [[0.1, 0.2, 0.3], [0.1]]}, "same size"),
        ({"predictions": [[0.1, np.nan, 0.3]]}, "NaN"),
        ({"predictions": []}, "models x rows"),
        ({"groups": "aaa"}, "different groups"),
        ({"groups": [[1], [2], [3]]}, "flat list"),
    ],
)
def test_bad_input_is_refused_in_words(change, message):
    with pytest.raises(InputError, match=message):
        fit(**{"predictions": [[0.2, 0.7, 0.4]], "labels": [0, 1, 0], **change})


def test_predicting_needs_the_layout_of_the_fit():
    predictions, labels = simulate("rmse", rows=30)
    ensemble = fit(predictions, labels, "rmse")
    with pytest.raises(InputError, match="8 models"):
        ensemble.predict(predictions[:7])
    with pytest.raises(InputError, match="no probabilities"):
        ensemble.predict_proba(predictions)


def tasks_with_errors(**errors_by_task):
    random, problems = np.random.default_rng(0), {}
    for task, errors in errors_by_task.items():
        labels = random.normal(size=80)
        predictions = [labels + error * random.normal(size=80) for error in errors.values()]
        problems[task] = Problem(list(errors), predictions, labels, "rmse")
    return problems


def names_used(problems, **options):
    ensembles = fit_tasks(problems, folds=2, **options)
    return {problems[task].names[member] for task in problems for member in ensembles[task].members}


@pytest.mark.slow
def test_a_limit_on_the_total_counts_a_shared_model_once():
    problems = tasks_with_errors(
        a={"a1": 0.1, "a2": 0.15, "poor": 5, "shared": 2}, b={"shared": 2, "b1": 0.1, "poor": 5}
    )
    assert names_used(problems, max_total=1) == {"shared"}
    assert names_used(problems, max_total=2) == {"a1", "b1"}
    assert names_used(problems, max_total=3) == {"a1", "a2", "b1"}
    assert len(names_used(problems, max_total=3, combiner="average")) <= 3

    limited, free = fit_tasks(problems, max_total=1)["a"].contest, fit_tasks(problems)["a"].contest
    assert free == fit(problems["a"].predictions, problems["a"].labels, "rmse").contest
    assert limited["best_single"] == free["best_single"]
    assert limited["gain"]["high"] < 0


def test_the_only_cover_is_found_and_an_impossible_limit_is_refused():
    # Taking the model that serves most tasks first would need three.
    problems = tasks_with_errors(
        **{task: {"wide": 0.1, "left" if task in "ab" else "right": 1} for task in "abde"},
        c={"left": 1},
        f={"right": 1},
    )
    assert names_used(problems, max_total=2) == {"left", "right"}
    with pytest.raises(InputError, match="takes 2 checkpoints"):
        fit_tasks(problems, max_total=1)
    with pytest.raises(InputError, match="max_total must be"):
        fit_tasks(problems, max_total=0)
    with pytest.raises(InputError, match="Task a: names must be 2 different"):
        fit_tasks({"a": replace(problems["a"], names=["x", "x"])})


def test_the_shared_pool_is_chosen_without_the_rows_that_it_predicts():
    names, rows = [str(model) for model in range(40)], np.arange(10)
    problems = {str(seed): Problem(names, *noise(40, 10, seed), "rmse", groups=rows) for seed in range(2)}
    errors = np.array([(each.predictions - each.labels) ** 2 for each in problems.values()])
    chosen = np.log(errors.sum(2, keepdims=True) - errors).sum(0).argmin(0)  # for each row left out
    assert len(set(chosen)) > 1
    scores = [each.contest["dev"]["score"] for each in fit_tasks(problems, max_total=1, folds=10).values()]
    assert scores == pytest.approx(np.sqrt(errors[:, chosen, rows].mean(1)))


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["pearson", "spearman"])
def test_a_members_offset_changes_no_out_of_fold_correlation(metric):
    random = np.random.default_rng(0)
    labels = random.normal(size=300)
    predictions = labels + random.normal(size=(12, 300))
    plain, shifted = (
        fit(predictions + offsets, labels, metric, max_members=3).contest
        for offsets in (0, 5 * np.arange(12)[:, None])
    )
    scores = [[row["out_of_fold"] for row in contest["table"]] for contest in (plain, shifted)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)
    assert shifted["dev"]["score"] == pytest.approx(plain["dev"]["score"], abs=1e-3)


def test_a_users_metric_of_probabilities_is_scored_after_calibration_as_the_export_will_be(monkeypatch):
    def brier(probabilities, labels, weights):
        return weights @ np.square(probabilities - np.eye(3)[labels]).sum(1) / weights.sum()

    monkeypatch.setitem(METRICS, "brier", metric := Metric.of(brier, "classification", sign=-1))
    predictions, labels = simulate("log_loss", models=1, rows=600)
    bold = softmax(5 * np.log(predictions), axis=-1)
    ensemble = fit(bold, labels, "brier", combiner="expert", folds=3, max_members=1)
    served = metric.score(ensemble.predict_proba(bold), labels)
    assert served < metric.score(bold[0], labels) - 0.1
    assert ensemble.contest["dev"]["score"] == pytest.approx(served, abs=0.01)
