"""The files that predictions are written to."""

from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

import pandas as pd

from tunesemble.core.errors import InputError, nearest

# The CS224N default project's submission files, by the prefix of their names. The spelling is the course's.
COURSE_HEADERS = {
    "sst": "Predicted_Sentiment",
    "para": "Predicted_Is_Paraphrase",
    "sts": "Predicted_Similiary",
}


def write_csv(tables: Iterable[pd.DataFrame], file: TextIO) -> None:
    for number, table in enumerate(tables):
        table.to_csv(file, header=number == 0, index=False, lineterminator="\n")


def write_submission(tables: Iterable[pd.DataFrame], file: TextIO, course_task: str) -> None:
    if course_task not in COURSE_HEADERS:
        raise InputError(f"Unknown submission file {course_task!r}. {nearest(course_task, COURSE_HEADERS)}")
    file.write(f"id \t {COURSE_HEADERS[course_task]} \n")
    for table in tables:
        file.writelines(
            f"{key} , {value} \n" for key, value in zip(table["id"], table["prediction"], strict=True)
        )


def open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", newline="")
