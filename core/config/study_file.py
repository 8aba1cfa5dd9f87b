"""Reads a study file and applies `--set` changes to it."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from tunesemble.core.config.hugging_face import as_frame
from tunesemble.core.config.recipe import flatten
from tunesemble.core.config.schema import parse
from tunesemble.core.config.study import Study
from tunesemble.core.errors import InputError
from tunesemble.core.user_code import is_module_name, run_listed

MAX_BYTES = 250_000
FILE_KEYS = ("train", "dev", "holdout", "test")

StudySource = str | os.PathLike[str] | Mapping[str, Any]
Changes = Mapping[str, Any] | Iterable[str]


def load_study(source: StudySource, changes: Changes = ()) -> tuple[Study, dict[str, Any]]:
    """The study with absolute paths, and the DataFrames that a Python caller gave in place of files.

    Paths in a file are relative to that file; those in `changes` or a mapping, to the working directory.
    """
    if isinstance(source, Mapping):
        content = {"name": "study", **_copy_sections(source)}
    else:
        content = {"name": Path(source).stem, **_read(Path(source))}
        _anchor_paths(content, Path(source).absolute().parent)
    for key, value in parse_changes(changes).items():
        _apply(content, key, _copy_sections(value))
    _anchor_paths(content, Path.cwd())
    frames = {}
    for name, task in _task_sections(content):
        for key in FILE_KEYS:
            if hasattr(frame := as_frame(task.get(key), f"tasks.{name}.{key}"), "columns"):
                frames[f"DataFrame {name}.{key}"], task[key] = frame, f"DataFrame {name}.{key}"
    if not (
        isinstance(plugins := content.get("plugins", []), list) and all(isinstance(p, str) for p in plugins)
    ):
        raise InputError(
            f"plugins: give a list of files or modules, such as [parts.py], not {plugins!r:.80}."
        )
    run_listed(plugins)  # The tasks may name their metrics.
    return parse(Study, content), frames


def parse_changes(changes: Changes) -> dict[str, Any]:
    if isinstance(changes, Mapping):
        return dict(changes)
    parsed = {}
    for change in [changes] if isinstance(changes, str) else changes:
        key, equals, text = change.partition("=")
        if not (key and equals):
            raise InputError(f"--set takes dotted.key=value, not {change!r}.")
        parsed[key.strip()] = _parse_yaml(text, f"--set {key}")
    return parsed


def _copy_sections(section: Any) -> Any:
    if not isinstance(section, Mapping) or hasattr(section, "with_format"):  # A DatasetDict is no section.
        return section
    return {key: _copy_sections(value) for key, value in section.items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the study file {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit for a study file, {MAX_BYTES:,} bytes.")
    content = _parse_yaml(data, str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a study file: it should hold keys such as name and tasks.")
    # A heading with nothing under it, or only comments, is as if it were absent.
    return {key: value for key, value in content.items() if value is not None}


def _parse_yaml(text: str | bytes, where: str) -> Any:
    """YAML 1.2, in which 1e-5 is a number and `no` is a word. A repeated key is an error."""
    try:
        yaml = YAML(typ="safe", pure=True)
        yaml.composer.warn_double_anchors = False  # YAML allows them.
        parsed = yaml.load(text)
        # Through JSON, piece by piece: keys and dates become text, and aliases cannot blow up unnoticed.
        pieces, size = [], 0
        for piece in json.JSONEncoder(default=str).iterencode(parsed):
            pieces.append(piece)
            if (size := size + len(piece)) > 6 * MAX_BYTES:
                raise ValueError("its aliases expand past the size limit")
        content = json.loads("".join(pieces))
        json.dumps(content, ensure_ascii=False).encode()  # Half of a surrogate pair could not be stored.
        return content
    except (LookupError, AssertionError):  # as ruamel raises for `!!bool x` or `%YAML 1.9`
        raise InputError(f"{where}: not valid YAML: a !!tag or the %YAML line is wrong.") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{where}{line}: not valid YAML: {cause:.200}") from None


def _apply(content: dict[str, Any], key: str, value: Any) -> None:
    head, _, rest = key.partition(".")
    if head in ("recipe", "space") and rest:
        _apply_to_recipe_key(content, head, rest, value)
        return
    # A task's name may hold dots, and the keys inside a task hold none.
    path = [head, *rest.rsplit(".", 1)] if head == "tasks" and rest else key.split(".")
    if head == "tasks" and rest in dict(_task_sections(content)):
        path = [head, rest]
    for part in path[:-1]:
        content = content.setdefault(part, {})
        if not isinstance(content, dict):
            raise InputError(f"--set {key}: {part} holds a value, not further keys.")
    content[path[-1]] = value
    if head == "tasks" and len(path) == 2 and value is None:
        del content[path[-1]]


def _apply_to_recipe_key(content: dict[str, Any], head: str, key: str, value: Any) -> None:
    """Fixing a key takes it out of the space, and searching it takes it out of the recipe."""
    for section in ("recipe", "space"):
        if isinstance(content.get(section), dict):
            content[section] = flatten(content[section])
    if not isinstance(content.get(head), dict):
        content[head] = {}
    searched, _, bound = key.rpartition(".")
    if head == "space" and bound in ("low", "high", "log") and searched != "task_weights":
        bounds = content["space"].get(searched)
        key, value = searched, {**(bounds if isinstance(bounds, dict) else {}), bound: value}
    changed = flatten({key: value})
    content[head].update(changed)
    other = content.get("space" if head == "recipe" else "recipe")
    for name in changed:
        if isinstance(other, dict):
            other.pop(name, None)


def _task_sections(content: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    tasks = content.get("tasks")
    return (
        [(n, task) for n, task in tasks.items() if isinstance(task, dict)] if isinstance(tasks, dict) else []
    )


def _anchor_paths(content: dict[str, Any], base: Path) -> None:
    def anchored(path: Any) -> Any:
        is_path = isinstance(path, os.PathLike) or (isinstance(path, str) and "://" not in path)
        return str(base / os.path.expanduser(path)) if is_path else path  # noqa: PTH111 - Path raises for ~x.

    def encoder(name: Any) -> Any:
        """A name that is no folder is left for the hub."""
        if isinstance(name, list):
            return [encoder(item) for item in name]
        path = anchored(name)
        return path if name and isinstance(path, str) and Path(path).is_dir() else name

    if isinstance(plugins := content.get("plugins"), list | tuple):
        content["plugins"] = [p if isinstance(p, str) and is_module_name(p) else anchored(p) for p in plugins]
    for _, task in _task_sections(content):
        task.update({key: anchored(task[key]) for key in FILE_KEYS if key in task})
    search = content.get("search")
    given = search.get("recipes") if isinstance(search, dict) else None
    for section in (content.get("recipe"), content.get("space"), *(given if isinstance(given, list) else ())):
        if isinstance(section, dict) and "encoder" in section:
            section["encoder"] = encoder(section["encoder"])
