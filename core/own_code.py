"""tunesemble's own source, for places where it is not installed: exports and Ray jobs."""

import shutil
from importlib.util import find_spec
from pathlib import Path

LAYERS = ("core", "ensembling", "reports", "search")
SUFFIXES = (".py", ".html", ".css")


def copy_code(target: Path) -> None:
    """Makes `target` a folder to import from. In a checkout the layers do not lie inside `tunesemble`."""
    for package in ("tunesemble", *(f"tunesemble.{layer}" for layer in LAYERS)):
        spec = find_spec(package)
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        for source in root.glob("*" if package == "tunesemble" else "**/*"):
            if source.suffix in SUFFIXES:
                destination = target.joinpath(*package.split("."), source.relative_to(root))
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)
