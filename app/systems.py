"""The operating systems that tunesemble runs on."""

import platform
from collections.abc import Callable
from functools import wraps

from tunesemble.core.errors import RunError


def refuses_windows[**P, R](verb: Callable[P, R]) -> Callable[P, R]:
    """Writing files safely and ending Ray's processes rely on POSIX calls."""

    @wraps(verb)
    def checked(*arguments: P.args, **options: P.kwargs) -> R:
        if platform.system() == "Windows":
            raise RunError("tunesemble runs on Linux and macOS. On Windows, install it inside WSL 2.")
        return verb(*arguments, **options)

    return checked
