"""The files that predictions are written to."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from tunesemble.core.errors import InputError, nearest

# The CS224N default project's submission files, by the prefix of their names. The spelling is the course's.
COURSE_HEADERS = {
    "sst": "Predicted_Sentiment",
    "para": "Predicted_Is_Paraphrase",
    "sts": "Predicted_Similiary",
}


def write_csv(tables: Iterable[pd.DataFrame], file: TextIO) -> None:
    """With many classes, pandas would take longer to write the numbers than the model to find them."""
    for number, table in enumerate(tables):
        text = io.BytesIO()
        options = pyarrow.csv.WriteOptions(include_header=number == 0)
        pyarrow.csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), text, options)
        file.write(str(text.getbuffer(), "utf-8"))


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
