"""What a Ray job runs on the head: a study from its bundle, or the packing of its results."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from tunesemble.search.cluster.notes import JOB_CONFIG
from tunesemble.search.job_record import RECORD_PATH, record_job_error, update_job_record

PIECE = "tunesemble_piece_{}"
STUDY = "study.json"
EARLIER = "earlier"
ENCODER_INDEX = "encoders.json"
OFFER_SECONDS = 6 * 3600


def unpack(pieces: int, target: Path) -> None:
    """Ray delivers each piece as a module, somewhere on the import path."""
    with tempfile.TemporaryFile() as archive:
        for number in range(pieces):
            places = (Path(entry, PIECE.format(number), "bytes") for entry in sys.path)
            with next(filter(Path.is_file, places)).open("rb") as piece:
                shutil.copyfileobj(piece, archive)
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            tar.extractall(target, filter="data")


def run(pieces: str, *options: str) -> int:
    from tunesemble.core.models.pretrained import ENCODER_PATHS
    from tunesemble.core.user_code import TRUST_VARIABLE

    # Workers would inherit the bundle, and with it the holdout.
    config = json.loads(os.environ[JOB_CONFIG]) | {"runtime_env": {}}
    with tempfile.TemporaryDirectory(prefix="tunesemble-job-") as name:
        bundle = Path(name)
        unpack(int(pieces), bundle)
        folders = json.loads((bundle / ENCODER_INDEX).read_text())
        encoder_paths = {encoder: str(bundle / folder) for encoder, folder in folders.items()}
        if (bundle / EARLIER).is_dir():
            options = (*options, f"--from={bundle / EARLIER}")
        # Ray signals every process of a job. This one stays to clean up.
        signal.signal(signal.SIGTERM, lambda *_: None)
        # A new head has never seen the earlier versions of a plugin that the folder may keep.
        os.environ[TRUST_VARIABLE] = "1"
        return subprocess.call(
            [sys.executable, "-m", "tunesemble", "run", str(bundle / STUDY), *options],
            env=os.environ | {JOB_CONFIG: json.dumps(config), ENCODER_PATHS: json.dumps(encoder_paths)},
        )


def _own_log() -> Path:
    import psutil

    return next(Path(file.path) for file in psutil.Process().open_files() if "job-driver-" in file.path)


def offer(location: str, *options: str) -> int:
    """All that a dashboard serves from a node's disk is its log folder, so the archive waits there."""
    from tunesemble.core.errors import InputError, RunError
    from tunesemble.search.jobs.results import archive_results

    archive = _own_log().with_suffix(".tar")
    try:
        archive_results(location, "--weights" in options, archive)
        update_job_record(archive=archive.name)
        time.sleep(OFFER_SECONDS)  # The receiver stops this job once it has the archive.
    except (InputError, RunError) as error:
        record_job_error(error)
        print(f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1
    finally:
        archive.unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
    os.environ[RECORD_PATH] = str(_own_log().with_suffix(".json"))
    sys.exit((run if sys.argv[1] == "run" else offer)(*sys.argv[2:]))
