"""Starting a local Ray. The driver is the real one, first with a `ray.init` that fails in both its ways."""

import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.faults import open_folder

from tunesemble.core.errors import RunError
from tunesemble.search.tune import launch
from tunesemble.search.tune.local_ray import private_ray_environment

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
    early = launch.Driver()
    early.process.wait()  # As when it fails while the first heads are fitted.
    with pytest.raises(RunError, match=r"^Ray did not start in 2 attempts\..*timed out during startup\.$"):
        launch.run_search(open_folder(study, tmp_path / "out"), math.inf, lambda: None, early)
    assert capsys.readouterr().err.count("Trying again") == 1


HOMES = """
import os, pathlib, sys, psutil, ray
from tunesemble.search.tune.driver import _start_local_ray

_start_local_ray(pathlib.Path(sys.argv[1]))
servers = {child.environ()["HOME"] for child in psutil.Process().children()}
print("homes", *servers, ray.get(ray.remote(lambda: os.environ["HOME"]).remote()))
"""


def test_workers_get_the_real_home_and_rays_servers_a_private_one():
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        environment = os.environ | launch.TUNE_ENVIRONMENT | private_ray_environment()
        printed = subprocess.check_output([sys.executable, "-c", HOMES, scratch], env=environment, text=True)
    assert f"homes {scratch}/home {Path.home()}" in printed.splitlines()
