"""Streams predictions to a file, with progress."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import pandas as pd

from tunesemble.core.errors import InputError
from tunesemble.core.store.storage import Storage
from tunesemble.ensembling.export.prediction_files import open_text, write_csv, write_submission
from tunesemble.ensembling.export.serving import Data, Export
from tunesemble.reports.progress import StatusLine


def predict_to_file(
    export: Export,
    data: Data,
    task: str | None,
    out: str | os.PathLike[str],
    submission: str | None,
    encoding: str,
) -> None:
    """A file appears only once it is complete, so a failure leaves an older one as it was."""

    def tables(line: StatusLine) -> Iterator[pd.DataFrame]:
        rows = 0
        for table in export.stream(data, task, encoding):
            rows += len(table)
            yield table
            line.show(f"{rows:,} rows predicted")

    def write(file: TextIO) -> None:
        with StatusLine() as line:
            write_submission(tables(line), file, submission) if submission else write_csv(tables(line), file)

    if out == "-":
        write(sys.stdout)
        return
    target = Storage(out)
    if target.is_local and (path := Path(target.root)).exists():
        if path.is_dir():
            raise InputError(f"{out} is a folder. Name a file for the predictions.")
        if isinstance(data, str | os.PathLike) and Path(data).exists() and path.samefile(data):
            raise InputError(f"{out} is the input file, which the predictions would replace. Name another.")
        if not path.is_file():  # A pipe or a device cannot be swapped for a file.
            with open_text(path) as file:
                write(file)
            return
    with target.creating("") as draft, open_text(draft) as file:
        write(file)
