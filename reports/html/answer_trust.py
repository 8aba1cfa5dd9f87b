"""Can I trust that?"""

from datetime import UTC, datetime
from typing import Any

import pandas as pd

from tunesemble.ensembling.scores import rechecked
from tunesemble.reports.html.blocks import (
    Answer,
    Block,
    Table,
    Verdict,
    signed,
    with_interval,
)
from tunesemble.reports.html.confidence import confidence_panel
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.row_notes import split_notes
from tunesemble.reports.summary import trust_facts
from tunesemble.reports.trust import judge

GUIDE = (
    "The search chose what looked best on dev, so dev overestimates. The holdout does not, as long as "
    "nothing is changed in response: each time another model is scored on it counts as an opening."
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
    panels = [panel for task in evidence.tasks if (panel := confidence_panel(task))]
    return Answer(_verdict(evidence), GUIDE, panels, blocks)


def _agreement(task: TaskEvidence) -> dict[str, Any]:
    dev, holdout = task.dev.score, task.holdout.score if task.holdout else None
    return {
        "task": task.name,
        **with_interval("dev", task.dev),
        **with_interval("holdout", task.holdout),
        "holdout minus dev": None if dev is None or holdout is None else holdout - dev,
        "optimism": task.result and task.result.dev_optimism,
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
        # A study of format 1 did not count them.
        | ({"near copies": sum(task["near_copies"].values())} if "near_copies" in task else {})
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
        "texts with more than one label. Near copies are dev and holdout rows much like a training row."
        + ("" if overlaps else " No example was in two of a task's files.")
        + ("" if dropped else " No row was dropped.")
        + "".join(f" {name}: {line}." for name, task in facts.items() for line in split_notes(task))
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
    models = {evidence.distillation.digest: "the distilled model"} if evidence.distillation else {}
    models |= {evidence.selection.digest: "this ensemble"} if evidence.selection else {}
    rows: list[dict[str, Any]] = []
    for count, opening in enumerate(evidence.openings, 1):
        when = opening.created and f"{datetime.fromtimestamp(opening.created, UTC):%Y-%m-%d %H:%M} UTC"
        row: dict[str, Any] = {
            "opening": count,
            "when": when or None,
            "model": models.get(opening.digest, "another"),
        }
        # An opening that was interrupted has no scores, but it counts.
        rows += [
            row | {"task": name} | with_interval("holdout", rechecked(task.metric, scores.holdout))
            for name, scores in (opening.tasks or {}).items()
            if (task := evidence.folder.tasks.get(name))
        ] or [row]
    return pd.DataFrame(rows)


def _verdict(evidence: Evidence) -> Verdict:
    facts = {t.name: trust_facts(evidence.folder, t.name, t.dev, t.holdout) for t in evidence.tasks}
    trust = judge(facts, len(evidence.openings))
    return Verdict(" ".join(trust.sentences), "good" if trust.answer == "yes" else "caution")
