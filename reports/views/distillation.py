"""What `distill` prints."""

from typing import Any

from rich.filesize import decimal as size

from tunesemble.ensembling.export.distillation import Distillation, Tried
from tunesemble.reports.terminal import number, opened_times, ranged, say, score_notes, show_table


def show(result: dict[str, Any]) -> None:
    model = Distillation.model_validate(result)
    show_table(
        ["candidate", "dev loss", *(f"{name} on dev" for name in model.tasks), ""],
        (
            [_title(each), number(each.loss), *map(number, each.dev.values()), "chosen" * each.chosen]
            for each in model.tried
        ),
    )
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
            for name, task in model.tasks.items()
        ),
    )
    for name, task in model.tasks.items():
        for note in score_notes(task.dev_not_measured, task.holdout):
            say(f"{name}: {note}")
    for note in model.notes:
        say(note)
    if model.learnt_dev:
        say("It then learnt from dev too. The dev scores are from before.")
    say("It was chosen on dev, so only the holdout's score is unbiased.")
    say(
        f"{size(model.bytes)} instead of {size(model.ensemble_bytes)}. {opened_times(model.holdout_openings)}"
    )
    say(f"The model is in {model.export}")


def _title(tried: Tried) -> str:
    if tried.method == "checkpoint":
        return tried.checkpoints[0]
    return f"soup of {len(tried.checkpoints)}" if tried.method == "soup" else tried.method
