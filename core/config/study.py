"""The schema of a study file."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator

from tunesemble.core.config.dimensions import Dimension, parse_dimension
from tunesemble.core.config.recipe import Recipe, flatten
from tunesemble.core.config.schema import Section
from tunesemble.core.config.sources import Split, TaskSource

MAX_TASKS = 100
DEFAULT_TRIALS = 32
SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _seconds(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    part = r"(\d+(?:\.\d+)?)\s*(min|[smhd])\s*"
    if not re.fullmatch(f"(?:{part})+", given.strip().lower()):
        raise ValueError(f"write a time as 90s, 20m, 1h30m or 2d, not {given!r}")
    return sum(float(amount) * SECONDS[unit] for amount, unit in re.findall(part, given.lower()))


class Search(Section):
    trials: int | None = Field(
        None,
        ge=1,
        description=f"Over every resume; with no `time` either, {DEFAULT_TRIALS} or a whole grid",
    )
    time: Annotated[float | None, BeforeValidator(_seconds)] = Field(
        None,
        gt=0,
        description="Such as `90s` or `1h30m`, over every resume, with the export's share reserved",
    )
    seed: int = Field(
        0, ge=0, lt=2**31, description="Seeds the proposals and, unless the recipe has one, the trials"
    )
    sampler: Literal["tpe", "random", "grid"] = Field("tpe", description="How recipes are proposed")
    recipes: list[dict[str, Any]] = Field([], description="Recipes to try first, each as changes to `recipe`")
    baselines: bool = Field(
        True,
        description="First fit linear models on TF-IDF and each frozen encoder, outside `trials`",
    )
    seeds: int = Field(1, ge=1, le=100, description="Trials of each recipe, with consecutive seeds")
    checkpoints: int = Field(
        4, ge=1, le=100, description="Per trial, evenly spaced; pruning happens at these"
    )
    prune: bool | None = Field(
        None, description="Stop hopeless trials; by default yes, except in a grid or with `seeds`"
    )
    disk: ByteSize = Field(
        ByteSize(20 * 10**9), gt=0, description="Budget for checkpoints' weights, such as `50GB`"
    )

    @property
    def is_ablation(self) -> bool:
        return self.sampler == "grid" or self.seeds > 1

    @property
    def prunes(self) -> bool:
        return not self.is_ablation if self.prune is None else self.prune

    @property
    def trial_limit(self) -> int | None:
        unbounded = self.trials is None and self.time is None and self.sampler != "grid"
        return DEFAULT_TRIALS if unbounded else self.trials


class Resources(Section):
    gpus_per_trial: float | None = Field(
        None, ge=0, le=1, description="1, a fraction, or 0 for CPUs; by default what the model's memory needs"
    )
    cpus_per_trial: int | None = Field(
        None, ge=1, description="By default the cores are shared by up to 4 trials"
    )


class Tracking(Section):
    uri: str | None = Field(
        None,
        description="An MLflow server; by default `MLFLOW_TRACKING_URI`, or else SQLite in the study folder",
    )
    upload: bool = Field(
        True, description="Give MLflow the export and the report. Neither takes any example to a server"
    )

    @field_validator("uri")
    @classmethod
    def _has_no_password(cls, uri: str | None) -> str | None:
        parts = urlsplit(uri or "")
        is_token = parts.scheme.startswith("http") and parts.username
        if (
            parts.password
            or is_token
            or re.search("pass|pwd|token|secret|key|sig", parts.query, re.IGNORECASE)
        ):
            raise ValueError(
                "a password or token here would be saved with the study. Set MLFLOW_TRACKING_URI instead."
            )
        return uri


class Ensembling(Section):
    combiner: str = Field(
        "auto", description="`auto` lets five combiners compete, and `all` every one; a name forces that one"
    )
    max_members: int = Field(5, ge=1, le=100, description="Most checkpoints for one task")
    max_total: int | None = Field(
        None, ge=1, description="Most checkpoints in all; one that tasks share counts once"
    )
    max_cost: float | None = Field(
        None, gt=0, description="Most work for a row, on average, as a multiple of the best single model's"
    )
    cascade: bool = Field(True, description="For classes, later members see only the rows still in doubt")
    folds: int = Field(5, ge=2, le=20, description="Folds of dev in which the combiners compete")
    learn_dev: bool | Literal["auto"] = Field(
        "auto",
        description="Train the chosen members again with dev; `auto` does so where it is cheap and helps",
    )
    calibrate: bool = Field(True, description="Make confidence match accuracy; no predicted class changes")


class Study(Section):
    name: str = Field(
        min_length=1, max_length=100, description="Names the study folder and the MLflow experiment"
    )
    plugins: list[str] = Field(
        [], description="Python files or modules with your own metrics, heads and regularisers"
    )
    tasks: dict[str, TaskSource] = Field(min_length=1, max_length=MAX_TASKS, description="By name")
    split: Split = Split()
    recipe: dict[str, Any] = Field(
        {}, description="Fixed for all trials; a key set here leaves the default space"
    )
    space: dict[str, Any] | None = Field(
        None, description="Replaces the default space; any recipe key may be searched"
    )
    search: Search = Search()
    ensemble: Ensembling = Ensembling()
    resources: Resources = Resources()
    tracking: Tracking = Tracking()

    @field_validator("recipe", "space")
    @classmethod
    def _dotted(cls, section: dict[str, Any] | None) -> dict[str, Any] | None:
        return section and flatten(section)

    @field_validator("tasks")
    @classmethod
    def _usable_names(cls, tasks: dict[str, TaskSource]) -> dict[str, TaskSource]:
        for name in tasks:
            if not name.strip() or len(name.encode()) > 80 or not name.isprintable():
                raise ValueError(f"a task's name must be printable and 1 to 80 bytes long, not {name!r:.100}")
        if len({name.casefold() for name in tasks}) < len(tasks):
            raise ValueError("two names differ only in letter case, so their prediction files could collide")
        return tasks

    @model_validator(mode="after")
    def _consistent(self) -> "Study":
        for index, changes in enumerate(self.search.recipes):
            self.fixed.with_values(flatten(changes), f"search.recipes.{index}")
        for key in self.dimensions or ():
            if key in self.recipe:
                raise ValueError(f"{key} is both fixed under recipe and searched under space. Keep one.")
        return self

    @cached_property
    def fixed(self) -> Recipe:
        return Recipe().with_values(self.recipe)

    @cached_property
    def dimensions(self) -> dict[str, Dimension] | None:
        """None stands for the default space."""
        self.fixed  # noqa: B018 - a fault in the recipe is reported before one in the space
        return (
            None
            if self.space is None
            else {key: parse_dimension(key, given) for key, given in self.space.items()}
        )
