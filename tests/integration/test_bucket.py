"""A study whose data and folder are on a real S3-compatible server. The search itself is in test_cluster."""

import pandas as pd
import pytest
import s3fs
from support.real_servers import BUCKET, s3_server
from support.studies import snapshot

import tunesemble
from tunesemble import jobs
from tunesemble.core.store.lease import Busy, Lease
from tunesemble.core.store.storage import Storage


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with (
        s3_server(tmp_path_factory.mktemp("s3")) as (environment, client),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield client
    s3fs.S3FileSystem.clear_instance_cache()


def test_every_stage_works_in_a_bucket(bucket, study, tmp_path):
    out, data = f"s3://{BUCKET}/stages", f"s3://{BUCKET}/data"
    bucket.put(str(study.parent), data, recursive=True)
    changes = {f"tasks.{task}.train": f"{data}/{task}.csv" for task in ("topic", "match", "score")}
    changes["recipe.epochs"] = 1
    for task in ("topic", "match", "score"):
        (study.parent / f"{task}.csv").unlink()

    trained = tunesemble.train(study, out=out, set=changes)
    tunesemble.ensemble(out)
    tunesemble.export(out)
    status = tunesemble.status(out)
    assert not status["running"] and status["leaders"]["topic"]["score"] == trained["dev"]["topic"]
    predicted = tunesemble.predict(f"{out}/export", f"{data}/topic-test.csv", "topic")

    jobs.pull(out, out=tmp_path / "copy")
    stored = pd.read_csv(tmp_path / "copy" / "predictions" / "topic.csv")
    assert predicted["prediction"].tolist() == stored["prediction"].tolist()

    # A smaller export replaces the first one whole, there and in the copy.
    tunesemble.train(study, out=out, set=changes | {"recipe.seed": 1})
    tunesemble.ensemble(out, max_total=1)
    tunesemble.export(out)
    jobs.pull(out, out=tmp_path / "copy")
    assert len(bucket.glob(f"{out}/export/**/*.safetensors")) == 1
    assert len(snapshot(tmp_path / "copy" / "export")) == len(bucket.find(f"{out}/export"))
    assert tunesemble.status(tmp_path / "copy")["trials"]["complete"] == 2


def test_the_server_lets_only_one_writer_create_a_file(bucket):
    storage = Storage(f"s3://{BUCKET}/exclusive")
    storage.write("file", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.write("file", b"second", exclusive=True)
    assert storage.read("file") == b"first"


def test_a_lease_keeps_a_second_driver_out_until_it_ends(bucket):
    storage = Storage(f"s3://{BUCKET}/leased")
    with Lease(storage), pytest.raises(Busy, match="is in use by"), Lease(storage):
        pass
    with Lease(storage) as second:
        assert second.number == 1


def test_wrong_keys_are_a_message(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(
        (tunesemble.InputError, tunesemble.RunError), match=f"Cannot read s3://{BUCKET}/stages"
    ):
        tunesemble.status(f"s3://{BUCKET}/stages")
    s3fs.S3FileSystem.clear_instance_cache()
