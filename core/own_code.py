"""tunesemble's own source, for places where it is not installed: exports and Ray jobs."""

import shutil
from importlib.util import find_spec
from pathlib import Path

PACKAGES = (
    "tunesemble",
    "tunesemble.core",
    "tunesemble.ensembling",
    "tunesemble.reports",
    "tunesemble.search",
)
SUFFIXES = (".py", ".html", ".css")


def copy_code(target: Path) -> None:
    """Makes `target` a folder to import from. In a checkout the packages do not lie inside one another."""
    for package in PACKAGES:
        spec = find_spec(package)
        assert spec is not None and spec.origin is not None
        destination = target.joinpath(*package.split("."))
        destination.mkdir(parents=True)
        for source in Path(spec.origin).parent.iterdir():
            if source.suffix in SUFFIXES:
                shutil.copyfile(source, destination / source.name)
