"""What `train` prints."""

from typing import Any

from tunesemble.reports.terminal import number, show_table


def show(result: dict[str, Any]) -> None:
    tasks = list(result["dev"])
    rows = [
        [f"{point['progress']:.0%}", *(number(point["dev"][task]) for task in tasks)]
        for point in result["curve"]
    ]
    show_table(["dev after", *tasks], [*rows, ["best", *map(number, result["dev"].values())]])
