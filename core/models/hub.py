"""Gets an encoder's files from the Hugging Face hub, or from its cache on this machine."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars

from tunesemble.core.errors import InputError
from tunesemble.core.models.encoder_files import CONFIG, SETTINGS, VOCABULARIES, WEIGHTS, weight_files

SMALL_FILES = [*SETTINGS, *VOCABULARIES]


def download(name: str, revision: str | None, check: Callable[[Path], object]) -> Path:
    """The folder of one commit, which is also the folder's name. Without a revision, a cached one will do.

    `check` sees the folder before weights are fetched, and may refuse it.
    """
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        cached, is_whole = _cached(name, revision)
        if cached and is_whole:
            return cached
        try:
            return _fetch(name, cached.name if cached else revision, check)
        except LocalEntryNotFoundError:  # The hub is out of reach, and only optional files are missing.
            if cached:
                return cached
            raise
    except InputError:
        raise
    except GatedRepoError as error:
        raise InputError(
            f"The encoder {name!r} is gated. The hub says: {_words(error.server_message or error)} Ask for "
            f"access at {constants.ENDPOINT}/{name}, then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's client raises many unrelated kinds.
        at = f" at the study's revision {revision}" if revision else ""
        raise InputError(
            f"The encoder {name!r} is neither a folder nor to be had from the hub{at}: {_words(error)}"
        ) from None


def _words(message: object) -> str:
    """On one line. The hub's explanation follows its status line."""
    return " ".join(str(message).split())


def _cached(name: str, revision: str | None) -> tuple[Path | None, bool]:
    """A usable copy, and whether it has all the small files that the hub has."""
    try:
        place = snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES, local_files_only=True)
        folder, is_whole = Path(place), True
    except IncompleteSnapshotError as error:
        folder, is_whole = Path(error.snapshot_path), False
    except LocalEntryNotFoundError:
        return None, False
    weights = weight_files(folder)
    has_vocabulary = any((folder / file).is_file() for file in VOCABULARIES)
    is_usable = weights and has_vocabulary and all(map(Path.is_file, [folder / CONFIG, *weights]))
    return folder if is_usable else None, is_whole


def _fetch(name: str, revision: str | None, check: Callable[[Path], object]) -> Path:
    with disable_progress_bars():
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES))
    check(folder)
    for entry in WEIGHTS:  # One by one, since many models hold the same weights in several forms.
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(name, entry, revision=folder.name)
            break
    for shard in weight_files(folder):
        hf_hub_download(name, shard.name, revision=folder.name)
    return folder
