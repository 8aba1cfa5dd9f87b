"""Whether a task's probabilities mean what they say, and what abstaining would buy."""

import pandas as pd

from tunesemble.core.scores import Reliability
from tunesemble.reports.html.blocks import Block, Panel, Plot, Table, percent
from tunesemble.reports.html.evidence import TaskEvidence
from tunesemble.reports.html.plots import draw_coverage, draw_reliability
from tunesemble.reports.terminal import number


def confidence_panel(task: TaskEvidence) -> Panel | None:
    """None for scores, and until an ensemble is chosen."""
    known = {
        "dev": task.selected.contest.reliability if task.selected else None,
        "holdout": task.holdout.reliability if task.holdout else None,
    }
    splits = {split: found for split, found in known.items() if found}
    if not splits:
        return None
    bins = pd.DataFrame({"split": split, **row.to_dict()} for split in splits for row in splits[split].bins)
    cutoffs = pd.DataFrame(
        {"split": split, **row.to_dict()} for split in splits for row in splits[split].cutoffs
    )
    blocks: list[Block] = [
        Plot(
            "reliability",
            "Reliability",
            bins,
            draw_reliability,
            "Rows in ten bins by confidence. Below the orange line the model is too sure of itself.",
        ),
        Plot(
            "coverage",
            "Accuracy against coverage",
            cutoffs,
            draw_coverage,
            "What you gain by answering only the surest rows. Each dot is a cutoff.",
        ),
        Table(
            "abstaining",
            "Cutoffs for abstaining",
            _cutoff_table(splits),
            "Given to `predict` as `--abstain-below`, a cutoff leaves blank each prediction whose confidence "
            "is lower. Coverage is the share of rows still answered. Choose by the dev columns.",
            {"abstain below": "{:g}".format} | {f"{split} coverage": percent for split in splits},
            layout="folded",
        ),
    ]
    errors = " and ".join(
        f"{number(found.error)} on {split} (luck alone gives {number(found.error_by_luck)})"
        for split, found in splits.items()
    )
    verdict = f"The calibration error, the mean gap between confidence and accuracy, is {errors}."
    if task.task.kind == "multilabel":
        verdict += " Here each predicted label counts as a row, and abstaining leaves out that label."
    return Panel(task.name, verdict, blocks)


def _cutoff_table(splits: dict[str, Reliability]) -> pd.DataFrame:
    rows: dict[float, dict[str, float]] = {}
    for split, found in splits.items():
        for cutoff in found.cutoffs:
            row = rows.setdefault(cutoff.abstain_below, {"abstain below": cutoff.abstain_below})
            row |= {f"{split} coverage": cutoff.coverage, f"{split} accuracy": cutoff.accuracy}
    return pd.DataFrame(rows.values())
