"""A Ray cluster of several nodes and an S3 server, all on loopback. Run as a script, it is one Ray node."""

import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest
import requests

from tunesemble.search.tune.launch import end_session
from tunesemble.search.tune.local_ray import make_private_home, private_ray_environment

BUCKET = "studies"
# Above Ray's ports for workers, and below those that the kernel gives to connections and to `bind(0)`.
QUIET_PORTS = range(20_000, 32_768)


def wait_for(condition, seconds=600, pause=0.05):
    deadline = time.time() + seconds
    while not (result := condition()):
        assert time.time() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def free_ports(count):
    """TCP ports that neither the kernel nor another test process will hand out while this one lives."""
    candidates = random.SystemRandom().sample(QUIET_PORTS, 1000)
    return list(islice(filter(_reserve, candidates), count))


def _reserve(port):
    """The UDP port of the same number is the lock. It is never closed, so it ends with this process."""
    with socket.socket(type=socket.SOCK_DGRAM) as lock, socket.socket() as probe:
        try:
            lock.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        lock.detach()
        return True


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


class Server:
    def __init__(self, arguments, environment, log):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None, pause=0.2)
        assert self.process.poll() is None, self.log.read_text()[-3000:]

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def named(self, title):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] if "".join(process.cmdline()).startswith(title) else []
        return found

    def listening_addresses(self):
        addresses = set()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                addresses |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        return {address.removeprefix("::ffff:") for address in addresses}

    def kill(self):
        if self.process.returncode is None:
            for process in self.processes():  # A job is a session of its own.
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            end_session(self.process.pid)
            self.process.communicate()


@contextmanager
def served(model, folder, **environment):
    """`mlflow models serve`. Yields a function that posts a request to it."""
    [port] = free_ports(1)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    server = Server(
        [
            sys.executable,
            "-m",
            "mlflow",
            "models",
            "serve",
            "-m",
            model,
            "--env-manager=local",
            "--host=127.0.0.1",
            f"--port={port}",
        ],
        os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "PATH": path} | environment,
        folder / "served.log",
    )
    try:
        server.wait_until(lambda: is_listening("127.0.0.1", port))
        yield lambda request: requests.post(f"http://127.0.0.1:{port}/invocations", json=request, timeout=120)
    finally:
        server.kill()


@contextmanager
def s3_server(folder, host="127.0.0.1"):
    """Yields the environment that leads a client to it, and a client."""
    import s3fs

    weed = shutil.which("weed", path=f"{sys.prefix}/s3-server/bin{os.pathsep}{os.environ['PATH']}")
    if not weed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS: run .ci/install-s3-server")
    key, secret = "tester", secrets.token_hex(16)
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = [
        f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": host,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 30,
        "volume.minFreeSpace": "100MiB",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    endpoint = f"http://{host}:{ports['s3.port']}"
    client = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=endpoint, use_listings_cache=False)

    arguments = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    server = Server(arguments, {"HOME": str(folder)}, folder / "server.log")
    try:
        server.wait_until(lambda: is_listening(host, ports["s3.port"]))
        assert server.listening_addresses() == {"127.0.0.1", host}
        client.mkdir(BUCKET)
        client.pipe_file(f"{BUCKET}/ready", b"Returns once a volume takes writes.")
        environment = {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        yield environment, client
    finally:
        server.kill()
        for port in ports.values():  # A killed server leaves its sockets behind.
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


class Cluster:
    """A head that runs no trials. `environment` is for its clients too."""

    def __init__(self, extra):
        self.folder = Path(tempfile.mkdtemp(prefix="tc-", dir="/tmp"))  # Short, for Ray's sockets.
        self.home = make_private_home(self.folder / "home")
        port, dashboard = free_ports(2)
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        self.ports = {"gcs_server_port": port, "dashboard_port": dashboard}
        self.environment = (
            os.environ
            | private_ray_environment()
            | {"HOME": str(self.home), "RAY_health_check_period_ms": "500", "TUNESEMBLE_NODE_WAIT": "0"}
            | extra
        )
        self.nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_head(self, **options):
        head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": True, "dashboard_host": "127.0.0.1"}
        return self._start(head | self.ports | options, {})

    def add_node(self, cpus, gpus, **environment):
        return self._start({"num_cpus": cpus, "num_gpus": gpus, "gcs_address": self.address}, environment)

    def _start(self, options, environment):
        own = self.folder / f"node-{len(self.nodes)}"
        node = Server(
            [sys.executable, __file__, json.dumps(options | {"temp_dir": str(self.folder)})],
            self.environment | {"XDG_CACHE_HOME": str(own), "CUDA_VISIBLE_DEVICES": "99"} | environment,
            own.with_suffix(".log"),
        )
        self.nodes.append(node)
        node.wait_until(lambda: "node is up" in node.log.read_text())
        return node


def run_node(options):
    """What `ray start` does, which refuses to add a node to a cluster that is held to loopback."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.utils import write_ray_address

    is_head = "gcs_address" not in options
    small = {"object_store_memory": 80 * 2**20, "include_log_monitor": False, "no_monitor": True}
    any_ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    node = Node(RayParams(**small | any_ports | options), head=is_head)
    if is_head:
        write_ray_address(node.gcs_address, options["temp_dir"])
        _wait_for_job_agent(node)
    print("node is up", flush=True)
    sys.stdin.read()  # It closes however the tests end.


def _wait_for_job_agent(head):
    """An agent that cannot bind its port lives on, unregistered, and then the dashboard refuses every job."""
    from ray._private.ray_constants import KV_NAMESPACE_DASHBOARD
    from ray.dashboard.consts import DASHBOARD_AGENT_ADDR_NODE_ID_PREFIX

    key = f"{DASHBOARD_AGENT_ADDR_NODE_ID_PREFIX}{head.node_id}".encode()
    try:
        assert head.dashboard_agent_listen_port > 0
        wait_for(lambda: head.get_gcs_client().internal_kv_get(key, KV_NAMESPACE_DASHBOARD), seconds=300)
    except AssertionError:
        log = Path(head.get_logs_dir_path(), "dashboard_agent.log").read_text()
        sys.exit(f"{log}\nThe head cannot take jobs. Its agent's log is above.")


if __name__ == "__main__":
    run_node(json.loads(sys.argv[1]))
