import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from support import made_up_study as made_up
from support.simulated_models import simulate

from tunesemble.core.errors import InputError
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import ModelSpec, TfidfSpec
from tunesemble.core.reliability import reliability
from tunesemble.core.training.cost import products_per_token
from tunesemble.ensembling import Ensemble, Problem, fit, fit_tasks
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.cascade import Stage
from tunesemble.ensembling.combine.work import Work
from tunesemble.ensembling.fitting import default_members
from tunesemble.ensembling.member_work import member_work
from tunesemble.reports.views.selection import show

QUICK = {"folds": 2, "max_members": 3}


def spent(ensemble, predictions, costs):
    """The work for a row, counted from what the members are asked."""
    total = 0.0

    def ask(place, rows):
        nonlocal total
        made = predictions[ensemble.members[place], rows]
        total += len(made) * costs[ensemble.members[place]]
        return made

    ensemble.run(ask)
    return total / predictions.shape[1]


def chosen(ensemble):
    (row,) = (row for row in ensemble.contest["frontier"] if row["chosen"])
    return row


def test_a_cascade_by_hand():
    stages = [Stage(margin=np.log(4), power=2), Stage(margin=np.log(2), power=1)]
    ensemble = Ensemble("greedy", Blend([0, 1, 2], [0.25, 0.25, 0.5]), 3, 2, cascade=stages)
    positive = np.array([[0.9, 0.6, 0.6], [0.0, 0.8, 0.5], [0.0, 0.0, 0.1]])
    assert ensemble.predict_proba(positive)[:, 1] == pytest.approx([81 / 82, 0.7, 0.325])
    assert spent(ensemble, positive, [1, 10, 100]) == pytest.approx((3 + 20 + 100) / 3)
    # At a threshold of .9 it is the first row that is in doubt.
    assert replace(ensemble, threshold=0.9).predict_proba(positive)[0, 1] == pytest.approx(0.45)


@pytest.mark.parametrize("combiner", ["greedy", "stacking", "majority_vote"])
@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "log_loss", "micro_f1", "rmse"])
def test_the_limit_holds_and_the_stated_cost_is_the_work_done(metric, combiner):
    predictions, labels = simulate(metric, models=6, rows=200, classes=2)
    costs = np.array([8, 8, 3, 1, 1, 0.2])
    for max_cost in 0.3, 1.6:
        problem = Problem(list("abcdef"), predictions, labels, metric, costs=costs)
        (ensemble,) = fit_tasks({"a": problem}, combiner=combiner, max_cost=max_cost, **QUICK).values()
        cost = spent(ensemble, predictions, costs) / costs[ensemble.contest["best_single"]["index"]]
        assert chosen(ensemble)["cost"] == pytest.approx(cost, abs=1e-5)
        assert cost <= max_cost + 1e-6
        assert all(row["cost"] <= (row["max_cost"] or np.inf) for row in ensemble.contest["frontier"])
        assert not ensemble.cascade or metric in ("accuracy", "macro_f1")

        restored = Ensemble.from_dict(json.loads(json.dumps(ensemble.to_dict())))
        made = predictions[ensemble.members]
        alone = [restored.combine(made[:, row : row + 1]) for row in range(20)]
        np.testing.assert_array_equal(np.concatenate(alone), ensemble.combine(made)[:20])
        assert len(restored.combine(made[:, :0])) == 0


@pytest.mark.parametrize("rows", [40, 600])
def test_by_default_a_cascade_saves_work_and_changes_almost_no_class(rows):
    predictions, labels = simulate("accuracy", rows=3000)
    dev = predictions[:, :rows], labels[:rows]
    whole, cascade = (fit(*dev, costs=[1] * 8, combiner="average", cascade=on) for on in (False, True))
    assert whole.cascade is None
    assert np.mean(cascade.predict(predictions) != whole.predict(predictions)) < 0.005
    assert spent(cascade, predictions, [1] * 8) < 0.9 * len(whole.members)


def test_a_cascade_beats_fewer_members_at_the_same_cost_and_dev_describes_it():
    predictions, labels = simulate("accuracy", rows=12_000)
    dev, fresh = (predictions[:, :2000], labels[:2000]), predictions[:, 2000:]
    fits = [fit(*dev, max_cost=2, combiner="greedy", cascade=on, folds=2) for on in (True, False)]
    cascade, pair = (np.mean(each.predict(fresh) == labels[2000:]) for each in fits)
    assert cascade > pair + 0.01
    assert spent(fits[0], fresh, [1] * 8) == pytest.approx(2, abs=0.1)
    assert fits[0].contest["dev"]["low"] < cascade < fits[0].contest["dev"]["high"]


def test_rows_that_stop_at_a_timid_model_are_still_calibrated():
    predictions, labels = simulate("accuracy", models=3, rows=9000)
    predictions = np.stack([softmax(0.4 * np.log(predictions[2]), axis=-1), *predictions[:2]])
    ensemble = fit(predictions[:, :2000], labels[:2000], costs=[0.05, 1, 1], combiner="average", max_cost=0.8)
    assert ensemble.members[0] == 0 and 0.2 < chosen(ensemble)["reach"][1] < 0.8
    probabilities = ensemble.predict_proba(predictions[:, 2000:])
    assert reliability(probabilities, probabilities.argmax(1), labels[2000:]).error < 0.03


def test_doubt_is_measured_from_the_threshold():
    random = np.random.default_rng(0)
    labels = (random.random(3000) < 0.15) * 1
    predictions = expit(2.5 * labels - 8 + random.normal(size=(3, 3000)))  # never near one half
    dev = predictions[:, :1000], labels[:1000], "macro_f1"
    whole, cascade = (fit(*dev, combiner="average", max_cost=cost, folds=2) for cost in (None, 2))
    assert np.mean(whole.predict(predictions) != cascade.predict(predictions)) < 0.005
    assert METRICS["macro_f1"].score(cascade.scorable(cascade.predict_proba(predictions)), labels) > 0.9


def test_a_cheap_model_screens_for_a_dear_one_that_the_limit_rules_out_alone():
    random = np.random.default_rng(0)
    signal = 3 * random.normal(size=1000)
    predictions = expit([20 * signal, signal + 2 * random.normal(size=1000)])
    ensemble = fit(predictions, signal > 0, costs=[10, 1], max_cost=0.5, **QUICK)
    assert ensemble.members == [1, 0]
    assert ensemble.contest["dev"]["score"] > np.mean((predictions[1] > 0.5) == (signal > 0)) + 0.1


def test_shared_work_counts_once_and_cheap_models_may_beat_a_dear_one():
    random = np.random.default_rng(0)
    labels = random.normal(size=300)
    predictions = labels + np.array([[0.8], [1], [1], [1]]) * random.normal(size=(4, 300))

    def members(costs):
        return sorted(fit(predictions, labels, "rmse", costs=costs, max_cost=1, **QUICK).members)

    assert members([10, 8, 8, 8]) == [0]
    assert members([10, *({"lower": 7, name: 1} for name in "abc")]) == [1, 2, 3]


def test_a_member_that_earns_nearly_nothing_is_left_out():
    random = np.random.default_rng(0)
    labels = random.normal(size=200)
    error, own = np.tile([1, -1], 100), np.tile([0.02, 0.02, -0.02, -0.02], 50)
    predictions = [labels + error + own, labels + error - own]
    assert len(fit(predictions, labels, "rmse", combiner="greedy").members) == 2
    assert len(fit(predictions, labels, "rmse", combiner="greedy", costs=[1, 1]).members) == 1


def test_retention_protects_the_members_that_the_limit_will_need():
    problem = Problem(list("abcd"), *simulate("rmse", models=4), "rmse", costs=[10, 10, 10, 1])
    assert default_members(problem, 1, None, True) != ["d"]
    assert default_members(problem, 1, 0.5, True) == default_members(problem, 1, 1e-9, True) == ["d"]


def test_both_limits_hold_together():
    problem = Problem(list("abcd"), *simulate("rmse", models=4), "rmse", costs=[10, 10, 1, 1])
    fits = fit_tasks({"x": problem, "y": problem}, max_total=1, max_cost=0.5, folds=2)
    assert fits["x"].members == fits["y"].members and fits["x"].members[0] >= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_cost": 0.5}, "cheapest model costs 1 times"),
        ({"max_cost": np.nan}, "max_cost must be"),
        *(({"costs": costs}, "2 numbers above 0") for costs in ([1], [1, 0], [1, "a"], [1, {}], 3)),
    ],
)
def test_bad_limits_are_refused_in_words(change, message):
    with pytest.raises(InputError, match=message):
        fit(*simulate("accuracy", models=2), **change)


def test_a_study_keeps_to_its_limit_and_shows_the_frontier(tmp_path, capsys):
    folder = made_up.add_trials(made_up.start(tmp_path), made_up.random_recipes(5), lambda _: 1.0)
    free, limited = made_up.freeze(folder), made_up.freeze(folder, max_cost=2)
    topic, score = limited.tasks["topic"], limited.tasks["score"]
    assert len(topic.members) > len(score.members) == 2
    assert 500 <= topic.rows_per_second < 530  # each checkpoint took a millisecond a row
    assert free.digest != limited.digest
    show(limited.to_dict())
    assert "2 *" in capsys.readouterr().out


def test_a_checkpoints_work_follows_its_shape_and_shares_frozen_layers(tmp_path):
    folder = made_up.add_trials(made_up.start(tmp_path), [{"frozen_layers": 1}] * 2 + [{"max_length": 8}])
    specs: list[ModelSpec] = [trial.spec for trial in folder.trials()]
    dev = pd.DataFrame({"text_a": ["x" * 56]})  # about 16 tokens
    work = Work.read(member_work([*specs, TfidfSpec.of(folder.tasks, "none")], "topic", dev), 4).relative_to(
        0
    )
    pair, one = (products_per_token(specs[:count], "topic") for count in (2, 1))
    assert work.together([0, 1]) == pytest.approx(pair / one) == pytest.approx(1.5)
    assert work.together([2]) == pytest.approx(0.5)
