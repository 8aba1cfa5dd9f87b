"""What is in it?"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd
from rich.filesize import decimal as size

from tunesemble.core.store.records import stored_bytes
from tunesemble.ensembling.records import Contest, ContestRow
from tunesemble.reports.html.answer_quality import against_best_single
from tunesemble.reports.html.blocks import (
    Answer,
    Block,
    Panel,
    Plot,
    Table,
    Verdict,
    percent,
)
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.html.plots import draw_cost
from tunesemble.reports.terminal import counted, listed, settings

GUIDE = (
    "A checkpoint is a model saved part-way through a trial, or at its end. An ensemble runs a few of them "
    "and combines their predictions by weight; in a cascade, later ones see only the rows still in doubt. "
    "Speeds were measured during the search, on its hardware."
)
FRONTIER_NOTE = "Cost is the work for a row, on average, as a multiple of the best single checkpoint's."
MEMBERS_NOTE = (
    "“Dev alone” is on the very rows that picked the member, so it can exceed the best single's score above."
)


def answer(evidence: Evidence) -> Answer:
    members = {member.name: member for task in evidence.tasks for member in task.members}
    trials = {member.trial for member in members.values()}
    encoders = sorted({trial.spec.recipe.encoder for trial in evidence.trials if trial.number in trials})
    speeds = sorted({_speed(task) for task in evidence.tasks})
    span = " to ".join(f"{speed:,.0f}" for speed in dict.fromkeys([speeds[0], speeds[-1]]))
    verdict = (
        f"{counted(len(members), 'checkpoint')} of {listed(encoders)} from {counted(len(trials), 'trial')}: "
        f"{size(stored_bytes(members.values()))} in all, "
        f"predicting about {span} rows a second."
    )
    guide = f"{GUIDE} {evidence.command('ensemble', '--max-cost', '2')} limits its work."
    return Answer(Verdict(verdict), guide, [_panel(task) for task in evidence.tasks])


def _speed(task: TaskEvidence) -> float:
    if task.selected:
        return task.selected.rows_per_second
    return 1 / task.members[0].row_seconds[task.name]


def member_table(task: TaskEvidence) -> pd.DataFrame:
    chosen = {trial.number: trial.proposal.chosen for trial in task.trials}
    weights = task.selected.weights if task.selected else [1.0]
    return pd.DataFrame(
        {
            "trial": member.trial,
            "step": member.step,
            "weight": weight,
            "dev alone": None if task.dev.score is None else member.scores[task.name],
            "size": stored_bytes([member]),
            "settings": settings(chosen[member.trial]),
        }
        for member, weight in zip(task.members, weights, strict=True)
    ).sort_values("weight", ascending=False, kind="stable")


def cost_table(contest: Contest, title: str, rows: Mapping[Any, ContestRow]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            title: key,
            "members": len(row.members),
            "cost": row.cost,
            "dev": contest.shown(row.out_of_fold),
            "in sample": contest.shown(row.in_sample),
            "seconds for 1,000 rows": 1000 / row.rows_per_second,
            "size": row.bytes,
        }
        for key, row in rows.items()
    )


def _by_size(contest: Contest) -> pd.DataFrame:
    return cost_table(contest, "at most", {row.limit: row for row in contest.by_size})


def _panel(task: TaskEvidence) -> Panel:
    formats: dict[str, Callable[[Any], str]] = {"weight": percent, "size": size}
    blocks: list[Block] = [
        Table("members", "Members", member_table(task), MEMBERS_NOTE, formats, bar="weight", layout="shared")
    ]
    if not task.selected:
        return Panel(
            task.name, f"The best checkpoint so far predicts {_speed(task):,.0f} rows a second.", blocks
        )
    contest = task.selected.contest
    # A selection from before there was a limit on cost has only the limits on members.
    frontier = {"none" if row.max_cost is None else f"{row.max_cost:g}": row for row in contest.frontier}
    costs = cost_table(contest, "max cost", frontier) if frontier else _by_size(contest)
    chosen = next((place for place, row in enumerate(contest.frontier) if row.chosen), len(costs) - 1)
    note = "Under tighter and looser limits; orange is the one chosen, and the band its 95% interval."
    draw = partial(draw_cost, dev=task.dev, chosen=chosen)
    blocks += [
        Plot("cost", "Score against serving cost", costs[costs["dev"].notna()], draw, note),
        Table("frontier", "What each limit gives", costs, FRONTIER_NOTE, formats, layout="folded"),
        Table(
            "combiners",
            "The ways of combining that competed",
            cost_table(contest, "combiner", {row.name: row for row in contest.table}),
            contest.reason,
            formats,
            rows_shown=len(contest.table),
            layout="folded",
        ),
    ]
    candidates = counted(task.selected.candidates, "checkpoint")
    verdict = (
        f"{counted(len(task.members), 'member')} out of {candidates}, "
        f"{size(task.selected.bytes)}, {_speed(task):,.0f} rows a second."
    )
    return Panel(task.name, " ".join([verdict, *against_best_single(task)]), blocks)
