"""What `evaluate` prints."""

from typing import Any

from tunesemble.reports.terminal import ranged, say


def show(result: dict[str, Any]) -> None:
    skipped = f"; {result['skipped']} without a label or text were skipped" if result["skipped"] else ""
    if result["unknown_classes"]:
        skipped += f"; {result['unknown_classes']} of classes that were not in training were left out"
    say(f"{result['metric']} {ranged(result)} on {result['rows']} rows{skipped}")
    if "against" in result:
        say(
            f"the other export: {ranged(result['against'])}; "
            f"gain over it: {ranged(result['against']['gain'], '+')}"
        )
