"""For `init`: proposed tasks as a commented study file."""

import os
from collections.abc import Iterator
from pathlib import Path

from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.study_file import FILE_KEYS
from tunesemble.core.data.tables import is_positional
from tunesemble.core.starter.hints import is_uneven, long_tokens
from tunesemble.core.starter.tasks import Proposed
from tunesemble.core.texts import JOINER

LONGEST_INPUT = 512
MOST_NAMES_SHOWN = 5


def quoted(text: str) -> str:
    """YAML's double quotes, within which `no`, `1.0` and a line break are all text."""
    plain = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in plain) + '"'


def study_text(data: Path, tasks: dict[str, Proposed], home: Path) -> str:
    """`home` is the folder in which the file will be."""
    name = (data.resolve().name if data.is_dir() else data.stem)[:100]
    lines = [
        "# Proposed by `tunesemble init` from names and contents: check each text, label and kind.",
        "# Then `tunesemble check` on this file shows what is read, and `tunesemble run` starts the search.",
        f"name: {quoted(name if name.strip() and name.isprintable() else 'study')}",
        "# plugins: [parts.py]  # your own metrics, heads and regularisers",
        "",
        "# Paths are relative to this file. Without a file, dev and holdout are set aside from train.",
        "tasks:",
    ]
    for task, proposed in tasks.items():
        lines += [f"  {quoted(task)}:", *(f"    {line}" for line in _task_lines(proposed, home))]
    lines += ["", "# Fixed for all trials. The search varies the learning rate and the other main settings."]
    lines += ["recipe:", *(f"  {line}" for line in _recipe_lines(tasks))]
    lines += [
        "",
        "# A first try, which ends at whichever limit comes first. Raise them and run again to go on.",
        "search:",
        "  trials: 16",
        "  time: 30m",
    ]
    return "\n".join(lines) + "\n"


def _some(names: list[str]) -> str:
    shown = ", ".join(quoted(name[:30]) for name in names[:MOST_NAMES_SHOWN])
    return shown + (", ..." if len(names) > MOST_NAMES_SHOWN else "")


def _task_lines(proposed: Proposed, home: Path) -> Iterator[str]:
    source, guess, task = proposed.candidate.source, proposed.candidate.guess, proposed.data.task
    if task.kind == "multilabel":
        yield (
            f"kind: multilabel  # {len(task.classes):,} labels, {sum(task.shares):.1f} a row: "
            + _some(list(task.classes))
        )
    elif task.kind == "regression":
        doubt = "; classification if they are codes" if guess.label.is_whole else ""
        yield f"kind: regression  # numbers from {task.low:g} to {task.high:g}{doubt}"
    else:
        is_scale = guess.label.is_numeric and len(task.classes) > 2
        yield (
            f"kind: classification  # {len(task.classes):,} classes: {_some(list(task.classes))}"
            + ("; regression if they are a scale" if is_scale else "")
        )
    yield f"text: [{', '.join(map(quoted, source.text))}]"
    others = [column.name for column in guess.other_labels]
    label = (
        quoted(source.label) if isinstance(source.label, str) else f"[{', '.join(map(quoted, source.label))}]"
    )
    yield f"label: {label}" + (f"  # or perhaps {_some(others)}" if others else "")
    if task.separator not in (None, JOINER):
        yield f"separator: {quoted(str(task.separator))}  # joins the names in a cell"
    if source.missing is not None:
        marks = f"missing: [{', '.join(map(quoted, source.missing))}]"
        if source.missing:
            yield f"{marks}  # taken to mean no label, so their rows are skipped; remove any real label"
        else:
            yield f"{marks}  # every label is taken for a class; list any that means no label"
    if source.group:
        yield f"group: {quoted(source.group)}  # rows that share this are related, so they stay on one side"
    if time := proposed.candidate.time:
        yield f"# time: {quoted(time)}  # remove the first # to score on the latest rows, as on the future"
    if weight := proposed.candidate.weight:
        yield f"# weight: {quoted(weight)}  # remove the first # if this is how much a row should count"
    if is_uneven(proposed.data):
        yield "metric: macro_f1  # the classes are uneven, and accuracy would overlook the rare ones"
    if source.id:
        yield f"id: {quoted(source.id)}"
    for role in FILE_KEYS:
        if path := getattr(source, role):
            is_scorable = role == "test" and proposed.candidate.test_has_labels and not source.holdout
            hint = "  # only predicted; it has labels, so name it `holdout` to be scored on it"
            yield f"{role}: {quoted(_relative(Path(path), home))}{hint if is_scorable else ''}"
    if source.encoding != "utf-8":
        yield f"encoding: {quoted(source.encoding)}"
    if source.header is None and is_positional(source.text):
        yield "header: false  # the columns are named by position"
    for key in ("header", "quotes"):
        if (value := getattr(source, key)) is not None:
            yield f"{key}: {str(value).lower()}"
    if source.sheet is not None:
        yield f"sheet: {quoted(source.sheet)}"


def _relative(path: Path, home: Path) -> str:
    whole = path.absolute()
    if ".." in whole.parts:
        whole = whole.parent.resolve() / whole.name
    # From the folder's true place, since `..` out of a linked folder leads somewhere else.
    start = home.absolute() if whole.is_relative_to(home.absolute()) else home.resolve()
    try:
        relative = Path(os.path.relpath(whole, start)).as_posix()
    except ValueError:  # on another Windows drive
        return whole.as_posix()
    return whole.as_posix() if relative.startswith("~") else relative


def _recipe_lines(tasks: dict[str, Proposed]) -> Iterator[str]:
    default = Recipe()
    yield "encoder: auto  # `check` lists those that suit your text, machine and time; or name one"
    if long := [name for name, proposed in tasks.items() if long_tokens(proposed.data) > default.max_length]:
        yield f"max_length: {LONGEST_INPUT}  # tokens, for the long texts of {_some(long)}"
