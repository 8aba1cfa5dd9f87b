"""Tag synthetic support tickets with any number of labels: `python examples/multilabel.py`."""

import random

import pandas as pd

import tunesemble

# label: (its share of the tickets, ways to say it)
TOPICS = {
    "billing": (0.40, ["the invoice is wrong", "you charged me twice", "where is my refund"]),
    "delivery": (0.30, ["the parcel is late", "the courier never came", "tracking shows nothing"]),
    "login": (0.20, ["my password fails", "the account is locked"]),
    "damage": (0.10, ["the screen is cracked", "it arrived broken"]),
    "legal": (0.04, ["my lawyer will write", "I will go to court"]),
}
SMALL_TALK = [
    "hello",
    "good morning",
    "sorry to bother you",
    "this is my third email",
    "thanks",
    "please help",
]
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jack", "Kate", "Leo"]
FORGOTTEN_LABELS = 0.08  # so that no model is perfect


def make_tickets(rows: int, seed: int = 0) -> pd.DataFrame:
    generator, tickets = random.Random(seed), []
    for _ in range(rows):
        labels = [label for label, (share, _) in TOPICS.items() if generator.random() < share]
        parts = [*(generator.choice(TOPICS[label][1]) for label in labels), *generator.sample(SMALL_TALK, 2)]
        generator.shuffle(parts)
        text = f"{', '.join(parts)}. {generator.choice(NAMES)}, order {generator.randrange(10**5)}"
        kept = [label for label in labels if generator.random() > FORGOTTEN_LABELS]
        tickets.append({"text": text, "tags": kept})
    return pd.DataFrame(tickets)


if __name__ == "__main__":
    study = {
        "name": "tickets",
        "tasks": {
            "tags": {"kind": "multilabel", "text": "text", "label": "tags", "train": make_tickets(800)}
        },
        "recipe": {"encoder": "google/bert_uncased_L-2_H-128_A-2"},
        "search": {"trials": 2, "checkpoints": 2},
    }
    tunesemble.run(study, out="runs/tickets")
    model = tunesemble.load("runs/tickets/export")
    print(model.predict(["hello, the parcel is late, you charged me twice", "good morning, thanks"]).round(2))
    scores = model.evaluate(make_tickets(300, seed=1))
    for name, each in {scores["metric"]: scores, **scores["others"]}.items():
        print(f"{name}: {each['score']:.3f} ({each['low']:.3f} to {each['high']:.3f})")
