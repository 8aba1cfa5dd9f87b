import math
from dataclasses import replace

import pytest

from tunesemble.core.metrics import METRICS
from tunesemble.core.scores import UNMEASURED, ClassScores, Estimate, Reliability, Score
from tunesemble.reports.trust import RULES, Facts, judge


def held(score=0.8, reach=0.03, support=(500, 500), **more):
    classes = ClassScores(precision=[], recall=[], f1=[], support=support, confusion=[])
    return Score(
        score=score, low=score - reach, high=score + reach, rows=sum(support), classes=classes, **more
    )


def off_by(error, luck):
    return held(reliability=Reliability(error=error, error_by_luck=luck, bins=[], cutoffs=[]))


SOUND = Facts("accuracy", Estimate(score=0.8, low=0.77, high=0.83), held(), holdout_rows=1000, classes=2)
CASES = [
    ({}, "yes", None),
    ({"holdout": None, "holdout_rows": 0}, "no", "no_holdout"),
    ({"holdout": None}, "not yet", "sealed"),
    ({"holdout": Score(**dict(UNMEASURED), rows=1000, not_measured="why")}, "no", "not_measured"),
    ({"holdout_rows": 49}, "no", "few_rows"),
    ({"holdout_rows": 99}, "partly", "few_rows"),
    ({"holdout_rows": 100}, "yes", None),
    ({"holdout_rows": 150, "classes": 77}, "partly", "few_rows"),
    ({"holdout_rows": 150, "classes": 200}, "no", "few_rows"),
    ({"holdout": held(reach=0.08)}, "partly", "wide_interval"),
    ({"holdout": held(reach=0.16)}, "no", "wide_interval"),
    ({"metric": "rmse", "dev": held(800, 30), "holdout": held(800, 30)}, "yes", None),
    ({"metric": "rmse", "dev": held(0.01, 0.004), "holdout": held(0.01, 0.004)}, "partly", "wide_interval"),
    ({"holdout": held(support=[1000, 0])}, "partly", "absent_classes"),
    ({"holdout": held(support=[20] * 50 + [0]), "classes": 51}, "yes", "absent_classes"),
    ({"near_copies": 5}, "yes", "near_copies"),
    ({"near_copies": 101}, "partly", "near_copies"),
    ({"near_copies": 501}, "no", "near_copies"),
    ({"left_out": 5}, "yes", "left_out"),
    ({"left_out": 50}, "partly", "left_out"),
    ({"left_out": 500}, "no", "left_out"),
    ({"unknown_classes": 30}, "yes", "unknown_classes"),
    ({"unknown_classes": 101}, "partly", "unknown_classes"),
    ({"holdout": held(0.77)}, "yes", None),
    ({"holdout": held(0.75)}, "partly", "worse_than_dev"),
    ({"holdout": held(0.85)}, "partly", "better_than_dev"),
    ({"holdout": held(0.85), "metric": "log_loss"}, "partly", "worse_than_dev"),
    ({"holdout": off_by(0.08, luck=0.02)}, "yes", "miscalibrated"),
    ({"holdout": off_by(0.08, luck=0.06)}, "yes", None),
    ({"dev": UNMEASURED}, "partly", "dev_not_measured"),
]


@pytest.mark.parametrize(("changes", "answer", "rule"), CASES)
def test_each_rule(changes, answer, rule):
    trust = judge({"t": replace(SOUND, **changes)}, openings=1)
    assert (trust.answer, [doubt.rule for doubt in trust.doubts]) == (answer, [rule] if rule else [])


@pytest.mark.parametrize(
    ("bounds", "score", "reach", "answer"), [((0, 100), 80, 3, "yes"), ((-math.inf, math.inf), -10, 9, "no")]
)
def test_a_users_metric_is_judged_on_its_own_scale(bounds, score, reach, answer, monkeypatch):
    monkeypatch.setitem(METRICS, "own", replace(METRICS["accuracy"], bounds=bounds))
    facts = replace(SOUND, metric="own", dev=held(score, reach), holdout=held(score, reach))
    assert judge({"t": facts}, openings=1).answer == answer


def test_every_answer_of_every_rule_has_a_case():
    assert {(rule, answer) for _, answer, rule in CASES if rule} == {
        (rule.name, answer) for rule in RULES for answer in rule.levels
    }


def test_the_worst_task_decides_and_comes_first():
    dev, holdout = Estimate(score=0.5, low=0.36, high=0.64), held(0.355, 0.17, [1] * 31 + [0] * 46)
    trust = judge({"fine": SOUND, "intent": Facts("accuracy", dev, holdout, 31, 77)}, openings=2)
    assert trust.sentences[:2] == ["No.", "On intent, the holdout has only 31 rows for 77 classes."]
    assert trust.sentences[-1].startswith("The holdout has been opened 2 times")
    assert judge({"fine": SOUND}, openings=2).answer == "partly"
