"""Units that a study names: metrics, heads and regularisers. Ours and a user's register alike."""

import re

from tunesemble.core.errors import InputError, nearest


class Registry[T](dict[str, T]):
    def __init__(self, what: str) -> None:
        super().__init__()
        self.what = what

    def add(self, name: str, unit: T) -> T:
        # Names end up in dotted keys, MLflow's metric names and file names.
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
            raise InputError(f"A {self.what}'s name is up to 40 letters, digits and _, not {name!r:.60}.")
        if name in self:
            raise InputError(f"There is already a {self.what} named {name!r}. Choose another name.")
        self[name] = unit
        return unit

    def __missing__(self, name: str) -> T:
        raise InputError(f"Unknown {self.what} {name!r}. {nearest(str(name), self)}")
