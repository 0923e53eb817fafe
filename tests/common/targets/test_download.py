"""Whole checkpoints, from a stand-in for a proxy of the Hub."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from common.targets.facts import cached_snapshot
from common.targets.target import Target
from pipelines.fetching.downloads import fetch_weights
from tests.support.loopback import serving

SERVED, NEWER = "a" * 40, "b" * 40


class Proxy(BaseHTTPRequestHandler):
    """It holds the files of one commit, whatever its index says of the branch."""

    def log_message(self, *_):
        pass

    def body(self):
        path, files = self.path.partition("?")[0], self.server.files
        if path == "/api/models/acme/model/revision/main":
            return json.dumps({"id": "acme/model", "sha": self.server.indexed})
        if path == f"/api/models/acme/model/tree/{SERVED}":
            rows = [{"path": name, "size": len(text), "oid": name} for name, text in files.items()]
            return json.dumps([row | {"type": "file"} for row in rows])
        folder, _, name = path.rpartition("/")
        held = [f"/acme/model/resolve/{revision}" for revision in ("main", SERVED)]
        return files.get(name) if folder in held else None

    def do_HEAD(self):
        body = (self.body() or "").encode()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", SERVED)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as server:
        server.files = {"config.json": "{}", "model.safetensors": "weights", "model.gguf": "other"}
        server.indexed, home = NEWER, f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, home)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", home)
        monkeypatch.setattr(hf_api.api, "endpoint", home)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield server


def names(folder):
    return {file.name for file in folder.iterdir() if file.is_file()}


def test_fetch_takes_the_commit_that_jobs_take_when_the_index_names_another(proxy, tmp_path):
    staged = fetch_weights("acme/model", None, cache_dir=tmp_path / "staged")
    assert staged.name == SERVED
    assert cached_snapshot("acme/model", {"HF_HUB_CACHE": str(tmp_path / "staged")}) == staged
    mirrored = fetch_weights("acme/model", None, local_dir=tmp_path / "mirror")
    for folder in (staged, mirrored, Target("acme/model").folder()):
        assert names(folder) == {"config.json", "model.safetensors"}


def test_a_repository_with_no_config_is_fetched_by_the_index(proxy):
    proxy.files, proxy.indexed = {"params.json": "{}"}, SERVED
    assert names(fetch_weights("acme/model", None)) == {"params.json"}


def test_a_model_that_is_not_there_is_named(proxy):
    with pytest.raises(OSError, match=r"cannot fetch acme/other: .*404"):
        fetch_weights("acme/other", None)
