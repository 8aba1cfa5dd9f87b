"""Streams predictions to a file, with progress."""

import os
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

import pandas as pd

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.errors import InputError
from tunesemble.core.store.ownership import is_ours
from tunesemble.core.store.storage import Storage, canonical, same_file
from tunesemble.ensembling.export.prediction_files import (
    EXACT_FORMATS,
    open_text,
    write_csv,
    write_submission,
)
from tunesemble.ensembling.export.serving import Data, Export
from tunesemble.reports.progress import StatusLine

# These stand for whatever the shell has opened, which may be a file that it appends to.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def predict_to_file(
    export: Export,
    data: Data,
    task: str | None,
    out: str | os.PathLike[str],
    submission: str | None,
    reading: ReadOptions,
    abstain_below: float = 0.0,
) -> None:
    """A file appears only once it is complete, so a failure leaves an older one as it was."""
    if submission and abstain_below:
        raise InputError("A submission needs a prediction for every row. Leave out --abstain-below.")
    if isinstance(data, str) and "://" not in data:
        data = Path(data)  # Here a string is surely meant as a file.

    def tables() -> Generator[pd.DataFrame, None, None]:
        rows = 0
        with StatusLine() as line:
            for table in export.stream(data, task, abstain_below=abstain_below, **asdict(reading)):
                rows += len(table)
                yield table
                line.show(f"{rows:,} rows predicted")

    def write_text(file: TextIO, printed: bool) -> None:
        with closing(tables()) as pieces:
            if submission:
                write_submission(pieces, file, submission, printed)
            else:
                write_csv(pieces, file, printed)

    if out == "-":
        write_text(sys.stdout, printed=True)
        return
    if os.fspath(out).startswith(_DESCRIPTORS) or _is_device(Path(canonical(out))):
        with open_text(Path(out).expanduser(), "a") as file:
            write_text(file, printed=True)
        return
    write_exactly = EXACT_FORMATS.get(Path(out).suffix.lower())
    if write_exactly and submission:
        raise InputError(f"A submission file is plain text, so it cannot be {out}. Name a .csv file.")
    with _target(out, data).creating("") as draft:
        if write_exactly:
            with draft.open("wb") as binary, closing(tables()) as pieces:
                write_exactly(pieces, binary)
        else:
            with open_text(draft) as file:
                write_text(file, printed=False)


def _is_device(path: Path) -> bool:
    """A pipe or a device cannot be swapped for a file."""
    return path.exists() and not (path.is_file() or path.is_dir())


def _target(out: str | os.PathLike[str], data: Data) -> Storage:
    """The file to write. A symbolic link stays, and the file that it leads to is replaced."""
    target = Storage(canonical(out))
    if target.is_local and Path(target.root).is_dir():
        raise InputError(f"{out} is a folder. Name a file for the predictions.")
    if isinstance(data, str | os.PathLike) and same_file(data, out):
        raise InputError(f"{out} is the input file, which the predictions would replace. Name another.")
    if is_ours(target.url()):
        raise InputError(f"{out} is a file of a study or an export. Name another for the predictions.")
    return target
