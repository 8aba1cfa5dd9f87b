"""Units that a study names: metrics, heads and regularisers. Ours and a user's register alike.

One process may hold several versions of a user's unit, as when a notebook loads an older export. A name
means the version last put to use, and a model asks for the one that it was trained with.
"""

import re
import sys
import traceback
from collections import defaultdict
from typing import Any

from tunesemble.core.errors import InputError, nearest

OURS = "tunesemble"
# A plugin runs as a module named by this and the SHA-256 of its source.
PLUGIN_MODULE = "tunesemble_plugin_"


def _origin() -> str:
    """Whose import is under way: OURS, a plugin's checksum, or any other module's name."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    module = next((f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>"), "")
    return OURS if module.startswith(f"{OURS}.") else module.removeprefix(PLUGIN_MODULE)


class Registry[T](dict[str, T]):
    def __init__(self, what: str) -> None:
        super().__init__()
        self.what = what
        self.origins: dict[str, str] = {}
        self.by_origin: dict[str, dict[str, T]] = defaultdict(dict)
        REGISTRIES.append(self)

    def add(self, name: str, unit: T) -> T:
        # Names end up in dotted keys, MLflow's metric names and file names.
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
            raise InputError(f"A {self.what}'s name is up to 40 letters, digits and _, not {name!r:.60}.")
        origin = _origin()
        # A notebook's cell may be run again, but a plugin runs once.
        if self.is_ours(name) or (name in self.by_origin[origin] and PLUGIN_MODULE + origin in sys.modules):
            raise InputError(f"There is already a {self.what} named {name!r}. Choose another name.")
        self[name] = self.by_origin[origin][name] = unit
        self.origins[name] = origin
        return unit

    def is_ours(self, name: str) -> bool:
        return self.origins.get(name) == OURS

    def added_here(self) -> dict[str, T]:
        """By the module that is being imported."""
        return self.by_origin[_origin()]

    def use(self, origin: str) -> None:
        self.update(self.by_origin[origin])
        self.origins.update(dict.fromkeys(self.by_origin[origin], origin))

    def forget(self, origin: str) -> None:
        for name in self.by_origin.pop(origin, {}):
            del self[name], self.origins[name]

    def __missing__(self, name: str) -> T:
        raise InputError(f"Unknown {self.what} {name!r}. {nearest(str(name), self)}")


REGISTRIES: list[Registry[Any]] = []
# These hold torch's classes, and lie here so that a recipe can be checked without importing it.
HEADS = Registry[dict[str, Any]]("head")  # by the kind of task
REGULARISERS = Registry[Any]("regulariser")
