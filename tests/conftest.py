import gc
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from support.studies import make_encoder, write_study

from tunesemble.core.garbage import collect_rarely

collect_rarely()
# The models here are too small to gain from threads, which on a busy machine only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A test is slow if it uses one of these fixtures, or if its own code has one of these names.
SLOW_FIXTURES = {"finished", "recorded", "two_at_once", "bucket", "cluster", "browser"}
SLOW_NAMES = {"command", "subprocess", "Running", "Tracker", "search_without_ray", "run_without_ray"}
# These start first, so that no worker is left with a long file at the end.
LONGEST_FILES = ["test_cluster", "test_faults", "test_docs", "test_export", "test_mlflow", "test_examples"]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & {*item.fixturenames} or SLOW_NAMES & {*item.function.__code__.co_names}:
            item.add_marker(pytest.mark.slow)
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    # Spares each garbage collection a walk through everything that has been imported.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report its frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def network_log(tmp_path_factory):
    """Puts every child process under the network guard, and keeps the user's own settings out."""
    log = tmp_path_factory.mktemp("network") / "refused.log"
    log.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETWORK_GUARD_LOG", str(log))
        patch.setenv(
            "PYTHONPATH", str(Path(__file__).parent / "support" / "network_guard"), prepend=os.pathsep
        )
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
            patch.delenv(name, raising=False)
        yield log


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(network_log):
    yield
    refused = network_log.read_text()
    network_log.write_text("")
    assert refused == ""


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, make)` is a folder that `make(folder)` fills, once for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def get(name, make):
        folder, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder

    return get


@pytest.fixture(scope="session")
def encoder(made_once):
    return made_once("encoder", make_encoder)


@pytest.fixture
def study(tmp_path, encoder):
    return write_study(tmp_path / "data", encoder)


@pytest.fixture(scope="session")
def finished_study(made_once, encoder):
    search = {"trials": 10, "checkpoints": 3}
    return made_once("finished", lambda folder: write_study(folder, encoder, search=search)) / "study.yaml"


@pytest.fixture(scope="session")
def finished(made_once, finished_study):
    """The folder of one run, for tests that only read it. Its trials are trained here, without Ray."""
    from support.faults import run_without_ray

    return made_once("finished/out", lambda out: run_without_ray(finished_study, out))


@pytest.fixture
def finished_copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "copy"))
