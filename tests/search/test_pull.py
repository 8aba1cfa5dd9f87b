"""Pulling a cluster's results loses nothing that was made here."""

import json

from support.studies import snapshot

import tunesemble
from tunesemble.core.store.openings import read_openings
from tunesemble.core.store.storage import Storage


def digest(folder):
    return json.loads((folder / "export/export.json").read_text())["digest"]


def test_a_pull_follows_the_cluster_but_keeps_local_results_and_counts_both_openings(
    finished_copy, tmp_path, monkeypatch
):
    monkeypatch.setattr("tunesemble.reports.html.page.write_report", lambda folder: "")  # It is slow.
    cluster, worked, untouched = finished_copy, tmp_path / "worked", tmp_path / "untouched"
    for local in (worked, untouched):
        tunesemble.jobs.pull(f"file://{cluster}", out=local, weights=True)
        for name in ("NOTES.md", "export/NOTES.md"):
            (local / name).write_text("mine")
    first = digest(cluster)
    tunesemble.ensemble(worked, max_total=1)
    tunesemble.export(worked)
    tunesemble.ensemble(cluster, combiner="majority_vote", max_members=3)
    tunesemble.export(cluster)
    (cluster / "NOTES.md").write_text("theirs")
    before = snapshot(worked)
    for local in (worked, worked, untouched):
        tunesemble.jobs.pull(f"file://{cluster}", out=local)
        assert (local / "NOTES.md").read_text() == (local / "export/NOTES.md").read_text() == "mine"
    after = snapshot(worked)
    assert {name.name for name in before if before[name] != after[name]} <= {"opened.json"}
    assert len(read_openings(Storage(worked))) == len({first, digest(worked), digest(cluster)}) == 3
    assert len(read_openings(Storage(untouched))) == 2
    assert digest(worked / "pulled") == digest(untouched) == digest(cluster)
    assert len(tunesemble.predict(worked / "pulled", ["ball"], "topic")) == 1
