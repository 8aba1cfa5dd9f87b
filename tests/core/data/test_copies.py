"""Copies stay on one side, so that labels of pure noise score at chance."""

import random
import string

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.data.dataset import prepare
from tunesemble.core.data.examples import read_labelled
from tunesemble.core.intervals import interval


def sentence(rng, words=9):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def edited(rng, text, changes=1):
    words = text.split()
    for place in rng.sample(range(len(words)), changes):
        words[place] = sentence(rng, 1)
    return " ".join(words)


def table(texts):
    return pd.DataFrame({"text": texts, "label": [n % 2 for n in range(len(texts))]})


def source(**keys):
    return TaskSource(kind="classification", text="text", label="label", **keys)


def prepare_one(frames, split=None, rules=2, **keys):
    given = source(**{role: role for role in frames}, **keys)
    return prepare({"t": given}, split or Split(), frames, rules).tasks["t"]


FILLER = table([f"text {n}" for n in range(40)])


@pytest.fixture(scope="module")
def groups():
    task = prepare_one({"train": FILLER}).task
    return lambda texts: read_labelled(table(texts), task)[0]["group"].nunique()


@pytest.mark.parametrize(
    "texts",
    [
        ["Don't go", "don\N{RIGHT SINGLE QUOTATION MARK}t go!", '"dont go ."', "Don&#39;t go", "do n't go…"],
        [
            "so good",
            "RT @ann: so good https://t.co/x1",
            "@bo so good 😂",
            "so<br /> #good ❤️",
            "so good www.a.b",
        ],
        ["café & tea", "cafe\N{COMBINING ACUTE ACCENT} &amp; tea", "CAFE, TEA"],
        ["很好吃", "很好吃。", "「很好吃」"],
    ],
)
def test_copies_are_one_group(groups, texts):
    assert groups(texts) == 1


def test_signs_links_and_numbers_alone_keep_texts_apart(groups):
    texts = [
        "!",
        "?",
        ":)",
        ":(",
        "😂",
        "😭",
        "❤️",
        "✔️",
        "http://a.example",
        "http://b.example",
        "@ann",
        "@bo",
    ]
    texts += ["pay 15", "pay 1.5", "pay -15", "pay 16", "कल", "काल", "I love it", "I hate it"]
    assert groups(texts) == len(texts)


@pytest.mark.parametrize("template", ["my order {} has not come yet", "see http://site{}.example"])
def test_a_template_is_no_giant_group(template):
    data = prepare_one({"train": table([template.format(n) for n in range(200)])})
    assert (len(data.train), data.facts["near_copies"]) == (150, {"dev": 30, "holdout": 20})


def test_near_copies_stay_together_within_a_chain_that_is_too_long_to_group(groups):
    rng = random.Random(0)
    words, texts = sentence(rng).split(), []
    for step in range(8):  # Eight texts differ in one place, and the next eight go on from the last.
        for _ in range(8):
            words[step] = sentence(rng, 1)
            texts.append(" ".join(words))
    assert 4 < groups([*texts, *(f"{text} thanks" for text in texts)]) <= len(texts)


def test_classes_of_one_template_each_can_still_be_split():
    rng = random.Random(0)
    stems = [sentence(rng) for _ in range(40)]
    frame = pd.DataFrame(
        [(f"{stem} {n}", stem) for stem in stems for n in range(8)], columns=["text", "label"]
    )
    assert len(prepare_one({"train": frame}).task.classes) == 40


def test_between_files_and_tasks_copies_leave_train_and_near_copies_are_counted():
    rng = random.Random(0)
    short, long = [sentence(rng) for _ in range(60)], [sentence(rng, 200) for _ in range(5)]
    holdout = [f"{text}!" for text in short[:4]] + [edited(rng, text) for text in short[4:7]]
    holdout += [edited(rng, text, 4) for text in long] + [edited(rng, text, 4) for text in short[7:20]]
    frames = {"a": table(short + long), "b": FILLER, "held": table(holdout), "dev": table(list("uvwxyz"))}
    tasks = {"a": source(train="a", dev="dev"), "b": source(train="b", dev="dev", holdout="held")}
    a, b = prepare(tasks, Split(holdout=0), frames).tasks.values()
    assert (len(a.train), len(b.holdout), b.facts["near_copies"]) == (61, 25, {"dev": 0, "holdout": 8})


VARIANTS = {
    "copies": lambda rng, text: [text, f"{text}.", f'"{text}"!', f"RT {text} http://t.co/{rng.random()}"],
    "edits": lambda rng, text: [text, edited(rng, text), f"{text} thanks", f"{text} sent from home"],
    "groups": lambda rng, text: [edited(rng, text, 3) for _ in range(rng.randint(1, 7))],
    "rare classes": lambda rng, text: [text, f"{text}!"],
}


def covers_chance(case, seed, rules):
    """Whether a nearest neighbour's holdout interval holds the accuracy that it would have on new texts."""
    rng, rows = random.Random(seed), []
    for family in range(150):
        label = f"rare {family}" if case == "rare classes" and rng.random() < 0.3 else rng.choice("ab")
        rows += [(text, label, family) for text in VARIANTS[case](rng, sentence(rng))]
    frames = {"train": pd.DataFrame(rows, columns=["text", "label", "family"])}
    group = "family" if case == "groups" else None
    data = prepare_one(frames, Split(holdout=0.4, dev=20, seed=seed), rules, group=group)
    counts = CountVectorizer().fit_transform([*data.train["text_a"], *data.holdout["text_a"]])
    shared = (counts[len(data.train) :] @ counts[: len(data.train)].T).toarray()
    # A rare class is predicted only from memory, since no new text will have it.
    guesses = np.where(shared.max(1) > 3, data.train["label"].to_numpy()[shared.argmax(1)], 0)
    predictions = np.eye(len(data.task.classes) + 1)[guesses]
    score = interval("accuracy", predictions, data.holdout["label"], data.holdout["group"])
    return score.low <= (0.35 if case == "rare classes" else 0.5) <= score.high


@pytest.mark.slow
@pytest.mark.parametrize("case", VARIANTS)
def test_on_labels_of_pure_noise_the_holdouts_interval_covers_chance(case):
    assert sum(covers_chance(case, seed, rules=2) for seed in range(12)) >= 10


@pytest.mark.parametrize("case", ["copies", "edits", "rare classes"])
def test_under_the_first_releases_split_it_does_not(case):
    assert not any(covers_chance(case, seed, rules=1) for seed in range(2))


@pytest.mark.parametrize("link", ["example.com/p/7", "youtu.be/x7", "ftp://a.b/7", "[link](http://a.b/7)"])
def test_links_of_any_form_make_no_new_example(groups, link):
    assert groups(["so good", f"so good {link}", "so good and/or cheap"]) == 2
