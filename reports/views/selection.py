"""What `ensemble` prints."""

from typing import Any

from rich.filesize import decimal as size

from tunesemble.ensembling.records import Selection
from tunesemble.reports.terminal import number, ranged, say, show_table


def show(result: dict[str, Any]) -> None:
    selection = Selection.model_validate(result)
    short = {name: f"{source.trial}/{source.step}" for name, source in selection.sources.items()}
    for name, task in selection.tasks.items():
        contest = task.contest
        say(f"{name}: {contest.metric}, from {task.candidates} checkpoints\n")
        show_table(
            ["combiner", "in sample", "out of fold", "members (trial/step)"],
            (
                [
                    row.name + (" *" if row.name == contest.winner else ""),
                    number(contest.shown(row.in_sample)),
                    number(contest.shown(row.out_of_fold)),
                    " ".join(short[member] for member in row.members),
                ]
                for row in contest.table
            ),
        )
        show_table(
            ["at most", "members", "out of fold", "rows a second", "size"],
            (
                [
                    row.limit,
                    len(row.members),
                    number(contest.shown(row.out_of_fold)),
                    f"{row.rows_per_second:,.0f}",
                    size(row.bytes),
                ]
                for row in contest.by_size
            ),
        )
        if contest.frontier:
            show_table(
                ["max cost", "cost", "out of fold", "rows a second", "size", "members (share of rows)"],
                (
                    [
                        ("none" if row.max_cost is None else f"{row.max_cost:g}") + " *" * row.chosen,
                        f"{row.cost:.2f}",
                        number(contest.shown(row.out_of_fold)),
                        f"{row.rows_per_second:,.0f}",
                        size(row.bytes),
                        ", ".join(
                            f"{short[member]} ({share:.0%})"
                            for member, share in zip(row.members, row.reach or (), strict=True)
                        ),
                    ]
                    for row in contest.frontier
                ),
            )
        say(f"* {contest.reason}")
        if contest.not_measured:
            say(f"The dev score is not measured: {contest.not_measured}.\n")
            continue
        say(
            f"Out of fold: {ranged(contest.dev)}. "
            f"Gain over the best single checkpoint: {ranged(contest.gain, '+')}."
        )
        say(f"The in-sample score overestimates by about {number(contest.optimism)}.\n")
