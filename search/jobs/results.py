"""Copies a study folder's results to this machine, straight from a bucket or by way of an archive."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunesemble.core.errors import InputError
from tunesemble.core.store.folder import MANIFEST, StudyFolder, checkpoint_file
from tunesemble.core.store.storage import PARTIAL, Storage
from tunesemble.search.cluster.shared_encoders import ENCODERS

# Histories, to which files are only added, and places where users keep files of their own.
MERGED = ("trials", "leases", "openings", "predictions", "report")


def copy_results(location: str, weights: bool, target: Path) -> None:
    storage = StudyFolder(location).storage
    for path in storage.fs.find(storage.root):
        name = path.removeprefix(f"{storage.root}/")
        if _is_wanted(name, weights):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # A running search removes files.
                storage.fs.get_file(path, str(target / name))


def _is_wanted(name: str, weights: bool) -> bool:
    """MLflow's files name paths on the head, and are rebuilt from the rest."""
    if PARTIAL in name or name.startswith((f"{ENCODERS}/", "mlflow", ".")):
        return False
    return weights or not (name.startswith("trials/") and name.endswith((".safetensors", ".resume")))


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
        for entry in Path(name).iterdir():
            if entry.name in MERGED:
                shutil.copytree(entry, target / entry.name, copy_function=shutil.move, dirs_exist_ok=True)
            else:
                with Storage(target).creating(entry.name) as draft:
                    entry.rename(draft)
    _restore_members(target)


def _restore_members(target: Path) -> None:
    """Otherwise a study that goes on here would choose its next ensemble without them."""
    storage = Storage(target)
    for name, checkpoint in StudyFolder(target).checkpoints().items():
        member, weights = f"export/members/{name}.safetensors", checkpoint_file(checkpoint, "safetensors")
        if storage.exists(member) and not storage.exists(weights):
            storage.write(weights, storage.read(member))


def _refuse_diverged(fetched: Path, target: Path) -> None:
    if not (target / MANIFEST).exists():
        return
    here, there = StudyFolder(target), StudyFolder(fetched)
    if here.manifest["id"] != there.manifest["id"]:
        raise InputError(f"{target} holds another study. Choose another folder with --out.")
    proposals = {trial.number: trial.proposal for trial in there.trials()}
    has_own_trials = any(proposals.get(trial.number) != trial.proposal for trial in here.trials())
    if has_own_trials or here.checkpoints().keys() - there.checkpoints().keys():
        raise InputError(
            f"{target} has trials that the cluster's copy lacks. Choose another folder with --out."
        )
