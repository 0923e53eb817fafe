"""A container registry on loopback, which serves one image under any name."""

import gzip
import hashlib
import io
import json
import platform
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def described(kind, content):
    media_type = f"application/vnd.docker.{kind}"
    return {"mediaType": media_type, "size": len(content), "digest": digest(content)}


def image_files(root):
    """The manifest, and the blobs by their digests."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in root.iterdir():
            archive.add(path, path.name)
    layer = gzip.compress(packed.getvalue())
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [digest(packed.getvalue())]},
    }
    config = json.dumps(config).encode()
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": described("container.image.v1+json", config),
        "layers": [described("image.rootfs.diff.tar.gzip", layer)],
    }
    return json.dumps(manifest).encode(), {digest(blob): blob for blob in (config, layer)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, status, content = self.server, 200, b"{}"
        if "/manifests/" in self.path:
            server.manifest_requests += 1
            status, content = server.status, server.manifest
        elif "/blobs/" in self.path:
            content = server.blobs[self.path.rpartition("/")[2]]
        if status == 429:
            content = b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "too many pulls"}]}'
        self.send_response(status)
        self.send_header("Content-Type", MANIFEST)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Docker-Content-Digest", digest(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def registry(root):
    """The server has `address` and `manifest_requests`. Set `status` to make it refuse."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.manifest, server.blobs = image_files(root)
    server.status, server.manifest_requests = 200, 0
    server.address = f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
