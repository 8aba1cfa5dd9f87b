import math
import random

import pandas as pd
import pytest

from tunesemble.core.config.task import Task
from tunesemble.core.data.kinds import READERS
from tunesemble.core.data.labels import class_key, name_classes
from tunesemble.core.errors import InputError


def column(cells):
    return pd.Series(cells, pd.RangeIndex(2, 2 + len(cells), name="line"), dtype="str")


def parse(cells, kind):
    task = Task(name="t", kind=kind, metric="", text=("text",), label="label")
    parsed = READERS[kind].parse(column(cells), task, (), "data.csv")
    return [None if pd.isna(label) else label for label in parsed]


@pytest.mark.parametrize(
    "spellings",
    [["1", "1.0", " 1 ", "1,00", "+1"], ["-1", "\N{MINUS SIGN}1.0"], ["0.5", "0,5"], ["so so", " So  SO"]],
)
def test_spellings_of_one_class(spellings):
    assert {class_key(label) for label in spellings} == {spellings[0]}


def test_codes_that_look_like_equal_numbers_stay_apart():
    codes = ["1", "01", "10", "1.1", "1.10", "1e1", "12345678901234567890", "12345678901234567891"]
    assert [class_key(code) for code in codes] == codes


def test_a_class_that_may_be_a_thousand_times_another_is_refused():
    assert parse(["1.000", "0.000", "2.000"], "classification") == ["1", "0", "2"]
    with pytest.raises(InputError, match="line 4: the label '1,000' may be the class '1'"):
        parse(["1", "10", "1,000"], "classification")


def test_a_mark_is_never_a_score():
    assert parse(["2.5", "NaN", "", "#N/A"], "regression") == [2.5, None, None, None]


def test_classes_are_sorted_and_spelled_whatever_the_row_order():
    labels = ["10", "2.0", "-1", "good", "Good ", "Good", "bad", "BAD"]
    for seed in range(5):
        random.Random(seed).shuffle(labels)
        assert name_classes(column(labels)) == ("-1", "2", "10", "BAD", "Good")


@pytest.mark.parametrize("mark", ".,")
def test_numbers_come_back_exactly(mark):
    rng = random.Random(0)
    numbers = [1.234, 3, *(rng.gauss(0, 1) * 10 ** rng.randint(-9, 9) for _ in range(200))]
    assert parse([repr(number).replace(".", mark) for number in numbers], "regression") == numbers


def test_zero_has_one_sign():
    assert math.copysign(1, parse(["-0.0"], "regression")[0]) == 1


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "high"], "line 3: the label 'high' is not a plain finite number"),
        (["inf"], "line 2: the label 'inf' is not"),
        (["1e999"], "line 2: the label '1e999' is not"),
        (["1,234.5"], "line 2: the label '1,234.5' is not"),
        (["900", "1,234"], "line 3: the label '1,234' may be a decimal or thousands"),
        (["0,5", "1.234"], "line 3: the label '1.234' may be a decimal or thousands"),
    ],
)
def test_doubtful_numbers_are_refused(cells, message):
    with pytest.raises(InputError, match=message):
        parse(cells, "regression")
