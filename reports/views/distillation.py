"""What `distill` prints."""

from typing import Any

from rich.filesize import decimal as size

from tunesemble.reports.terminal import number, opened_times, ranged, say, show_table


def show(result: dict[str, Any]) -> None:
    show_table(
        ["task", "dev", "ensemble's dev", "holdout (95%)", "ensemble's holdout", "difference", "faster"],
        (
            [
                f"{name} ({task['metric']})",
                ranged(task["dev"]),
                number(task["ensemble"]["dev"]),
                ranged(task["holdout"]),
                number((task["ensemble"]["holdout"] or {}).get("score")),
                ranged((task["ensemble"]["holdout"] or {}).get("gain"), "+"),
                f"{task['speed_up']:.1f}x",
            ]
            for name, task in result["tasks"].items()
        ),
    )
    say(
        f"{size(result['bytes'])} instead of {size(result['ensemble_bytes'])}. "
        f"{opened_times(result['holdout_openings'])}"
    )
    say(f"The model is in {result['export']}")
