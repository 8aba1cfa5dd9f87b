"""What a Ray job tells its sender. It is a file beside the job's log, which the dashboard serves."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunesemble.core.store.storage import Storage, StorageError

# The record's path. It is set only inside a job.
RECORD_PATH = "TUNESEMBLE_JOB_RECORD"


class JobRecord(BaseModel):
    # The cluster has passed its checks or is starting a node, so `submit` has nothing left to wait for.
    accepted: bool = False
    progress: str | None = None
    # The packed results, a file in the same folder.
    archive: str | None = None
    error: str | None = None
    # The size of the log just before the error was printed, so that a sender need not show it twice.
    log_bytes_before_error: int | None = None


def update_job_record(**changes: Any) -> None:
    """Does nothing outside a job. A job's record has one writing process."""
    if location := os.environ.get(RECORD_PATH):
        path = Path(location)
        record = JobRecord.model_validate_json(path.read_bytes()) if path.exists() else JobRecord()
        Storage(path.parent).write_json(path.name, record.model_copy(update=changes).model_dump())


def record_job_error(error: Exception) -> None:
    """To be called before the error is printed. A job's standard error is its log."""
    with suppress(StorageError):  # The error may be that the disk is full.
        update_job_record(error=str(error), log_bytes_before_error=os.fstat(2).st_size)
