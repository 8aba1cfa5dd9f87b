"""predictor.py: the modules that `Predictor` needs, joined into one file."""

import ast
from importlib.util import find_spec
from pathlib import Path

PREDICTOR = "tunesemble.ensembling.standalone.predictor"
HEADER = '''"""Runs the model in this folder with onnxruntime, tokenizers and NumPy. Written by tunesemble.

    from predictor import Predictor

    Predictor(FOLDER).predict(["A fine film.", "Dull."])
"""
'''


def modules(name: str = PREDICTOR, found: dict[str, str] | None = None) -> dict[str, str]:
    """Each one's source without its imports of ours, after those that it imports."""
    found = {} if found is None else found
    spec = find_spec(name)
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).read_text()
    lines = source.splitlines(keepends=True)
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("tunesemble."):
            if node.module not in found:
                modules(node.module, found)
            for line in range(node.lineno - 1, node.end_lineno or node.lineno):
                lines[line] = ""
    found[name] = "".join(lines)
    return found


def predictor_source() -> str:
    return HEADER + "".join(f"\n\n# From {name}\n{source}" for name, source in modules().items())
