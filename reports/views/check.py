"""What `check` prints."""

from collections.abc import Iterable
from typing import Any

from rich.filesize import decimal as size

from tunesemble.reports.row_notes import row_notes
from tunesemble.reports.terminal import duration, say, show_table

MOST_CLASSES_SHOWN = 12


def show(result: dict[str, Any]) -> None:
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
    if result["encoders"]:
        say("")
        show_table(
            ["encoders, cheapest first", "download"],
            ([e["name"], size(e["bytes"]) if e["to_download"] else "done"] for e in result["encoders"]),
        )
    disk = {key: size(value) for key, value in result["disk_bytes"].items()}
    say(f"\nSpace: {', '.join(result['space']) or 'nothing to search'}.")
    say(f"Trials: {result['trials'] or 'as many as the time allows'}.")
    say(
        f"Disk: up to {disk['weights']} of checkpoints ({disk['checkpoint']} each), {disk['running_trial']} "
        f"for each running trial and {disk['export']} for the export."
    )
    which = " of the first encoder" if len(result["encoders"]) > 1 else ""
    seconds = {key: duration(value) for key, value in result["seconds"].items()}
    say(
        f"Time on this machine, roughly: {seconds['trial']} a trial{which}; "
        f"{seconds['search']} in all, less with pruning."
    )
    for note in result["notes"]:
        say(note)


def _data_notes(task: dict[str, Any]) -> Iterable[str]:
    if task["classes"]:
        counts = sorted(task["balance"]["train"].items(), key=lambda item: -item[1])
        shown = ", ".join(f"{name} ({count})" for name, count in counts[:MOST_CLASSES_SHOWN])
        more = f", ... the rarest with {counts[-1][1]}" if len(counts) > MOST_CLASSES_SHOWN else ""
        yield f"{len(counts)} {'labels' if task['kind'] == 'multilabel' else 'classes'}: {shown}{more}"
    else:
        yield "labels from {:g} to {:g}".format(*task["range"]["train"])
    for key, title in (
        ("duplicates", "duplicate rows"),
        ("conflicts", "texts with conflicting labels"),
        ("overlaps", "examples in two files"),
    ):
        if found := [f"{count} in {where}" for where, count in task[key].items() if count]:
            yield f"{title}: {', '.join(found)}"
    yield from row_notes(task)
