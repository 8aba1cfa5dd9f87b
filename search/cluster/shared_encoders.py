"""Encoders travel through the study folder, so workers need neither the hub nor the driver's disk."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from tunesemble.core.models.pretrained import ENCODER_PATHS, Source, file_digests
from tunesemble.core.store.storage import Storage

ENCODERS = "encoders"
COMPLETE = "complete"


def share_encoders(storage: Storage, sources: Iterable[Source]) -> dict[str, str]:
    """Stores each under its digest, once. Returns the environment that leads a worker to them."""
    places = {}
    for source in sources:
        digests = file_digests(source)
        place = f"{ENCODERS}/{hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:16]}"
        if not storage.exists(f"{place}/{COMPLETE}"):
            for file in digests:
                with storage.creating(f"{place}/{file}") as draft:
                    shutil.copyfile(source.folder / file, draft)
            storage.write(f"{place}/{COMPLETE}", b"\n")
        places[source.name] = storage.url(place)
    return {ENCODER_PATHS: json.dumps(places)}


def fetch_encoders() -> list[str]:
    """Makes this process's shared encoders loadable, and returns their names."""
    places = json.loads(os.environ.get(ENCODER_PATHS, "{}"))
    os.environ[ENCODER_PATHS] = json.dumps({name: _on_disk(Storage(url)) for name, url in places.items()})
    return list(places)


def _on_disk(source: Storage) -> str:
    if source.is_local:
        return source.url()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tunesemble", ENCODERS)
    copy = cache / Path(source.root).name
    cache.mkdir(parents=True, exist_ok=True)
    # All of a node's workers start at once, and one download is enough.
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            source.read(COMPLETE)
            with Storage(cache).creating(copy.name) as draft:
                for name in source.files():
                    source.download(name, draft / name)
    return str(copy)
