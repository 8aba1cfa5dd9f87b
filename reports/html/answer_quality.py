"""How good is the model?"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.metrics import METRICS
from tunesemble.core.store.records import first_baseline
from tunesemble.reports.html.blocks import Answer, Panel, Plot, Table, Verdict, listed, signed, with_interval
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.html.plots import draw_intervals
from tunesemble.reports.terminal import number

BASELINES = {"best_single": "best single", "first_trial": "first trial"}
MEANINGS = {
    "accuracy": "Accuracy is the share of rows that get the right class",
    "macro_f1": "Macro F1 runs from 0 to 1 and counts every class alike, however rare",
    "matthews": "Matthews correlation is 1 if every class is right",
    "average_precision": "Average precision is 1 if every positive row is ranked above every negative",
    "log_loss": "Log loss punishes confident mistakes, and lower is better",
    "pearson": "Pearson correlation is 1 if predictions rise exactly in step with labels",
    "spearman": "Spearman correlation is 1 if predictions put rows in the labels' order",
    "rmse": "RMSE is the typical error in the label's own units, and lower is better",
}
GUIDE = (
    "The holdout is rows that no training and no choice has seen; dev is the rows used to compare trials. "
    "Each score has a 95% interval: the range in which the score on more such data is likely to lie. "
    "The first trial is what you would have had without a search, and the best single checkpoint without "
    "an ensemble."
)


def answer(evidence: Evidence) -> Answer:
    scores = pd.concat([score_table(task) for task in evidence.tasks], ignore_index=True)
    note = (
        "The gain is the ensemble's over that model on the same holdout rows; positive is better. "
        "If its interval includes 0, it may be luck. The first trial's dev score is its best, which flatters."
    )
    table = Table(
        "scores",
        "All scores",
        scores.dropna(axis=1, how="all"),
        note if any(task.holdout for task in evidence.tasks) else "",
        {"gain": signed},
        rows_shown=30,
    )
    return Answer(
        _verdict(evidence.tasks), GUIDE, [_panel(task) for task in evidence.tasks], [table], side_by_side=True
    )


def score_table(task: TaskEvidence) -> pd.DataFrame:
    def row(model: str, dev: float, holdout: Any = None, gain: Any = None) -> dict[str, Any]:
        names = {"task": task.name, "metric": task.task.metric, "model": model}
        return names | {"dev": dev} | with_interval("holdout", holdout) | with_interval("gain", gain)

    model = "ensemble" if task.result else "best so far"
    rows = [row(model, task.dev["score"], task.holdout) | with_interval("dev", task.dev)]
    if task.result:
        for key, title in BASELINES.items():
            baseline = task.result[key]
            reach = baseline["holdout_interval"]
            holdout = reach and {"score": baseline["holdout"], **reach}
            rows.append(row(title, baseline["dev"], holdout, baseline["holdout_gain"]))
    elif first := first_baseline(task.trials, task.task):
        rows.append(row(BASELINES["first_trial"], first.scores[task.name]))
    return pd.DataFrame(rows)


def guessing_score(task: TaskEvidence) -> float:
    """On dev, of one answer for every text: the training classes' shares, or the mean label."""
    guess = np.array(task.task.mean)
    if task.task.classes:
        counts = np.array(list(task.folder.manifest["data"][task.name]["balance"]["train"].values()))
        guess = counts / counts.sum()
    labels = task.examples["label"].to_numpy()
    return METRICS[task.task.metric].score(np.broadcast_to(guess, (len(labels), *guess.shape)), labels)


def _panel(task: TaskEvidence) -> Panel:
    split = "holdout" if task.holdout else "dev"
    rows = score_table(task).dropna(subset=split).filter(regex=f"^model|^{split}")
    rows = rows.rename(columns=lambda column: column.replace(split, "score"))
    size = task.holdout["rows"] if task.holdout else len(task.examples)
    plot = Plot("scores", f"On {size:,} {split} rows", rows, partial(draw_intervals, label=task.task.metric))
    meaning = MEANINGS.get(task.task.metric, f"The metric is {task.task.metric}")
    guessing = f"Guessing without reading would score {number(guessing_score(task))} on dev."
    return Panel(task.name, f"{meaning}. {guessing}", [plot])


def _verdict(tasks: list[TaskEvidence]) -> Verdict:
    sentences = []
    if scored := [f"{number(t.holdout['score'])} on {t.name}" for t in tasks if t.holdout]:
        sentences.append(f"On unseen rows it scores {listed(scored)}.")
    if unscored := [f"{number(t.dev['score'])} on {t.name}" for t in tasks if not t.holdout]:
        sentences.append(f"On dev, which flatters, it scores {listed(unscored)}.")
    gains = {t.name: gain for t in tasks if t.result and (gain := t.result["first_trial"]["holdout_gain"])}
    if better := [name for name, gain in gains.items() if gain["low"] > 0]:
        sentences.append(f"It clearly beats the first trial on {listed(better)}.")
    if worse := [name for name, gain in gains.items() if gain["high"] < 0]:
        sentences.append(f"It is clearly worse than the first trial on {listed(worse)}.")
    if gains and not better and not worse:
        sentences.append("That is within luck of the first trial.")
    weak = [
        t.name
        for t in tasks
        if min(t.sign * (t.dev[end] - guessing_score(t)) for end in ("low", "high")) <= 0
    ]
    if weak:
        sentences.append(f"On {listed(weak)} it is not clearly better than guessing.")
    return Verdict(" ".join(sentences), "caution" if weak or worse else "neutral" if unscored else "good")
