"""What `convert` prints."""

from typing import Any

from tunesemble.core.scores import Comparison
from tunesemble.reports.terminal import ranged, say


def show(result: dict[str, Any]) -> None:
    say(f"Wrote {result['folder']} ({result['bytes'] / 1e6:,.1f} MB).")
    for name, task in result["tasks"].items():
        before = "before quantising, " if result["int8"] else ""
        say(f"{name}: {before}it gave the export's predictions on {task['checked_rows']} rows")
        if result["int8"]:
            exact = Comparison.model_validate(task["exact"])
            say(
                f"  {task['metric']} on {task['dev_rows']} dev rows: {task['dev']:.4g} in int8 and "
                f"{exact.score:.4g} before; gain: {ranged(exact.gain, '+')}"
            )
    for note in result["notes"]:
        say(note)
