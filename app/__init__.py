"""Hyperparameter search and ensemble selection for fine-tuning BERT on several text tasks."""

from importlib import import_module
from types import ModuleType

# Python binds a subpackage to its name here the first time that it is imported. Doing so now lets the
# verb `search` take the name for good; `from tunesemble.search.x import y` works regardless.
import_module("tunesemble.search")

from tunesemble import jobs as jobs  # noqa: E402
from tunesemble.api import *  # noqa: E402, F403
from tunesemble.core.errors import InputError as InputError  # noqa: E402
from tunesemble.core.errors import RunError as RunError  # noqa: E402
from tunesemble.jobs import submit as submit  # noqa: E402


def __getattr__(name: str) -> ModuleType:
    """`tunesemble.ensembling` needs no import of its own, and costs nothing until it is used."""
    if name == "ensembling":
        return import_module("tunesemble.ensembling")
    raise AttributeError(f"module 'tunesemble' has no attribute {name!r}")
