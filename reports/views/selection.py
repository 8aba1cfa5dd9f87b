"""What `ensemble` prints."""

from typing import Any

from rich.filesize import decimal as size

from tunesemble.reports.terminal import number, ranged, say, show_table


def show(selection: dict[str, Any]) -> None:
    for name, task in selection["tasks"].items():
        contest = task["contest"]
        say(f"{name}: {contest['metric']}, from {task['candidates']} checkpoints\n")
        show_table(
            ["combiner", "in sample", "out of fold", "members (trial/step)"],
            (
                [
                    row["name"] + (" *" if row["name"] == contest["winner"] else ""),
                    number(row["in_sample"]),
                    number(row["out_of_fold"]),
                    " ".join(
                        f"{int(member.split('-')[1])}/{member.split('-')[3]}" for member in row["members"]
                    ),
                ]
                for row in contest["table"]
            ),
        )
        show_table(
            ["at most", "members", "out of fold", "rows a second", "size"],
            (
                [
                    row["limit"],
                    len(row["members"]),
                    number(row["out_of_fold"]),
                    f"{row['rows_per_second']:,.0f}",
                    size(row["bytes"]),
                ]
                for row in contest["by_size"]
            ),
        )
        say(f"* {contest['reason']}")
        say(
            f"Out of fold: {ranged(contest['dev'])}. "
            f"Gain over the best single checkpoint: {ranged(contest['gain'], '+')}."
        )
        say(f"The in-sample score flatters by about {number(contest['optimism'])}.\n")
