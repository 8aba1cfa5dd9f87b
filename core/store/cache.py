"""Arrays that a study folder keeps to save time. Each file has a checksum, and can be made again."""

import hashlib
from collections.abc import Callable

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from tunesemble.core.config.exported import read_metadata
from tunesemble.core.store.storage import Damaged, Storage

CACHE = "cache"
REMAKE = "Delete it and run the command again, which remakes it."


def cached_arrays(
    storage: Storage, name: str, make: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    file = f"{CACHE}/{name}.safetensors"
    try:
        arrays = read_arrays(storage, file)
    except Damaged:  # A trial needs it now, and nobody is there to delete it.
        arrays = None
    if arrays is None:
        arrays = {key: np.ascontiguousarray(array) for key, array in make().items()}
        write_arrays(storage, file, arrays)
    return arrays


def write_arrays(storage: Storage, file: str, arrays: dict[str, np.ndarray]) -> None:
    storage.write(file, save(arrays, {"sha256": _checksum(arrays)}))


def read_arrays(storage: Storage, file: str) -> dict[str, np.ndarray] | None:
    """None if the file must be made: it is missing, or has no checksum, as in format 1."""
    try:
        data = storage.read(file)
        arrays = load(data)
        checksum = read_metadata(data).get("sha256")
        if checksum is None:
            return None
        if checksum == _checksum(arrays):
            return arrays
    except FileNotFoundError:
        return None
    except (SafetensorError, ValueError, KeyError):
        pass
    raise Damaged(f"{storage.url(file)} is damaged. {REMAKE}")


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
