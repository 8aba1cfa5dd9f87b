"""What a search on a cluster tells whoever started it."""

from collections.abc import Callable

from pydantic import BaseModel

# Ray sets it in every job.
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


class Note(BaseModel):
    text: str
    # After such a note, `submit` has nothing left to wait for.
    accepts_job: bool = False


type Tell = Callable[[Note], None]

NODE_STARTING = Note(text="The autoscaler is starting a node, which may take some minutes.", accepts_job=True)
