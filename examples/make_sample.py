"""Write the demo's synthetic data to app/sample: `python examples/make_sample.py`.

The tasks are easy enough for a tiny encoder to learn in seconds. Some labels are wrong on purpose, so that no
model is perfect and an ensemble has something to gain.
"""

import csv
import random
from collections.abc import Callable
from pathlib import Path

TRAIN_ROWS, TEST_ROWS = 700, 40
WRONG_LABELS = 0.08

PRODUCTS = ["film", "book", "hotel", "meal", "album", "concert", "game", "phone", "play", "cafe", "tour"]
OPINIONS = {
    "negative": [
        "awful",
        "boring",
        "terrible",
        "poor",
        "dreadful",
        "disappointing",
        "dull",
        "a waste of money",
    ],
    "neutral": ["average", "okay", "ordinary", "acceptable", "standard", "passable", "fair", "as expected"],
    "positive": [
        "wonderful",
        "excellent",
        "superb",
        "lovely",
        "brilliant",
        "great",
        "charming",
        "a real joy",
    ],
}
REVIEWS = [
    "The {product} was {opinion}.",
    "I found this {product} {opinion}.",
    "Honestly, the new {product} is {opinion}.",
    "We all thought the {product} was {opinion}.",
    "They said the {product} was {hearsay}, but it is {opinion}.",
]
# Without these, most reviews would be one word from another, and the holdout could be answered from memory.
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jack", "Kate", "Leo"]
TOWNS = ["Boston", "Dublin", "Leeds", "London", "Madrid", "Oslo", "Paris", "Rome", "Sydney", "Toronto"]

SKILLS = ["chess", "piano", "French", "cooking", "swimming", "drawing", "tennis", "guitar", "algebra", "yoga"]
QUESTIONS = [  # each list words one question in several ways
    ["How can I learn {}?", "What is the best way to learn {}?", "How do I start learning {}?"],
    ["How much do {} lessons cost?", "What is the price of {} lessons?", "What do I pay for {} lessons?"],
    ["Why do people love {}?", "What makes {} so popular?", "Why is {} popular?"],
    ["Is {} too hard for children?", "Can children manage {}?", "Is {} difficult for a child?"],
]

SCENE_PARTS = [  # who, does what, where; each entry lists synonyms
    [["A man", "A guy"], ["A woman", "A lady"], ["A child", "A kid"], ["A dog", "A puppy"], ["A horse"]],
    [["runs", "is running"], ["sleeps", "is sleeping"], ["eats", "is eating"], ["jumps"], ["is waiting"]],
    [["in the park"], ["on the beach", "by the sea"], ["on the road", "in the street"], ["in the snow"]],
]

Row = tuple[tuple[str, ...], str]  # texts, label


def review(rng: random.Random) -> Row:
    label, other = rng.sample(list(OPINIONS), 2)
    text = rng.choice(REVIEWS).format(
        product=rng.choice(PRODUCTS), opinion=rng.choice(OPINIONS[label]), hearsay=rng.choice(OPINIONS[other])
    )
    text = f"{rng.choice(NAMES)}, {rng.choice(TOWNS)}, {rng.choice(DAYS)}: {text}"
    return (text,), other if rng.random() < WRONG_LABELS else label


def question_pair(rng: random.Random) -> Row:
    skill, other_skill = rng.sample(SKILLS, 2)
    wordings, other_wordings = rng.sample(QUESTIONS, 2)
    first, second = rng.sample(wordings, 2)
    duplicate = rng.random() < 0.5
    if duplicate:
        other_skill = skill
    elif rng.random() < 0.7:
        second = rng.choice(other_wordings)
    opening = rng.choice(["", "", "Quick question: ", "Please help. ", "Just curious. "])
    label = duplicate != (rng.random() < WRONG_LABELS)
    return (opening + first.format(skill), second.format(other_skill)), str(int(label))


def scene_pair(rng: random.Random) -> Row:
    shared = rng.sample(range(len(SCENE_PARTS)), rng.randint(0, len(SCENE_PARTS)))
    first, second = [], []
    for index, choices in enumerate(SCENE_PARTS):
        one, another = rng.sample(choices, 2)
        first.append(rng.choice(one))
        second.append(rng.choice(one if index in shared else another))
    score = 5 * len(shared) / len(SCENE_PARTS) + rng.gauss(0, 0.5)
    return (" ".join(first) + ".", " ".join(second) + "."), f"{min(max(score, 0), 5):.1f}"


def write_task(folder: Path, name: str, columns: list[str], make_row: Callable[[random.Random], Row]) -> None:
    rng = random.Random(name)
    distinct: dict[frozenset[str], Row] = {}
    while len(distinct) < TRAIN_ROWS + TEST_ROWS:
        texts, label = make_row(rng)
        distinct.setdefault(frozenset(texts), (texts, label))
    examples = rng.sample(list(distinct.values()), len(distinct))  # late draws lean towards the rarer texts
    rows = [[f"{name[0]}{number:03}", *texts, label] for number, (texts, label) in enumerate(examples, 1)]
    header = ["id", *columns]
    tables = {"train": [header, *rows[:TRAIN_ROWS]], "test": [r[:-1] for r in (header, *rows[TRAIN_ROWS:])]}
    for role, table in tables.items():
        with (folder / f"{name}-{role}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(table)


def main() -> None:
    folder = Path(__file__).parents[1] / "app" / "sample"
    write_task(folder, "reviews", ["text", "sentiment"], review)
    write_task(folder, "questions", ["first", "second", "duplicate"], question_pair)
    write_task(folder, "similarity", ["first", "second", "score"], scene_pair)


if __name__ == "__main__":
    main()
