"""Copies a study folder's results to this machine, straight from a bucket or by way of an archive."""

import logging
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunesemble.core.config.exported import FROZEN
from tunesemble.core.errors import InputError
from tunesemble.core.store.cache import CACHE
from tunesemble.core.store.folder import MANIFEST, WITH_DEV, StudyFolder, checkpoint_file
from tunesemble.core.store.lease import add_leases, holder, lease_key, lease_records
from tunesemble.core.store.openings import LEDGER, OPENINGS, read_openings, record_opening
from tunesemble.core.store.ownership import (
    RESULT_FILES,
    RESULT_FOLDERS,
    WRITTEN,
    is_study_record,
    own_files,
    rewriting,
)
from tunesemble.core.store.storage import PARTIAL, Storage
from tunesemble.search.cluster.shared_encoders import ENCODERS

# Where the cluster's results go when this machine has made its own.
PULLED = "pulled"
# The files that say which models a folder's results are of.
_MODELS = ("ensemble.json", "export/export.json", "distilled/export.json")


def copy_results(location: str, weights: bool, target: Path) -> None:
    storage = StudyFolder(location).storage
    names = storage.files()
    for name in sorted(names):
        # An export has only the retrained weights of such a member, and a study goes on from the others.
        was_retrained = name.replace(".safetensors", f".{WITH_DEV}.json") in names or f".{WITH_DEV}." in name
        if _is_wanted(name, weights or (name.endswith(".safetensors") and was_retrained)):
            with suppress(FileNotFoundError):  # A running search removes files.
                storage.download(name, target / name)


def _is_wanted(name: str, weights: bool) -> bool:
    """MLflow's files name paths on the head, and are rebuilt from the rest, as is the cache."""
    if PARTIAL in name or name.startswith((f"{ENCODERS}/", f"{CACHE}/", "mlflow", ".")):
        return False
    return weights or not (
        name.startswith(("trials/", f"{FROZEN}/")) and name.endswith((".safetensors", ".resume"))
    )


def archive_results(location: str, weights: bool, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as copy:
        copy_results(location, weights, Path(copy))
        with tarfile.open(archive, "w") as tar:
            tar.add(copy, ".")


def refuse_occupied(target: Path) -> None:
    if target.exists() and not (target / MANIFEST).exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} already exists and is not a study folder. Choose another with --out.")


@contextmanager
def receiving(target: Path) -> Iterator[Path]:
    """A folder to copy results into. If they continue what `target` holds, they then join it."""
    refuse_occupied(target)
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target.absolute().parent) as name:
        yield Path(name)
        _refuse_diverged(Path(name), target)
        _restore_members(Path(name))
        _merge(Storage(name), Storage(target))


def _merge(there: Storage, here: Storage) -> None:
    """Moves fetched files into the local folder. What was made on this machine stays."""
    # Every command that changes a folder leaves a lease, so those that the cluster lacks are local work.
    known = set(map(lease_key, lease_records(there)))
    local_work = [lease for lease in lease_records(here) if lease_key(lease) not in known]
    if holder(here) in local_work:
        raise InputError(f"{here.url()} is in use. Wait, or choose another folder with --out.")
    # Only a search, which is timed, changes the settings or the test rows.
    has_own_settings = any(lease["timed"] for lease in local_work)
    results = {folder: own_files(there, folder) for folder in RESULT_FOLDERS}
    result_names = {*RESULT_FILES, *(f"{folder}/{name}" for folder in results for name in results[folder])}
    for name in sorted(there.files() - result_names, key=lambda name: name != MANIFEST):
        if name == LEDGER or name.startswith((f"{WRITTEN}/", "leases/", f"{OPENINGS}/")):
            continue
        is_setting = name == MANIFEST or name.startswith(("data/", "sealed/"))
        if not here.exists(name) or (is_study_record(name) and not (is_setting and has_own_settings)):
            here.put(Path(there.url(name)), name)
    add_leases(here, lease_records(there))
    _merge_openings(there, here)
    if not (local_work and any(map(here.exists, _MODELS))):
        _take_results(there, here, results)
    elif any(there.exists(n) and not (here.exists(n) and here.read(n) == there.read(n)) for n in _MODELS):
        with rewriting(here, PULLED) as draft:
            for name in filter(there.exists, result_names):
                Storage(draft).put(Path(there.url(name)), name)
        logging.getLogger(__name__).warning(
            "The results made on this machine are kept. The cluster's are in %r.", here.url(PULLED)
        )


def _take_results(there: Storage, here: Storage, results: dict[str, set[str]]) -> None:
    for folder, names in results.items():
        if names:
            with rewriting(here, folder) as draft:
                for name in names:
                    Storage(draft).put(Path(there.url(f"{folder}/{name}")), name)
    for name in filter(there.exists, RESULT_FILES):
        here.put(Path(there.url(name)), name)


def _merge_openings(there: Storage, here: Storage) -> None:
    """Both copies number theirs on from the same point, so they are matched by the model that was scored."""
    local = {opening.digest: opening for opening in read_openings(here)}
    for opening in read_openings(there):
        if opening.digest not in local or (opening.tasks and not local[opening.digest].tasks):
            record_opening(here, opening)


def _restore_members(fetched: Path) -> None:
    """Otherwise a study that goes on here would choose its next ensemble without them."""
    for name, checkpoint in StudyFolder(fetched).checkpoints().items():
        member = fetched / f"export/members/{name}.safetensors"
        weights = fetched / checkpoint_file(checkpoint, "safetensors")
        if member.exists() and not weights.exists():
            shutil.copyfile(member, weights)
    if (layers := fetched / "export" / FROZEN).exists():
        shutil.copytree(layers, fetched / FROZEN, dirs_exist_ok=True)


def _weights(folder: StudyFolder) -> set[tuple[str, str]]:
    return {(name, checkpoint.weights_sha256) for name, checkpoint in folder.checkpoints().items()}


def _refuse_diverged(fetched: Path, target: Path) -> None:
    if not (target / MANIFEST).exists():
        return
    here, there = StudyFolder(target), StudyFolder(fetched)
    if here.manifest["id"] != there.manifest["id"]:
        raise InputError(f"{target} holds another study. Choose another folder with --out.")
    proposals = {trial.number: trial.proposal for trial in there.trials()}
    has_own_trials = any(proposals.get(trial.number) != trial.proposal for trial in here.trials())
    if has_own_trials or _weights(here) - _weights(there):
        raise InputError(
            f"{target} has trials that the cluster's copy lacks. Choose another folder with --out."
        )
