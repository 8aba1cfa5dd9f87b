"""The environment that keeps a Ray on this machine to itself."""

import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunesemble.core.garbage import collect_rarely

REAL_HOME = "TUNESEMBLE_REAL_HOME"


def private_ray_environment() -> dict[str, str]:
    """To be set before Ray is imported. Never on a real cluster, whose nodes must reach each other."""
    return {
        # Despite its name, the only switch that makes every listener bind to loopback on Linux.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head that `ray.init` did not start still reports that its statistics are off.
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray would start a worker for every core, of which a search uses a few.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
        # On a busy machine Ray would give up on processes that are only slow.
        "RAY_agent_register_timeout_ms": "600000",
        "RAY_worker_register_timeout_seconds": "600",
        # Ray's processes get another home, from which Python would not find `pip install --user` packages.
        "PYTHONUSERBASE": site.getuserbase(),
    }


def make_private_home(folder: Path) -> Path:
    """Even with statistics off, a Ray head asks the cloud metadata addresses who its host is,
    unless this file in its home names a provider. It must not go in the user's real home."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return folder


@contextmanager
def private_home(folder: Path) -> Iterator[str]:
    """Processes started inside get that home. Yields the real one, where trials find caches and keys."""
    real = str(Path.home())
    os.environ["HOME"] = str(make_private_home(folder))
    try:
        yield real
    finally:
        os.environ["HOME"] = real


def prepare_worker() -> None:
    """Ray calls this in each new worker, before anything of the trial's is imported."""
    os.environ["HOME"] = os.environ[REAL_HOME]
    collect_rarely()
