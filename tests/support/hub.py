"""A mock of the Hugging Face Hub on loopback, for the real client libraries to talk to."""

import hashlib
import json
import os
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.loopback import serving

HANG_UP = 0
"""In place of a status: close the connection with no answer."""

_FILE = re.compile(r"/(?:datasets/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<rev>[^/]+)/(?P<path>.+)")
_API = re.compile(
    r"/api/(?:datasets|models)/(?P<repo>[^/]+/[^/]+)"
    r"(?:/(?P<call>revision|tree|paths-info)/(?P<rev>[^/]+)(?:/(?P<path>.*))?)?"
)


def _entry(name, content):
    oid = hashlib.sha256(content).hexdigest()
    return {"type": "file", "path": name, "size": len(content), "oid": oid}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _send_file(self, content, commit):
        if content is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        etag = hashlib.sha256(content).hexdigest()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span:
            return self._send(206, content[int(span[1]) : int(span[2]) + 1])
        return self._send(200, content, X_Repo_Commit=commit, ETag=etag)

    def _answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        asked = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        hub.requests.append(f"{self.command} {path}")
        status = hub.fault(hub.requests[-1])
        if status == HANG_UP:
            return None
        if status:
            return self._send(status)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match["repo"] not in hub.newest:
            return self._send(404, X_Error_Code="RepoNotFound")
        commit = match["rev"]
        if commit in (None, "main"):
            commit = hub.newest[match["repo"]]
        files = hub.commits[commit]
        if match.re is _FILE:
            return self._send_file(files.get(match["path"]), commit)
        if match["path"]:
            return self._send(404, X_Error_Code="EntryNotFound")
        if match["call"] == "tree":
            answer = [_entry(*file) for file in files.items()]
        elif match["call"] == "paths-info":
            answer = [_entry(name, files[name]) for name in files if name in asked]
        else:
            siblings = [{"rfilename": name} for name in files]
            answer = {"id": match["repo"], "sha": commit, "siblings": siblings}
        return self._send(200, json.dumps(answer).encode())

    do_GET = do_HEAD = do_POST = _answer  # noqa: N815


class MockHub(ThreadingHTTPServer):
    """Repositories without folders. `fault` takes a request, and gives a status to fail it with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.newest, self.commits, self.requests = {}, {}, []
        self.fault = lambda request: None

    def push(self, repo, files):
        commit = hashlib.sha256(repr((self.url, repo, files)).encode()).hexdigest()[:40]
        self.newest[repo], self.commits[commit] = commit, files
        return commit


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub, which this process and its children ask, in a run with an empty cache."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api

    with serving(MockHub()) as server:
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache/datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        # That is a service on another host. In a child, the proxy below leads it to the mock.
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith("HF_"):
                monkeypatch.delenv(name)
        server.environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "http_proxy": server.url,
            "https_proxy": server.url,
        }
        monkeypatch.setenv("DRAFTLINE_SCRATCH", str(tmp_path / "scratch"))
        # The clients' own retries would wait for minutes.
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        yield server
    HfFileSystem.clear_instance_cache()
