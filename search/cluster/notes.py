"""What passes between a command and the process that talks to Ray for it."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel

from tunesemble.core.errors import InputError

# Ray sets it in every job.
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


class Note(BaseModel):
    text: str
    # After such a note, `submit` has nothing left to wait for.
    accepts_job: bool = False


class Stage(BaseModel):
    """A call of `MODULE:NAME` with the study folder and these arguments."""

    function: str
    arguments: list[Any]


class Verdict(BaseModel):
    error: str | None = None
    is_bad_input: bool = False
    # What a stage returned, as JSON.
    result: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        return cls(error=str(error), is_bad_input=isinstance(error, InputError))


type Tell = Callable[[Note], None]

NODE_STARTING = Note(text="The autoscaler is starting a node, which may take some minutes.", accepts_job=True)
