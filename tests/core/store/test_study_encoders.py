"""A study keeps to the encoder that it began with, whether that is a folder or on the hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from support.faults import CPU, dispatcher_of, open_folder
from support.studies import make_encoder, write_study

import tunesemble
from tunesemble.core.errors import InputError
from tunesemble.core.models import pretrained
from tunesemble.core.models.encoder_files import read_tensors
from tunesemble.core.models.pretrained import ENCODER_PATHS, find_pretrained, locate
from tunesemble.core.store.study_encoders import EncoderChanged, StudyEncoders
from tunesemble.core.training.trial import run_trial
from tunesemble.search.cluster.shared_encoders import share_encoders
from tunesemble.search.space import Space

FIRST, SECOND = "a" * 40, "b" * 40
NAME = "someone/encoder"


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.fixture
def hub(encoder, retrained, tmp_path, monkeypatch):
    """As much of the hub as a download uses, on loopback."""
    hub = SimpleNamespace(commits={FIRST: encoder, SECOND: retrained}, main=FIRST, gated=False, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = self.path.partition("?")[0]
            hub.asked.append(path)
            commit = next((commit for commit in hub.commits if commit in path), hub.main)
            files = {file.name: file.read_bytes() for file in hub.commits[commit].iterdir()}
            if "/tree/" in path:
                tree = [{"type": "file", "path": n, "size": len(v), "oid": "0"} for n, v in files.items()]
                return 200, {}, json.dumps(tree).encode()
            if path.startswith("/api/"):
                return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
            if hub.gated:
                return 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted."}, b""
            if (data := files.get(path.rpartition("/")[2])) is None:
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data

        def do_GET(self):
            status, headers, body = self.answer()
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def clear_cache():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        pretrained._download.cache_clear()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub.clear_cache = clear_cache
        clear_cache()
        yield hub
        server.shutdown()


def is_copy_of(source, folder):
    ours, theirs = read_tensors(source.folder), load_file(folder / "model.safetensors")
    return all(torch.equal(ours[name], value) for name, value in theirs.items())


@pytest.mark.slow
def test_a_study_keeps_its_revision_when_the_hub_moves_on(hub, encoder, retrained, tmp_path, monkeypatch):
    folder = open_folder(write_study(tmp_path / "data", NAME, rows=120), tmp_path / "out")
    hub.main = SECOND
    hub.clear_cache()  # As on another machine.
    assert is_copy_of(find_pretrained(NAME).source, retrained)
    (pinned,) = Space.of_folder(folder).encoders()
    assert pinned.source.revision == FIRST and is_copy_of(pinned.source, encoder)

    # A worker on a cluster gets a copy, which has no revision to show.
    for source, is_pinned in ((pinned.source, True), (locate(NAME), False)):
        monkeypatch.setenv(ENCODER_PATHS, share_encoders(folder.storage, [source])[ENCODER_PATHS])
        if is_pinned:
            assert is_copy_of(StudyEncoders(folder.storage).find(NAME).source, encoder)
        else:
            with pytest.raises(EncoderChanged):
                StudyEncoders(folder.storage).find(NAME)


def test_a_cached_encoder_needs_no_hub(hub):
    first = locate(NAME)
    pretrained._download.cache_clear()
    hub.asked.clear()
    assert locate(NAME).folder == locate(NAME, FIRST).folder == first.folder and hub.asked == []


def test_a_bin_file_is_fetched_only_where_there_are_no_safetensors(hub, encoder, tmp_path):
    hub.commits[FIRST] = both = shutil.copytree(encoder, tmp_path / "both")
    torch.save(load_file(both / "model.safetensors"), both / "pytorch_model.bin")
    assert not (locate(NAME).folder / "pytorch_model.bin").exists()
    (both / "model.safetensors").unlink()
    hub.clear_cache()
    assert is_copy_of(find_pretrained(NAME).source, encoder)


def test_a_gated_encoder_gives_the_hubs_words_and_the_remedy(hub):
    hub.gated = True
    with pytest.raises(InputError, match=r"is gated.*Access is restricted.*hf auth login"):
        find_pretrained(NAME)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.safetensors", "vocab.txt", "tokenizer_config.json"])
def test_a_changed_folder_stops_the_study_until_it_is_restored(encoder, retrained, tmp_path, file):
    own = shutil.copytree(encoder, tmp_path / "own")
    study = write_study(tmp_path / "data", own, rows=120, recipe={"epochs": 1, "tasks": ["topic"]})
    folder = open_folder(study, tmp_path / "out")
    dispatcher_of(folder).suggest("first")
    (own / file).write_bytes((retrained / file).read_bytes() if file == "model.safetensors" else b"{}")
    with pytest.raises(InputError, match=f"own' has changed.*{file}"):
        tunesemble.train(study, out=tmp_path / "out")
    with pytest.raises(EncoderChanged):
        next(run_trial(folder, 0, CPU))
    assert [trial.state for trial in folder.trials()] == ["unfinished"]
    shutil.rmtree(own)
    shutil.copytree(encoder, own)
    assert next(run_trial(folder, 0, CPU))


@pytest.mark.slow
def test_a_study_without_pins_keeps_the_tokenizer_of_its_trials(encoder, tmp_path):
    own = shutil.copytree(encoder, tmp_path / "own")
    study = write_study(tmp_path / "data", own, rows=120)
    folder = open_folder(study, tmp_path / "out")
    dispatcher_of(folder).suggest("first")
    shutil.rmtree(tmp_path / "out/pins")
    (own / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    dispatcher_of(open_folder(study, tmp_path / "out"), slots=2).suggest("again")
    (spec, *_) = Space.of_folder(folder).sample_specs
    assert spec.tokenizer == folder.trial(0).spec.tokenizer != find_pretrained(str(own)).tokenizer_digest
