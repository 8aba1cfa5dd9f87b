"""Results as terminal tables. All goes through `plain`, so users' text is never markup or an escape code."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal as size
from rich.table import Table
from rich.text import Text

MOST_TRIALS_SHOWN = 40
MOST_CLASSES_SHOWN = 12


def plain(text: object) -> Text:
    return Text(
        "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))
    )


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=None if is_terminal else 240)


def say(text: object, stderr: bool = False) -> None:
    console(stderr).print(plain(text), soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)
    console().print()


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    value += 0.0  # -0.0 becomes 0.0
    return f"{value:{sign}.3f}" if 5e-4 <= abs(value) < 1e5 or value == 0 else f"{value:{sign}.2g}"


def ranged(scores: dict[str, Any] | None, sign: str = "") -> str:
    if not scores:
        return "-"
    return (
        f"{number(scores['score'], sign)} ({number(scores['low'], sign)} to {number(scores['high'], sign)})"
    )


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h{minutes % 60:02d}m"
        if minutes >= 60
        else f"{minutes}m{rest:02d}s"
        if minutes
        else f"{rest}s"
    )


def settings(values: dict[str, Any]) -> str:
    def short(value: Any) -> str:
        return (
            f"{value:.3g}"
            if isinstance(value, float)
            else "+".join(value)
            if isinstance(value, list)
            else str(value)
        )

    return " ".join(f"{key}={short(value)}" for key, value in values.items()) or "the fixed recipe"


def show_check(result: dict[str, Any]) -> None:
    tasks = result["tasks"]
    show_table(
        ["task", "metric", "train", "dev", "holdout", "test", "skipped", "truncated"],
        (
            [
                name,
                task["metric"],
                *task["rows"].values(),
                task["skipped"],
                f"{sum(task['truncated'].values())} at {task['max_length']} tokens",
            ]
            for name, task in tasks.items()
        ),
    )
    for name, task in tasks.items():
        for line in _data_notes(task):
            say(f"{name}: {line}")
    disk = {key: size(value) for key, value in result["disk_bytes"].items()}
    say(f"\nSpace: {', '.join(result['space']) or 'nothing to search'}.")
    say(f"Trials: {result['trials'] or 'as many as the time allows'}.")
    say(
        f"Disk: up to {disk['weights']} of checkpoints ({disk['checkpoint']} each), {disk['running_trial']} "
        f"for each running trial and {disk['export']} for the export."
    )
    seconds = {key: duration(value) for key, value in result["seconds"].items()}
    say(
        f"Time on this machine, roughly: {seconds['trial']} a trial; "
        f"{seconds['search']} in all, less with pruning."
    )
    for note in result["notes"]:
        say(note)


def _dropped(dropped: dict[str, Any]) -> str:
    return f"{dropped['rows']} {dropped['split']} rows were dropped because {dropped['why']}"


def _data_notes(task: dict[str, Any]) -> Iterable[str]:
    if task["classes"]:
        counts = sorted(task["balance"]["train"].items(), key=lambda item: -item[1])
        shown = ", ".join(f"{name} ({count})" for name, count in counts[:MOST_CLASSES_SHOWN])
        more = f", ... the rarest with {counts[-1][1]}" if len(counts) > MOST_CLASSES_SHOWN else ""
        yield f"{len(counts)} classes: {shown}{more}"
    else:
        yield "labels from {:g} to {:g}".format(*task["range"]["train"])
    for key, title in (
        ("duplicates", "duplicate rows"),
        ("conflicts", "texts with conflicting labels"),
        ("overlaps", "examples in two files"),
    ):
        if found := [f"{count} in {where}" for where, count in task[key].items() if count]:
            yield f"{title}: {', '.join(found)}"
    for dropped in task["dropped"]:
        yield _dropped(dropped)
    for split, lines in task["skipped_lines"].items():
        yield f"skipped for want of a label or text, in the {split} file: line {', '.join(map(str, lines))}"


def show_training(result: dict[str, Any]) -> None:
    tasks = list(result["dev"])
    rows = [
        [f"{point['progress']:.0%}", *(number(point["dev"][task]) for task in tasks)]
        for point in result["curve"]
    ]
    show_table(["dev after", *tasks], [*rows, ["best", *map(number, result["dev"].values())]])


def show_status(status: dict[str, Any]) -> None:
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
    running = " The study is running." if status["running"] else ""
    say(
        f"{_counts(status['trials'])}, in {duration(status['seconds'])}. "
        f"{_openings(status['holdout_openings'])}{running}"
    )


def _spread(scores: dict[str, Any] | None) -> str:
    return (
        "-"
        if scores is None
        else number(scores["mean"]) + ("" if scores["std"] is None else f" ± {number(scores['std'])}")
    )


def _counts(trials: dict[str, int]) -> str:
    return "Trials: " + ", ".join(f"{count} {state}" for state, count in trials.items())


def _openings(count: int) -> str:
    return f"The holdout has been opened {count} time{'' if count == 1 else 's'}."


def show_selection(selection: dict[str, Any]) -> None:
    for name, task in selection["tasks"].items():
        contest = task["contest"]
        say(f"{name}: {contest['metric']}, from {task['candidates']} checkpoints\n")
        show_table(
            ["combiner", "in sample", "out of fold", "members (trial/step)"],
            (
                [
                    row["name"] + (" *" if row["name"] == contest["winner"] else ""),
                    number(row["in_sample"]),
                    number(row["out_of_fold"]),
                    " ".join(
                        f"{int(member.split('-')[1])}/{member.split('-')[3]}" for member in row["members"]
                    ),
                ]
                for row in contest["table"]
            ),
        )
        show_table(
            ["at most", "members", "out of fold", "rows a second", "size"],
            (
                [
                    row["limit"],
                    len(row["members"]),
                    number(row["out_of_fold"]),
                    f"{row['rows_per_second']:,.0f}",
                    size(row["bytes"]),
                ]
                for row in contest["by_size"]
            ),
        )
        say(f"* {contest['reason']}")
        say(
            f"Out of fold: {ranged(contest['dev'])}. "
            f"Gain over the best single checkpoint: {ranged(contest['gain'], '+')}."
        )
        say(f"The in-sample score flatters by about {number(contest['optimism'])}.\n")


def show_summary(summary: dict[str, Any]) -> None:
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
            say(f"{name}: {_dropped(dropped)}, and are in no score.")
    unfinished = {"unfinished": count} if (count := summary["unfinished_trials"]) else {}
    say(f"{_counts(summary['trials'] | unfinished)}. {_openings(summary['holdout_openings'])}")


def show_evaluation(result: dict[str, Any]) -> None:
    skipped = f"; {result['skipped']} without a label or text were skipped" if result["skipped"] else ""
    if result["unknown_classes"]:
        skipped += f"; {result['unknown_classes']} of classes that were not in training were left out"
    say(f"{result['metric']} {ranged(result)} on {result['rows']} rows{skipped}")
    if "against" in result:
        say(
            f"the other export: {ranged(result['against'])}; "
            f"gain over it: {ranged(result['against']['gain'], '+')}"
        )


def show_distillation(result: dict[str, Any]) -> None:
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
        f"{_openings(result['holdout_openings'])}"
    )
    say(f"The model is in {result['export']}")
