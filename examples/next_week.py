"""A model scored on the latest tickets, then its successor a month later: `python examples/next_week.py`.

The tickets are synthetic. In the tenth week a queue is added. The studies go to runs/march and runs/april.
"""

import random
from datetime import date, timedelta

import pandas as pd

import tunesemble

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
TICKETS_A_DAY = 8
COMPLAINTS = {
    "billing": ["I was charged twice", "the invoice is wrong", "my card was declined"],
    "delivery": ["the parcel is late", "the driver never came", "it went to my old address"],
    "repair": ["the screen is cracked", "it will not switch on", "a button fell off"],
    "account": ["I forgot my password", "my login is blocked", "I cannot change my email"],
}
PRODUCTS = ["kettle", "lamp", "radio", "phone", "camera", "printer", "watch", "speaker", "heater", "tablet"]
TOWNS = ["Boston", "Dublin", "Leeds", "London", "Madrid", "Oslo", "Paris", "Rome", "Sydney", "Toronto"]


def tickets(weeks: int) -> pd.DataFrame:
    """All of them so far, so that a later table holds an earlier one's rows."""
    rng, rows = random.Random(0), []
    for day in range(7 * weeks):
        for _ in range(TICKETS_A_DAY):
            queue = rng.choice(list(COMPLAINTS)[: 3 if day < 7 * 9 else 4])
            order = f"{rng.choice(PRODUCTS)} {rng.randrange(10_000)} to {rng.choice(TOWNS)}"
            message = f"Order {rng.randrange(10_000)}, {order}: {rng.choice(COMPLAINTS[queue])}."
            rows.append((date(2025, 1, 1) + timedelta(day), message, queue))
    return pd.DataFrame(rows, columns=["opened", "message", "queue"])


def study(name: str, weeks: int, encoder: str, trials: int) -> dict:
    task = {"kind": "classification", "text": "message", "label": "queue", "train": tickets(weeks)}
    return {
        "name": name,
        "tasks": {"queue": task | {"time": "opened"}},  # Dev and the holdout are the latest tickets.
        "recipe": {"encoder": encoder, "epochs": 2},
        "search": {"trials": trials, "baselines": False},
    }


if __name__ == "__main__":
    march = tunesemble.run(study("march", 9, ENCODER, trials=3))
    # March's best recipe, on March's weights. No ticket that those saw is in April's dev or holdout.
    april = tunesemble.run(study("april", 13, "runs/march/export", trials=1), from_="runs/march")
    for summary in (march, april):
        holdout = summary["tasks"]["queue"]["holdout"]
        print(f"{summary['name']}: accuracy {holdout['score']:.3f} on the latest {holdout['rows']} tickets")
