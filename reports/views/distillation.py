"""What `distill` prints."""

from typing import Any

from rich.filesize import decimal as size

from tunesemble.ensembling.export.distillation import Distillation
from tunesemble.reports.terminal import number, opened_times, ranged, say, score_notes, show_table


def show(result: dict[str, Any]) -> None:
    student = Distillation.model_validate(result)
    show_table(
        ["task", "dev", "ensemble's dev", "holdout (95%)", "ensemble's holdout", "difference", "faster"],
        (
            [
                f"{name} ({task.metric})",
                ranged(task.dev),
                number(task.ensemble.dev),
                ranged(task.holdout),
                number(task.ensemble.holdout.score if task.ensemble.holdout else None),
                ranged(task.ensemble.holdout.gain if task.ensemble.holdout else None, "+"),
                f"{task.speed_up:.1f}x",
            ]
            for name, task in student.tasks.items()
        ),
    )
    for name, task in student.tasks.items():
        for note in score_notes(task.dev_not_measured, task.holdout):
            say(f"{name}: {note}")
    say(
        f"{size(student.bytes)} instead of {size(student.ensemble_bytes)}. "
        f"{opened_times(student.holdout_openings)}"
    )
    say(f"The model is in {student.export}")
