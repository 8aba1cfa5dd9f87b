"""What `run` and `export` print."""

from typing import Any

from tunesemble.reports.terminal import (
    dropped_rows,
    number,
    opened_times,
    ranged,
    say,
    show_table,
    trial_counts,
)


def show(summary: dict[str, Any]) -> None:
    rows = []
    for name, task in summary["tasks"].items():
        members = f"{task['combiner']} of {task['members']}"
        rows.append(
            [
                f"{name} ({task['metric']})",
                members,
                ranged({"score": task["dev"], **task["dev_interval"]}),
                ranged(task["holdout"]),
                "",
            ]
        )
        for key, title in (("best_single", "best single"), ("first_trial", "first trial, dev in sample")):
            baseline = task[key]
            holdout = baseline["holdout_interval"] and {
                "score": baseline["holdout"],
                **baseline["holdout_interval"],
            }
            rows.append(
                [
                    "",
                    title,
                    number(baseline["dev"]),
                    ranged(holdout),
                    ranged(baseline["holdout_gain"], "+"),
                ]
            )
    show_table(["task", "model", "dev, out of fold", "holdout (95%)", "ensemble's gain"], rows)
    for name, task in summary["tasks"].items():
        for dropped in task["dropped"]:
            say(f"{name}: {dropped_rows(dropped)}, and are in no score.")
    unfinished = {"unfinished": count} if (count := summary["unfinished_trials"]) else {}
    say(f"{trial_counts(summary['trials'] | unfinished)}. {opened_times(summary['holdout_openings'])}")
