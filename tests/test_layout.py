"""Who may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OURS = {
    "core": {"core"},
    "search": {"core", "search"},
    "ensembling": {"core", "ensembling"},
    "reports": {"core", "ensembling", "reports"},
}
FORBIDDEN = {
    "core": {"ray", "optuna", "mlflow"},
    "search": {"mlflow"},
    "ensembling": {"ray", "optuna", "mlflow"},
    "reports": {"ray"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", OURS)
def test_each_folder_imports_only_what_lies_below_it(folder):
    found = [(path.name, name) for path in (ROOT / folder).glob("*.py") for name in imports(path)]
    assert found
    assert [
        (file, name) for file, name in found if name[0] == "tunesemble" and name[1] not in OURS[folder]
    ] == []
    assert [
        (file, name) for file, name in found if name[0] in {*FORBIDDEN[folder], "transformers", "pickle"}
    ] == []


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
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
