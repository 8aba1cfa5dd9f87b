"""The docs' commands run, their links lead somewhere, and the reference follows the schema."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support.cli import ONE_CORE

from tunesemble.core.models.pretrained import ENCODER_PATHS
from tunesemble.search.shortlist import CANDIDATES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readmes_first_study_runs_as_it_is_written(tmp_path, encoder):
    section = (ROOT / "README.md").read_text().partition("## A first study")[2].partition("\n## ")[0]
    script, python = (re.findall(f"```{kind}\n(.*?)```", section, re.DOTALL)[0] for kind in ("sh", "python"))
    (tmp_path / "data").mkdir()
    for sample, name in (("reviews-train.csv", "data/reviews.csv"), ("reviews-test.csv", "new.csv")):
        pd.read_csv(ROOT / "app/sample" / sample).head(160).to_csv(tmp_path / name, index=False)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= ONE_CORE
    # The network guard would refuse the downloads, so every encoder of `auto` is one at hand.
    environment[ENCODER_PATHS] = json.dumps(dict.fromkeys(CANDIDATES, str(encoder)))
    for command in (["sh", "-ec", script], [sys.executable, "-c", python]):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    predictions, new = (pd.read_csv(tmp_path / name) for name in ("predictions.csv", "new.csv"))
    assert predictions["id"].tolist() == new["id"].tolist()
    assert (tmp_path / "runs/data/report.html").is_file()


def test_the_reference_is_that_of_todays_schema():
    generator = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/generate_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
