"""The command line in this process, which spares the seconds that a new one takes to import torch."""

from typer.testing import CliRunner

from tunesemble.cli import app

# A search with this environment starts one worker, whose trials run one after another.
ONE_CORE = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}


def printed_by(*arguments):
    """What `tunesemble ARGUMENTS` writes to standard output. It must succeed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout
