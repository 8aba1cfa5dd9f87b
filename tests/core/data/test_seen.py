"""Rows that an earlier model saw stay out of dev and the holdout. The reference is each row's origin."""

import random

import numpy as np
import pandas as pd
import pytest

from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.data.dataset import prepare
from tunesemble.core.data.seen import NOTHING, checksum_of, record_of
from tunesemble.core.errors import InputError


def texts(count, seed):
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(5000)}" for _ in range(9)) for _ in range(count)]


def table(rows, **columns):
    return pd.DataFrame({"text": rows, "label": [n % 2 for n in range(len(rows))], **columns})


def source(**keys):
    return TaskSource(**{"kind": "classification", "text": "text", "label": "label", "train": "train"} | keys)


def split_one(frame, seen=NOTHING, split=None, files=None, **keys):
    frames = {"train": frame, **(files or {})}
    return prepare({"t": source(**keys)}, Split(**split or {}), frames, seen=seen).tasks["t"]


def record(rows, groups=""):
    return record_of([pd.DataFrame({"text_a": rows, "group": groups})], has_groups=groups != "")


def scored(data):
    return {*data.dev["text_a"], *data.holdout["text_a"]}


@pytest.mark.parametrize("seed", range(4))
def test_no_seen_row_nor_any_variant_of_one_is_scored(seed):
    old, new, rng = texts(300, seed), texts(120, 100 + seed), random.Random(seed)
    edits = [
        str,
        str.upper,
        "RT @someone {}!".format,
        "{} today".format,
        lambda t: f"so {t.partition(' ')[2]}",
    ]
    frame = table([*(rng.choice(edits)(text) for text in old), *new])
    data = split_one(frame, record(old), {"seed": seed})
    assert scored(data) <= set(new) and data.facts["seen"] == 300
    assert [len(data.holdout), len(data.dev), len(set(data.train["text_a"]) & set(new))] == [40, 40, 40]
    shuffled = split_one(frame.sample(frac=1, random_state=0), record(old[::-1]), {"seed": seed})
    assert shuffled.fingerprint == data.fingerprint


def test_a_record_that_matches_nothing_changes_nothing():
    frame, split = table(texts(200, 0)), {"dev": 0.6}
    assert (
        split_one(frame, record(texts(50, 1)), split).fingerprint == split_one(frame, split=split).fingerprint
    )


def test_a_seen_group_or_row_takes_its_whole_group_along():
    rows, customers = texts(300, 0), [f"c{n % 100}" for n in range(300)]
    seen = record([*texts(20, 1), *rows[20:40]], [*customers[:20], *["elsewhere"] * 20])
    data = split_one(table(rows, who=customers), seen, group="who")
    assert data.facts["seen"] == 120
    assert not {*data.dev["group"], *data.holdout["group"]} & set(customers[:40])


def test_a_swapped_pair_is_seen_but_not_one_that_shares_a_sentence():
    first, second = texts(100, 0), texts(100, 1)
    seen = record_of([pd.DataFrame({"text_a": first, "text_b": second, "group": ""})], has_groups=False)
    frame = table([*second, *second], other=[*first, *texts(100, 2)])
    assert split_one(frame, seen, text=["text", "other"]).facts["seen"] == 100


def test_a_template_does_not_make_new_rows_seen():
    rows = [f"please tell me the price of item{n}" for n in range(200)]
    assert split_one(table(rows), record(rows[:100])).facts["seen"] == 100
    links = [f"see http://example.com/{n}" for n in range(200)]
    assert split_one(table(links), record(links[:100])).facts["seen"] == 100


def test_seen_rows_are_dropped_from_the_users_files_and_from_the_latest():
    rows, why = texts(200, 0), "an earlier model learned from them or was chosen on them"
    dropped = [{"split": "holdout", "rows": 5, "why": why}]
    data = split_one(table(rows[:170]), record(rows[195:]), files={"h": table(rows[170:])}, holdout="h")
    assert (set(data.holdout["text_a"]), data.facts["dropped"]) == (set(rows[170:195]), dropped)
    data = split_one(table(rows, day=range(200)), record([*rows[:100], *rows[195:]]), time="day")
    assert (set(data.holdout["text_a"]), data.facts["dropped"]) == (set(rows[180:195]), dropped)


def test_a_split_by_time_shares_out_the_new_rows_although_an_old_holdout_is_unseen_too():
    rows = texts(660, 0)
    seen = record([row for n, row in enumerate(rows[:600]) if n % 5])
    data = split_one(table(rows, day=range(660)), seen, time="day")
    assert (set(data.holdout["text_a"]), set(data.dev["text_a"])) == (set(rows[640:]), set(rows[620:640]))
    assert (len(data.train), data.facts["dropped"]) == (620, [])


def test_too_few_new_rows_is_an_error():
    rows = texts(100, 0)
    with pytest.raises(InputError, match=r"too few new rows for holdout.* 97 of the 100 rows"):
        split_one(table(rows), record(rows[:97]))
    with pytest.raises(InputError, match="20 were dropped because an earlier model"):
        split_one(table(rows[:80]), record(rows[80:]), files={"d": table(rows[80:])}, dev="d")


def test_the_record_is_the_same_in_every_release_and_gives_no_word_away():
    words = [f"word{n}" for n in range(30)]
    digests = record([" ".join(words)], ["a group"])
    assert checksum_of(digests)[:16] == "4b519833b2f759ff"  # Exports hold these: a change would leak rows.
    hashes = pd.util.hash_array(np.array(words, object), categorize=False)
    assert not np.isin(hashes, digests[:, None] - digests).any()
