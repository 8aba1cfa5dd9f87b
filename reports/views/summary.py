"""What `run` and `export` print."""

from collections.abc import Iterator
from typing import Any

from tunesemble.ensembling.export.baselines import BASELINES, title_of
from tunesemble.reports.summary import Summary, TaskSummary, against_baselines
from tunesemble.reports.terminal import (
    dropped_rows,
    number,
    opened_times,
    other_metrics,
    ranged,
    say,
    score_notes,
    show_table,
    trial_counts,
)


def show(result: dict[str, Any]) -> None:
    summary = Summary.model_validate(result)
    show_table(
        ["task", "model", "dev, out of fold", "holdout (95%)", "ensemble's gain"],
        (row for name, task in summary.tasks.items() for row in _rows(name, task)),
    )
    for name, task in summary.tasks.items():
        for note in score_notes(task.dev_not_measured, task.holdout):
            say(f"{name}: {note}")
        if task.holdout and task.holdout.others:
            say(f"{name}: on the holdout, {other_metrics(task.holdout)}.")
        if errors := task.calibration_error:
            say(
                f"{name}: calibration error {number(errors.dev)} on dev, "
                f"{number(errors.holdout)} on the holdout."
            )
        for dropped in task.dropped:
            say(f"{name}: {dropped_rows(dropped.to_dict())}, and are in no score.")
    if summary.with_dev:
        say(f"After dev was scored, {len(summary.with_dev)} of the members learnt from it too.")
    if standing := against_baselines(summary.tasks):
        say(f"Is the ensemble worth it? {' '.join(standing)}")
    if summary.trust:
        say(f"Can I trust the scores? {' '.join(summary.trust.sentences)}")
    unfinished = {"unfinished": summary.unfinished_trials} if summary.unfinished_trials else {}
    say(f"{trial_counts(summary.trials | unfinished)}. {opened_times(summary.holdout_openings)}")


def _rows(name: str, task: TaskSummary) -> Iterator[list[str]]:
    model = f"{task.combiner} of {task.members}"
    yield [f"{name} ({task.metric})", model, ranged(task.dev_estimate), ranged(task.holdout), ""]
    for key, baseline in task.baselines.items():
        yield [
            "",
            title_of(key) + (", dev in sample" if BASELINES[key].dev_in_sample else ""),
            number(baseline.dev),
            ranged(baseline.holdout_estimate),
            ranged(baseline.holdout_gain, "+"),
        ]
