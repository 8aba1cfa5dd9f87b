"""The heads and regularisers from plugins that a recipe uses."""

from collections.abc import Iterable
from typing import Any

from tunesemble.core.config.recipe import LINEAR, Recipe
from tunesemble.core.config.task import Task
from tunesemble.core.errors import InputError, nearest
from tunesemble.core.registry import HEADS, REGULARISERS, Registry


def is_cosine(recipe: Recipe, task: Task) -> bool:
    return task.is_pair and recipe.pairs == "cosine"


def _heads(recipe: Recipe, tasks: Iterable[Task]) -> list[Any]:
    """A task keeps the linear head if the user's has no class for its kind."""
    by_kind = HEADS.get(recipe.head, {}) if recipe.head != LINEAR else {}
    return [by_kind[task.kind] for task in tasks if task.kind in by_kind and not is_cosine(recipe, task)]


def default_options(recipe: Recipe, tasks: Iterable[Task]) -> dict[str, Any]:
    units = [*_heads(recipe, tasks), *recipe.user_regularisers().values()]
    return {key: value for unit in units for key, value in unit.options.items()}


def code_of(recipe: Recipe, tasks: Iterable[Task]) -> dict[str, str]:
    """By recipe key, the checksum of the plugin that it needs."""
    head = {"head": HEADS.origins[recipe.head]} if _heads(recipe, tasks) else {}
    return head | {f"regularisers.{name}": REGULARISERS.origins[name] for name in recipe.user_regularisers()}


def refuse_unknown_units(recipe: Recipe) -> None:
    if recipe.head != LINEAR:
        _refuse_unknown(recipe.head, HEADS, "recipe.head", LINEAR)
    for name in recipe.regularisers:
        _refuse_unknown(name, REGULARISERS, "recipe.regularisers")
    units = [*REGULARISERS.values(), *(head for by_kind in HEADS.values() for head in by_kind.values())]
    declared = {key: None for unit in units for key in unit.options}
    for key in recipe.options.keys() - declared.keys():
        hint = nearest(key, declared) if declared else "List the file that has it under `plugins`."
        raise InputError(f"recipe.options: no head or regulariser has the option {key!r}. {hint}")


def _refuse_unknown(name: str, registry: Registry[Any], key: str, *others: str) -> None:
    known = [*others, *(each for each in registry if not registry.is_ours(each))]
    if name not in known:
        hint = nearest(name, known) if known[len(others) :] else "List the file that has it under `plugins`."
        raise InputError(f"{key}: no plugin has a {registry.what} named {name!r}. {hint}")
