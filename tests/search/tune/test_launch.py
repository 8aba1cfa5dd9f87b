"""A Ray that does not start. The driver is the real one, with a `ray.init` that fails in both its ways."""

import math
import os

import pytest
from support.faults import open_folder

from tunesemble.core.errors import RunError
from tunesemble.search.tune import launch

FAILING_START = """
import os, pathlib, ray

def init(**_):
    if not (crashed := pathlib.Path(__file__).with_name("crashed")).exists():
        crashed.touch()
        os._exit(1)
    raise Exception("The current node timed out during startup.")

ray.init = init
"""


@pytest.mark.slow
def test_a_start_that_fails_is_tried_again_and_then_explained(study, tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(FAILING_START)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(launch, "START_ATTEMPTS", 2)
    with pytest.raises(RunError, match=r"^Ray did not start in 2 attempts\..*timed out during startup\.$"):
        launch.run_search(open_folder(study, tmp_path / "out"), math.inf, lambda: None)
    assert capsys.readouterr().err.count("Trying again") == 1
