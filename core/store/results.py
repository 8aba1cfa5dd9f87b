"""Reads a stored result as its record, or says how to get past a damaged one."""

from pydantic import BaseModel, ValidationError

from tunesemble.core.store.storage import Damaged, Storage


def read_result[R: BaseModel](storage: Storage, name: str, kind: type[R], then: str) -> R | None:
    """None if there is no such file. `then` is what follows from deleting it."""
    try:
        return kind.model_validate_json(storage.read(name))
    except FileNotFoundError:
        return None
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
        raise damaged_result(storage, name, cause, then) from None


def damaged_result(storage: Storage, name: str, cause: str, then: str) -> Damaged:
    return Damaged(f"{storage.url(name)} is damaged ({cause}). Restore it, or delete it: {then}.")
