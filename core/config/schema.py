"""The base of every section of the study file, and its errors in plain words."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tunesemble.core.errors import InputError, nearest


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,  # a column or a task may be called 2024
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            valid = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in valid:
                    raise ValueError(f"unknown key {key!r}. {nearest(str(key), valid)}")
        return given


S = TypeVar("S", bound=Section)


def parse[S: Section](section: type[S], given: Any, where: str = "") -> S:
    """Validate `given`, reporting the first fault by its dotted key under `where`."""
    try:
        return section.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(str(part) for part in (where, *fault["loc"]) if part != "")
        if fault["type"] == "value_error":
            cause = str(fault["ctx"]["error"])
        elif fault["type"] == "missing":
            cause = "this key is required"
        else:
            cause = f"{fault['msg']}, not {fault['input']!r:.80}"
        raise InputError(f"{key}: {cause}" if key else cause) from None
