"""Which files are ours. Only those are ever deleted or replaced.

Users keep files of their own beside our results, so `written/FOLDER.json` records the checksum of each file
that we put in such a folder. A user's file is never moved with the folder, so no crash can strand it.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from tunesemble.core.config.exported import EXPORT_MANIFEST
from tunesemble.core.store import format_1
from tunesemble.core.store.storage import Damaged, Storage, StorageError, canonical

WRITTEN = "written"
RESULT_FOLDERS = ("export", "distilled", "refit", "predictions", "report")
RESULT_FILES = ("ensemble.json", "summary.json", "distilled.json", "report.html")
# The study's own records, which only we have reason to give these names.
_RECORD = re.compile(
    r"(study|retention|opened)\.json|mlflow\.db|(data|sealed)/\d+-\w+\.parquet|(leases|openings)/\d+\.json"
    rf"|(tokens|encoders|cache)/[0-9a-f]{{16}}/[^/]+|{WRITTEN}/\w+\.json|plugins/[0-9a-f]{{16}}\.py"
    r"|encoders/[0-9a-f]{16}/(members|frozen|tokens)/.+|data/seen-[0-9a-f]{16}\.bin"
    r"|frozen/[0-9a-f]{16}\.safetensors"
    r"|trials/\d+/(\w+\.json|step-\d+\.(with-dev\.)?(json|safetensors|resume|dev-\d+\.parquet))"
)
# In place of a checksum. Nobody edits weights by hand, and reading them back from a bucket is slow.
_ANY = "any"

# file -> the checksums that it may have: two while it is being replaced
type Record = dict[str, list[str]]


def is_study_record(name: str) -> bool:
    return bool(_RECORD.fullmatch(name))


def checksums(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file below a local folder."""
    found = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            found[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def own_files(study: Storage, folder: str) -> set[str]:
    """The files in one of a study's result folders that are as we wrote them."""
    return _matching(study, folder, _recorded(study, folder), study.files(folder))


def is_ours(location: str) -> bool:
    """Whether this is a file of some study folder or export."""
    parts = canonical(location).split("/")
    for depth in range(len(parts) - 1, 0, -1):
        root, name = "/".join(parts[:depth]) or "/", "/".join(parts[depth:])
        if root.endswith((":", ":/")):  # Above the bucket.
            break
        with suppress(StorageError, Damaged):  # The user may have no right to look so high.
            above, (folder, _, below) = Storage(root), name.partition("/")
            if name in export_record(above, ""):
                return True
            if _is_study(above) and (
                is_study_record(name)
                or name in RESULT_FILES
                or (folder in RESULT_FOLDERS and below in own_files(above, folder))
            ):
                return True
    return False


@contextmanager
def rewriting(study: Storage, folder: str) -> Iterator[Path]:
    """A local folder to fill. If the block succeeds, its files take the place of ours in `folder`."""
    with study.drafting() as draft:
        yield draft
        _replace(study, folder, draft)


def _replace(study: Storage, folder: str, draft: Path) -> None:
    fresh = {
        name: [_ANY if name.endswith(".safetensors") else checksum]
        for name, checksum in checksums(draft).items()
    }
    recorded, present = _recorded(study, folder), study.files(folder)
    ours = _matching(study, folder, recorded, present)
    if folder == "report" and not study.exists(_record_file(folder)):
        ours &= fresh.keys()  # Known only by its form, a table is replaced but never deleted.
    # Recorded before anything changes, so that after a crash both the old and the new files are known.
    both = {name: recorded[name] for name in ours}
    both |= {name: sorted({*both.get(name, []), *sums}) for name, sums in fresh.items()}
    for name in sorted(fresh.keys() & present - ours):
        kept = study.set_aside(f"{folder}/{name}")
        logging.getLogger(__name__).warning(
            "%r is not a file that tunesemble wrote, so it is kept as %r.",
            study.url(f"{folder}/{name}"),
            PurePosixPath(kept).name,
        )
    study.write_json(_record_file(folder), both)
    # An older export works for as long as possible: new names come first, and the manifest commits the rest.
    for name in sorted(fresh, key=lambda n: (n == EXPORT_MANIFEST, n in ours, n.startswith("members/"))):
        study.put(draft / name, f"{folder}/{name}")
    for name in ours - fresh.keys():
        study.remove(f"{folder}/{name}")
        if study.is_local:
            _remove_traces(Path(study.url(folder)), name)
    study.write_json(_record_file(folder), fresh)


def _remove_traces(top: Path, name: str) -> None:
    """A removed module's bytecode, and the folders that a removed file leaves empty."""
    path = top / name
    with suppress(OSError):
        if path.suffix == ".py":
            for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                bytecode.unlink()
                if not any(bytecode.parent.iterdir()):
                    bytecode.parent.rmdir()
        for parent in Path(name).parents[:-1]:
            (top / parent).rmdir()


def _record_file(folder: str) -> str:
    return f"{WRITTEN}/{folder}.json"


def _recorded(study: Storage, folder: str) -> Record:
    try:
        record = study.read_json(_record_file(folder))
    except (FileNotFoundError, Damaged):
        recognise = {"report": format_1.report_files, "predictions": format_1.prediction_files}.get(folder)
        record = {name: [_ANY] for name in recognise(study)} if recognise else {}
    # An export lists its own files, so one that was copied here is known too.
    listed = export_record(study, folder)
    return {name: [*record.get(name, []), *listed.get(name, [])] for name in record | listed}


def export_record(storage: Storage, folder: str) -> Record:
    """The files that an export lists as its own. Empty if there is none there."""
    try:
        manifest = storage.read_json(PurePosixPath(folder, EXPORT_MANIFEST).as_posix())
        listed = manifest.get("files") or dict.fromkeys(format_1.export_files(manifest), _ANY)
        return {name: [checksum] for name, checksum in (listed | {EXPORT_MANIFEST: _ANY}).items()}
    except (FileNotFoundError, NotADirectoryError, Damaged, AttributeError, KeyError, TypeError):
        return {}


def _matching(study: Storage, folder: str, record: Record, present: set[str]) -> set[str]:
    return {
        name
        for name in record.keys() & present
        if _ANY in record[name] or hashlib.sha256(study.read(f"{folder}/{name}")).hexdigest() in record[name]
    }


def _is_study(storage: Storage) -> bool:
    manifest = storage.read_json("study.json") if storage.exists("study.json") else None
    return isinstance(manifest, dict) and "fingerprint" in manifest
