"""Where is it wrong?"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tunesemble.core.data.kinds.label_sets import joined_labels
from tunesemble.core.reliability import confidences
from tunesemble.ensembling.combine.kinds import KINDS
from tunesemble.reports.html.blocks import (
    Answer,
    Block,
    Confusion,
    Panel,
    Plot,
    Table,
    Verdict,
    percent,
    shortened,
)
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.html.plots import draw_predicted, draw_residuals
from tunesemble.reports.terminal import number

MOST_CLASSES_IN_A_GRID = 12
WORST_SAVED, WORST_SHOWN = 200, 5
BINS = 25
GUIDE = (
    "These are the model's predictions for dev, the rows on which it was chosen, so new rows may do worse. "
    "The worst examples are worth reading: a confident mistake is often a wrong label."
)
CLASS_NOTE = (
    "Precision: of the rows given this class, the share that have it. "
    "Recall: of the rows that have it, the share found. F1 joins the two."
)


class Findings(NamedTuple):
    panel: Panel
    # The model's errors over those of one answer for every text, so that tasks can be compared.
    relative_error: float


def answer(evidence: Evidence) -> Answer:
    findings = [FINDINGS[task.task.kind](task) for task in evidence.tasks]
    worst = max(findings, key=lambda each: each.relative_error).panel
    opening = f"It has most left to learn on {worst.task}. " if len(findings) > 1 else ""
    return Answer(Verdict(opening + worst.verdict), GUIDE, [each.panel for each in findings])


def _texts(task: TaskEvidence) -> pd.DataFrame:
    texts = task.examples.filter(["id", "text_a", "text_b"])
    return texts.rename(columns={"text_a": "text", "text_b": "second text"})


def _worst(title: str, rows: pd.DataFrame, note: str = "") -> Table:
    return Table(
        "worst", title, rows, note, {"confidence": percent}, rows_shown=WORST_SHOWN, quotes_rows=True
    )


def decision_table(task: TaskEvidence) -> pd.DataFrame:
    names, decisions = np.array(task.task.classes, object), task.predictions.argmax(1)
    return _texts(task).assign(
        label=names[task.examples["label"]],
        predicted=names[decisions],
        confidence=confidences(task.combined, decisions),
    )


def class_table(task: TaskEvidence) -> pd.DataFrame:
    """Weakest first. A class that dev lacks has no scores, and goes last."""
    report = KINDS[task.task.kind].report(task.predictions, task.labels)
    assert report
    table = pd.DataFrame({"class": task.task.classes, "dev rows": report["support"]})
    for column, key in (("precision", "precision"), ("recall", "recall"), ("F1", "f1")):
        table[column] = pd.Series(report[key]).where(table["dev rows"] > 0)
    if task.holdout and (held := task.holdout.classes):
        table["holdout rows"] = held.support
        table["holdout F1"] = pd.Series(held.f1).where(table["holdout rows"] > 0)
    return table.sort_values(["F1", "dev rows"], ascending=[True, False])


def _of_classes(task: TaskEvidence) -> Findings:
    decisions, classes = decision_table(task), class_table(task)
    pairs = decisions.rename(columns={"label": "true"}).value_counts(["true", "predicted"])
    pairs = pairs.reset_index(name="rows")
    confused = pairs[pairs["true"] != pairs["predicted"]]
    mistakes = decisions[decisions["label"] != decisions["predicted"]]
    blocks: list[Block] = [
        Table("classes", "Classes, weakest first", classes, CLASS_NOTE, bar="F1", layout="shared"),
        Confusion("confusion", "Confusions", pairs, task.task.classes)
        if len(task.task.classes) <= MOST_CLASSES_IN_A_GRID
        else Table("confusion", "The commonest confusions", confused, rows_shown=8),
        _worst("The most confident mistakes", mistakes.nlargest(WORST_SAVED, "confidence")),
    ]
    verdict = f"It gets {len(mistakes):,} of {len(decisions):,} dev rows wrong"
    if len(confused):
        true, predicted, rows = (shortened(str(value), 60) for value in confused.iloc[0])
        verdict += f", most often by taking “{true}” for “{predicted}” ({rows} of them)"
    if missed := int((classes["recall"] == 0).sum()):
        verdict += f". It never gets {missed:,} of the {classes['recall'].count():,} classes in dev right"
    guessing_mistakes = len(decisions) - classes["dev rows"].max()
    return Findings(Panel(task.name, f"{verdict}.", blocks), len(mistakes) / guessing_mistakes)


def _of_label_sets(task: TaskEvidence) -> Findings:
    truth, decisions = task.labels > 0, task.predictions > 0.5
    missed, extra = truth & ~decisions, decisions & ~truth
    labels = class_table(task).rename(columns={"class": "label"})
    if task.selected:
        labels["threshold"] = pd.Series(task.selected.combiner.final_threshold)
    rows = _texts(task).assign(
        labels=joined_labels(task.task, truth),
        missed=joined_labels(task.task, missed),
        extra=joined_labels(task.task, extra),
        error=(abs(truth - task.combined) * (missed | extra)).sum(1),
    )
    mistakes = rows[(missed | extra).any(1)]
    note = "The error sums, over the missed and extra labels, how far each probability is from the truth."
    blocks: list[Block] = [
        Table("classes", "Labels, weakest first", labels, CLASS_NOTE.replace("class", "label"), bar="F1"),
        _worst("The worst mistakes", mistakes.nlargest(WORST_SAVED, "error"), note),
    ]
    verdict = (
        f"Of the {truth.sum():,} labels on {len(rows):,} dev rows it misses {missed.sum():,}, and it adds "
        f"{extra.sum():,} wrong ones. {percent(1 - len(mistakes) / len(rows))} of the rows are wholly right"
    )
    if never := int((labels["recall"] == 0).sum()):
        verdict += f". It never finds {never:,} of the {labels['recall'].count():,} labels in dev"
    guessing_mistakes = np.minimum(truth.sum(0), (~truth).sum(0)).sum()
    return Findings(Panel(task.name, f"{verdict}.", blocks), (missed | extra).sum() / guessing_mistakes)


def residual_table(errors: pd.Series) -> pd.DataFrame:
    counts, edges = np.histogram(errors, BINS)
    return pd.DataFrame({"from": edges[:-1], "to": edges[1:], "rows": counts})


def _of_scores(task: TaskEvidence) -> Findings:
    rows = _texts(task).assign(label=task.examples["label"], predicted=task.predictions.astype(float))
    errors, labels = rows["predicted"] - rows["label"], rows["label"]
    worst = rows.loc[errors.abs().nlargest(WORST_SAVED).index]
    blocks: list[Block] = [
        Plot("predicted", "Predicted against label", rows[["id", "label", "predicted"]], draw_predicted),
        Plot("residuals", "Errors", residual_table(errors), draw_residuals),
        _worst("The largest errors", worst),
    ]
    verdict = (
        f"It is off by {number(errors.abs().mean())} on average, on labels from {labels.min():g} to "
        f"{labels.max():g}, and by over {number(errors.abs().quantile(0.9))} in one row of ten."
    )
    guessing_error = (labels - labels.median()).abs().mean()
    return Findings(Panel(task.name, verdict, blocks), errors.abs().mean() / guessing_error)


FINDINGS = {"classification": _of_classes, "regression": _of_scores, "multilabel": _of_label_sets}
