"""The two failures that users see as a message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something that the user supplied is wrong. The command line exits with 2."""


class RunError(RuntimeError):
    """The input was fine but the work failed. The command line exits with 1."""


class Diverged(RunError):
    def __str__(self) -> str:
        return "training diverged: the loss or the predictions are not finite; lower learning_rate"


def nearest(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows "unknown NAME": the likely spelling, or else every choice."""
    choices = list(valid)
    close = get_close_matches(name, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
