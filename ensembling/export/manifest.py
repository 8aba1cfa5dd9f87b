"""export.json: what an export holds, with a checksum of every other file and one of itself."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tunesemble.core.config.exported import EXPORT_MANIFEST
from tunesemble.core.store.folder import refuse_newer_format
from tunesemble.core.store.ownership import checksums
from tunesemble.core.store.storage import Damaged, Storage
from tunesemble.ensembling.standalone.checksum import json_checksum

_ADVICE = "Restore it, or export again."


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """It vouches for the files that are in the folder now."""
    files = {name: checksum for name, checksum in checksums(folder).items() if name != EXPORT_MANIFEST}
    content = manifest | {"files": files}
    Storage(folder).write_json(EXPORT_MANIFEST, content | {"checksum": json_checksum(content)})


def read_manifest(storage: Storage) -> dict[str, Any]:
    try:
        manifest = storage.read_json(EXPORT_MANIFEST)
        refuse_newer_format(manifest, storage.url())
        if manifest["format"] == 1 and "checksum" not in manifest:
            is_sound = _has_its_digest(manifest) and _has_its_signature(manifest, storage)
        else:
            is_sound = manifest.pop("checksum") == json_checksum(manifest)
    except Damaged as error:
        raise Damaged(f"{error} {_ADVICE}") from None
    except (AttributeError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise Damaged(f"{storage.url(EXPORT_MANIFEST)} is damaged or was edited. {_ADVICE}")
    return manifest


def check_code(storage: Storage, manifest: dict[str, Any]) -> None:
    """The copy of tunesemble that MLflow runs. Format 1 has no checksums for it."""
    for name, checksum in manifest.get("files", {}).items():
        if name.startswith("code/") and not (
            storage.exists(name) and hashlib.sha256(storage.read(name)).hexdigest() == checksum
        ):
            raise Damaged(f"{storage.url(name)} is missing or damaged. {_ADVICE}")


def _has_its_digest(manifest: dict[str, Any]) -> bool:
    """Format 1's digest covers an ensemble's members, blends and thresholds. A student's covers none."""
    if "student" in manifest["members"]:
        return True
    chosen = [
        (
            name,
            [manifest["members"][member]["sha256"] for member in task["members"]],
            task["combiner"]["threshold"],
            task["combiner"]["blend"] | {"members": None},
        )
        for name, task in manifest["tasks"].items()
    ]
    return json_checksum(chosen, sort_keys=True)[:32] == manifest["digest"]


def _has_its_signature(manifest: dict[str, Any], storage: Storage) -> bool:
    """Format 1 has the classes' names in one other place: the outputs in MLflow's signature."""
    if not storage.exists("MLmodel"):
        return True
    from ruamel.yaml import YAML, YAMLError

    try:
        outputs = json.loads(YAML(typ="safe").load(storage.read("MLmodel"))["signature"]["outputs"])
    except (YAMLError, ValueError, KeyError, TypeError):
        return True  # That file is MLflow's to judge.
    names = [name for task in manifest["tasks"].values() for name in task["task"]["classes"]]
    expected = ["prediction", *(f"probability_{name}" for name in dict.fromkeys(names))]
    return [column.get("name") for column in outputs] == expected
