"""Several hosts on one Linux machine, each with its own address, name, processes, /tmp and home folder.

They hang on a switch that has no way out. All of it lives in namespaces that end with the calling script.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
# The calling script's own address on the switch.
SWITCH = "10.77.0.1"
NAMESPACES = ["--net", "--mount", "--uts", "--pid"]
UNSHARE = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
HOME = "/tmp/home"
# The checkout stands for the software that is installed on each host. It may lie under /tmp itself.
OWN_DISK = f"""
mount -t tmpfs disk /tmp && mount -t tmpfs shm /dev/shm
mkdir -p {HOME} "$PWD" && mount --no-canonicalize --bind . "$PWD"
ip link set lo up
"""


def isolate():
    """Starts this script again, in namespaces of its own, and there makes the switch."""
    if os.getpid() != 1:
        os.chdir(ROOT)
        script = ["sh", "-ec", f'{OWN_DISK} exec "$@"', "sh", *sys.orig_argv]
        os.execvpe("unshare", [*UNSHARE, "--map-root-user", *script], _environment())
    ip("link add name switch type bridge")
    ip(f"address add {SWITCH}/24 dev switch")
    ip("link set switch up")


def _environment():
    """None of the user's keys, proxies or clusters."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
    return {"PATH": path, "HOME": HOME, "PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Host:
    def __init__(self, name, number, environment):
        self.name, self.address = name, f"10.77.0.{number}"
        self.environment = _environment() | environment
        # A shell that waits also collects the host's orphans.
        script = f"{OWN_DISK} hostname {name}; echo up; sleep infinity & wait"
        self.outer = subprocess.Popen([*UNSHARE, "sh", "-ec", script], cwd=ROOT, stdout=subprocess.PIPE)
        assert self.outer.stdout.readline() == b"up\n"
        [self.init] = psutil.Process(self.outer.pid).children()
        ip(f"link add name {name} type veth peer name eth0 netns {self.init.pid}")
        ip(f"link set {name} master switch up")
        self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")
        self.run(f"ip route add default via {SWITCH}")  # Ray finds its own address by that route.

    def run(self, script):
        """Its output goes to a file, which a server that it starts may keep open."""
        log = Path(f"/tmp/{self.name}-{time.time_ns()}.log")
        with log.open("w") as output:
            done = subprocess.run(
                ["nsenter", f"--target={self.init.pid}", *NAMESPACES, "sh", "-ec", f"cd; {script}"],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        assert done.returncode == 0, f"{self.name}: {script}\n{log.read_text()}"
        return log.read_text()

    def power_off(self):
        """The link goes first, so that no other host is told that its connections have closed."""
        self.cut_off()
        self.outer.kill()
        self.outer.communicate()

    def cut_off(self):
        ip(f"link set {self.name} nomaster")

    def reconnect(self):
        ip(f"link set {self.name} master switch")
