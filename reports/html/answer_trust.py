"""Can I trust that?"""

import math
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from tunesemble.reports.html.blocks import (
    Answer,
    Block,
    Table,
    Verdict,
    counted,
    listed,
    signed,
    with_interval,
)
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.terminal import number

FEW_ROWS = 200  # an accuracy's interval is then up to 14 points wide
GUIDE = (
    "The search chose what looked best on dev, so dev flatters. The holdout does not, as long as nothing is "
    "changed in response to it: each time another model is scored on it counts as an opening."
)


def answer(evidence: Evidence) -> Answer:
    agreement = pd.DataFrame([_agreement(task) for task in evidence.tasks]).dropna(axis=1, how="all")
    note = (
        "An ensemble's dev score is out of fold: each row is predicted by an ensemble chosen without it. "
        "Optimism is how much better the score looks without that care, and has already been taken off."
    )
    blocks: list[Block] = [
        Table(
            "dev-and-holdout",
            "Dev against holdout",
            agreement,
            note if evidence.selection else "",
            {"holdout minus dev": signed},
        ),
        *data_tables(evidence.folder.manifest["data"]),
        Table(
            "openings",
            "Openings of the holdout",
            _openings(evidence),
            layout="wide" if len(evidence.openings) > 1 else "folded",
        ),
    ]
    return Answer(_verdict(evidence), GUIDE, blocks=blocks)


def _agreement(task: TaskEvidence) -> dict[str, Any]:
    return {
        "task": task.name,
        **with_interval("dev", task.dev),
        **with_interval("holdout", task.holdout),
        "holdout minus dev": task.holdout and task.holdout["score"] - task.dev["score"],
        "optimism": task.result and task.result["dev_optimism"],
    }


def data_tables(facts: dict[str, Any]) -> list[Block]:
    rows = [
        {
            "task": name,
            **task["rows"],
            "skipped": task["skipped"],
            "duplicates": sum(task["duplicates"].values()),
            "conflicts": sum(task["conflicts"].values()),
        }
        for name, task in facts.items()
    ]
    overlaps = [
        {"task": name, "files": files.replace("/", " and "), "rows": count}
        for name, task in facts.items()
        for files, count in task["overlaps"].items()
        if count
    ]
    dropped = [
        {"task": name, "split": drop["split"], "rows": drop["rows"], "because": drop["why"]}
        for name, task in facts.items()
        for drop in task["dropped"]
    ]
    note = (
        "Skipped rows had no label or no text. Duplicates repeat a text within a split, and conflicts are "
        "texts with more than one label."
        + ("" if overlaps else " No example was in two of a task's files.")
        + ("" if dropped else " No row was dropped.")
    )
    return [
        Table("rows", "Rows", pd.DataFrame(rows), note),
        Table(
            "overlaps",
            "Examples that were in two files",
            pd.DataFrame(overlaps),
            "Among train, dev and holdout one copy was dropped, so none helps a score. Test rows stay.",
        ),
        Table("dropped", "Rows that were dropped", pd.DataFrame(dropped), "No score includes them."),
    ]


def _openings(evidence: Evidence) -> pd.DataFrame:
    current = evidence.selection and evidence.selection["digest"]
    return pd.DataFrame(
        {
            "opening": count,
            "when": f"{datetime.fromtimestamp(opening['created'], UTC):%Y-%m-%d %H:%M} UTC",
            "model": "this ensemble" if opening["digest"] == current else "another",
            "task": name,
            **with_interval("holdout", scores.get("holdout")),
        }
        for count, opening in enumerate(evidence.openings, 1)
        # An opening that was interrupted has no scores, but it counts.
        for name, scores in opening.get("tasks", {None: {}}).items()
    )


def _shortfall(task: TaskEvidence, holdout: dict[str, Any]) -> float:
    """How far the holdout falls short of dev, in 95% margins of their difference."""
    margin = math.hypot(*((scores["high"] - scores["low"]) / 2 for scores in (task.dev, holdout)))
    return task.sign * (task.dev["score"] - holdout["score"]) / (margin or math.inf)


def _verdict(evidence: Evidence) -> Verdict:
    facts, openings = evidence.folder.manifest["data"], len(evidence.openings)
    scored = [(task, task.holdout) for task in evidence.tasks if task.holdout]
    doubts = []
    if absent := [task.name for task in evidence.tasks if not facts[task.name]["rows"]["holdout"]]:
        doubts.append(f"There is no holdout for {listed(absent)}, so expect less on new data than dev says.")
    if waiting := [t.name for t in evidence.tasks if not t.holdout and t.name not in absent]:
        which = f" for {listed(waiting)}" if scored or absent else ""
        doubts.append(f"Not yet: this model has not been scored on the holdout{which}, and dev flatters.")
    for side, word in ((1, "worse"), (-1, "better")):
        if apart := [task.name for task, holdout in scored if side * _shortfall(task, holdout) > 1]:
            doubts.append(f"On {listed(apart)} the holdout is {word} than dev by more than luck explains.")
    if openings > 1:
        doubts.append(f"The holdout has been opened {openings} times; choosing among those scores flatters.")
    lost = sum(d["rows"] for task in facts.values() for d in task["dropped"] if d["split"] != "train")
    remarks = [f"The scores leave out {counted(lost, 'dropped row')} of dev or holdout."] if lost else []
    if small := [(h["high"] - h["low"], task.name) for task, h in scored if h["rows"] < FEW_ROWS]:
        width, name = max(small)
        remarks.append(f"The holdout is small, though: the interval for {name} is {number(width)} wide.")
    if doubts:
        return Verdict(" ".join(doubts + remarks), "caution")
    return Verdict(
        " ".join(["Yes: dev and holdout agree within luck, and the holdout was opened once.", *remarks]),
        "good",
    )
