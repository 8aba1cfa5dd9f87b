"""`init`: a first study file for a folder of tables."""

import os
from pathlib import Path

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.errors import InputError
from tunesemble.core.starter.tasks import propose_tasks
from tunesemble.core.starter.text import study_text
from tunesemble.reports.terminal import say


def write_starter(data: str | os.PathLike[str], out: str | os.PathLike[str], reading: ReadOptions) -> str:
    folder, target = Path(data).expanduser(), Path(out).expanduser()
    if os.path.lexists(target):
        raise InputError(f"{target} already exists. Remove it, or name another file with --out.")
    tasks, skipped = propose_tasks(folder, reading)
    text = study_text(folder, tasks, target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    for reason in skipped:
        say(f"Skipped {reason}", stderr=True)
    for name, proposed in tasks.items():
        task = proposed.data.task
        say(f"{name}: {task.kind} of {task.label!r} from {' and '.join(map(repr, task.text))}", stderr=True)
    return str(target)
