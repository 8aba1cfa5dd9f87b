"""Who may import what."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tunesemble.core.own_code import copy_code

ROOT = Path(__file__).parent.parent
# The layers of each top-level folder, lowest first. "" is the folder's own files.
LAYERS = {
    "core": ["", "config", "data", "models", "store", "training", "starter"],
    "search": ["", "cluster", "tune", "jobs"],
    "ensembling": ["combine", "", "standalone", "export", "convert"],
    "reports": ["", "views", "html", "tracking"],
}
BELOW = {"core": set(), "search": {"core"}, "ensembling": {"core"}, "reports": {"core", "ensembling"}}
FORBIDDEN = {
    "core": {"ray", "optuna", "mlflow"},
    "search": {"mlflow"},
    "ensembling": {"ray", "optuna", "mlflow"},
    "reports": {"ray"},
}
# Exports name this module, so it cannot move into the layer that it belongs to.
PLACED = {("reports", "mlflow_model"): "tracking"}
SOLE_IMPORTS = {
    "transformers_loading.py": "transformers",
    "transformers_folder.py": "transformers",
    "legacy_bin.py": "pickle",
}
PICKLE_ERROR = ["pickle", "UnpicklingError"]
MOST_FILES = 16
SOURCES = {top: sorted((ROOT / top).rglob("*.py")) for top in LAYERS}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def level(top, child):
    return LAYERS[top].index(PLACED.get((top, child), child if (ROOT / top / child).is_dir() else ""))


def is_allowed(path, name):
    top, child, *_ = path.with_suffix("").relative_to(ROOT).parts
    if name[0] != "tunesemble":
        allowed = {SOLE_IMPORTS.get(path.name)}
        return name[0] not in {*FORBIDDEN[top], "transformers", "pickle"} - allowed or name == PICKLE_ERROR
    return level(top, name[2]) <= level(top, child) if name[1] == top else name[1] in BELOW[top]


@pytest.mark.parametrize("top", LAYERS)
def test_each_layer_imports_only_what_lies_below_it(top):
    found = [(path, name) for path in SOURCES[top] for name in imports(path)]
    assert {level(top, path.relative_to(ROOT / top).with_suffix("").parts[0]) for path, _ in found} == set(
        range(len(LAYERS[top]))
    )
    assert [(path, name) for path, name in found if not is_allowed(path, name)] == []


def test_an_upward_import_would_be_caught():
    assert not is_allowed(ROOT / "core/data/tables.py", ["tunesemble", "core", "store", "folder"])
    assert not is_allowed(ROOT / "core/models/minbert/encoder.py", ["tunesemble", "search", "space"])
    assert not is_allowed(ROOT / "ensembling/combine/blend.py", ["tunesemble", "ensembling", "contest"])


def test_no_folder_has_outgrown_itself():
    folders = {path.parent for top in (*LAYERS, "app", "tests") for path in (ROOT / top).rglob("*.py")}
    assert [folder for folder in folders if len(list(folder.glob("[!_]*.py"))) > MOST_FILES] == []


def test_a_wheel_and_an_exports_code_have_every_package(tmp_path):
    modules = {Path("tunesemble", path.relative_to(ROOT)) for paths in SOURCES.values() for path in paths}
    modules |= {Path("tunesemble", path.name) for path in ROOT.glob("app/*.py")}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(module.parent.parts) for module in modules}
    copy_code(tmp_path)
    assert {path.relative_to(tmp_path) for path in tmp_path.rglob("*.py")} == modules


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import tunesemble.core.training.trial, tunesemble.ensembling.export.serving", ["transformers"]),
        ("import tunesemble.cli", ["numpy", "pydantic", "torch"]),
        ("import tunesemble; tunesemble.ensembling.fit([[0.2, 0.9, 0.1, 0.7]], [0, 1, 0, 1])", ["torch"]),
        ("import tunesemble.reports.status, tunesemble.reports.terminal", ["pandas", "torch", "mlflow"]),
    ],
)
def test_light_entry_points_stay_light(code, heavy):
    script = f"{code}; import sys; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_search_is_a_verb_even_after_its_package_is_imported():
    import tunesemble
    from tunesemble.search.space import Space

    assert Space.__module__ == "tunesemble.search.space"
    assert tunesemble.search is tunesemble.api.search
