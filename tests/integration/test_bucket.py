"""A study whose data and folder are on a real S3-compatible server. The search itself is in test_cluster."""

import os
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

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


@contextmanager
def breaking_link(server, after_bytes):
    """A relay that drops one connection, once that much has come back on it. Yields its URL and the drops."""
    drops = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            received = 0
            with suppress(OSError), socket.create_connection((server.hostname, server.port)) as far:
                other = {far: self.request, self.request: far}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                    received += len(data) * (source is far)
                    if received > after_bytes and not drops:
                        return drops.append(received)
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_address[1]}", drops
        relay.shutdown()


@pytest.mark.parametrize("verb", ["read", "download"])
def test_a_large_read_survives_a_dropped_connection(bucket, tmp_path, verb):
    storage, data = Storage(f"s3://{BUCKET}/large"), os.urandom(24 * 2**20)
    storage.write("file", data)
    with breaking_link(urlsplit(bucket.endpoint_url), 10 * 2**20) as (url, drops):
        storage.fs = s3fs.S3FileSystem(
            endpoint_url=url, default_block_size=16 * 2**20
        )  # So it comes in pieces.
        if verb == "read":
            assert storage.read("file") == data
        else:
            storage.download("file", tmp_path / "copy")
            assert (tmp_path / "copy").read_bytes() == data
    assert drops


def test_the_next_holder_aborts_the_uploads_of_a_killed_one_and_no_others(bucket):
    others = {"killed/users.parquet", "killed-too/trials/0000/step-1.resume"}
    for key in (*others, "killed/trials/0000/step-1.resume"):
        bucket.call_s3("create_multipart_upload", Bucket=BUCKET, Key=key)
    with Lease(Storage(f"s3://{BUCKET}/killed")):
        assert {upload["Key"] for upload in bucket.list_multipart_uploads(BUCKET)} == others


def test_wrong_keys_are_a_message(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(
        (tunesemble.InputError, tunesemble.RunError), match=f"Cannot read s3://{BUCKET}/stages"
    ):
        tunesemble.status(f"s3://{BUCKET}/stages")
    s3fs.S3FileSystem.clear_instance_cache()
