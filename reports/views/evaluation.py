"""What `evaluate` prints."""

from typing import Any

from tunesemble.core.scores import Comparison, Score
from tunesemble.reports.terminal import other_metrics, ranged, say


def show(result: dict[str, Any]) -> None:
    score = Score.model_validate(result)
    skipped = f"; {result['skipped']} without a label or text were skipped" if result["skipped"] else ""
    if result["unknown_classes"]:
        skipped += f"; {result['unknown_classes']} have a class that training lacked, and count as wrong"
    say(f"{result['metric']} {ranged(score)} on {result['rows']} rows{skipped}")
    if score.others:
        say(other_metrics(score))
    if score.not_measured:
        say(f"The reason: {score.not_measured}.")
    if score.note:
        say(f"Note that {score.note}.")
    if "against" in result:
        other = Comparison.model_validate(result["against"])
        say(f"the other export: {ranged(other)}; gain over it: {ranged(other.gain, '+')}")
