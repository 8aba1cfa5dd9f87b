"""A quick exit loses nothing that an ordinary one would keep."""

import subprocess
import sys

import pytest

SCRIPT = """
import atexit, os, sys, threading
from tunesemble.core.garbage import quick_exit

class Costly:
    def __del__(self, write=os.write):
        write(1, b"freed")

kept = Costly()
with quick_exit():
    atexit.register(print, "handler")
    threading.Thread(target=lambda: threading.main_thread().join() or print("thread")).start()
    print("result")
    {ending}
"""


@pytest.mark.parametrize(
    ("ending", "status", "freed"),
    [("sys.exit()", 0, []), ("sys.exit(2)", 2, []), ("raise ValueError", 1, ["freed"])],
)
def test_output_threads_handlers_and_the_status_survive(ending, status, freed):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(ending=ending)], capture_output=True, text=True
    )
    assert done.returncode == status
    assert sorted(done.stdout.split()) == [*freed, "handler", "result", "thread"]


def test_a_file_that_a_plugin_left_open_is_written(tmp_path):
    source = b"log = open('log', 'w'); log.write('kept')"
    ending = f"from tunesemble.core.user_code import Plugin; Plugin('p.py', {source}).load(); sys.exit()"
    subprocess.run([sys.executable, "-c", SCRIPT.format(ending=ending)], cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "kept"
