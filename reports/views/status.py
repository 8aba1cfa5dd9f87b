"""What `status` and `search` print."""

from typing import Any

from tunesemble.reports.terminal import (
    duration,
    number,
    opened_times,
    say,
    settings,
    show_table,
    trial_counts,
)

MOST_TRIALS_SHOWN = 40


def show(status: dict[str, Any]) -> None:
    tasks, history = list(status["leaders"]), status["history"]
    if status["recipes"]:
        show_table(
            ["recipe", "seeds", *(f"{task} (mean ± sd)" for task in tasks), "training"],
            (
                [
                    settings(row["chosen"]),
                    row["seeds"],
                    *(_spread(row["dev"].get(task)) for task in tasks),
                    duration(row["seconds"]),
                ]
                for row in status["recipes"]
            ),
        )
        history = [row for row in history if row["state"] != "complete"]
    leading = {entry["trial"] for entry in status["leaders"].values()}
    shown = [
        row
        for index, row in enumerate(history)
        if row["trial"] in leading or index >= len(history) - MOST_TRIALS_SHOWN
    ]
    if shown:
        show_table(
            ["trial", "state", *tasks, "training", "recipe"],
            (
                [
                    row["trial"],
                    row["state"]
                    if row["state"] in ("complete", "failed")
                    else f"{row['state']} {row['progress']:.0%}",
                    *(number(row["dev"].get(task)) for task in tasks),
                    duration(row["seconds"]),
                    settings(row["chosen"]) + (f"\n{row['reason']}" if row["state"] == "failed" else ""),
                ]
                for row in shown
            ),
        )
    if len(shown) < len(history):
        say(f"{len(history) - len(shown)} earlier trials are left out; --json has all.")
    show_table(
        ["task", "metric", "best dev", "checkpoint"],
        (
            [task, entry["metric"], number(entry["score"]), entry["checkpoint"]]
            for task, entry in status["leaders"].items()
        ),
    )
    for task, entry in status["leaders"].items():
        if why := entry.get("not_measured"):
            say(f"{task}: dev cannot measure the score, so these figures serve only to rank trials: {why}.")
    running = " The study is running." if status["running"] else ""
    say(
        f"{trial_counts(status['trials'])}, in {duration(status['seconds'])}. "
        f"{opened_times(status['holdout_openings'])}{running}"
    )


def _spread(scores: dict[str, Any] | None) -> str:
    return (
        "-"
        if scores is None
        else number(scores["mean"]) + ("" if scores["std"] is None else f" ± {number(scores['std'])}")
    )
