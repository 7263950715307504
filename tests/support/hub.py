"""The Hub, as a small server on loopback that the real client talks to."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

FIRST, SECOND = "a" * 40, "b" * 40
STALL_BYTES = 10 * 2**20  # the client reports progress by chunks of this size


class Hub(ThreadingHTTPServer):
    """Serves `folder` as lab/tiny. Tests set its attributes to make it misbehave."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commit = folder, FIRST
        self.asked, self.starts = [], []
        self.claimed = 0  # each file's size
        self.alter = lambda data: data
        self.hash = hashlib.sha256  # of the ETags
        self.lists_hashes = self.lists_sizes = True
        self.refusals = []  # each answers the next request whose method and path hold its text: (text, status, headers)
        self.go_on = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = urlparse(self.path).path, self.server
        files = {str(file.relative_to(hub.folder)): file for file in hub.folder.rglob("*") if file.is_file()}
        commit = FIRST if FIRST in path else hub.commit
        for refusal in hub.refusals:
            if all(word in f"{self.command} {path}" for word in refusal[0].split()):
                hub.refusals.remove(refusal)
                return self.reply(b"", *refusal[1:])
        if "/lab/gated" in path and "/resolve/" in path:
            return self.reply(b"", 403, {"X-Error-Code": "GatedRepo"})
        if "/tree/" in path or ("/lab/tiny" not in path and "/lab/gated" not in path):
            return self.reply(b"", 404, {} if "/tree/" in path else {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/"):
            siblings = [self.entry(name, file) for name, file in files.items()]
            return self.reply(json.dumps({"id": "lab/tiny", "sha": commit, "siblings": siblings}).encode())
        name = path.split("/resolve/")[1].partition("/")[2]
        hub.asked.append(name)
        data = files[name].read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hub.hash(data).hexdigest()}
        if name == "model.safetensors" and self.command == "GET":
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            hub.starts.append(start)
            return self.reply(hub.alter(data)[start:], 206 if start else 200, headers)
        return self.reply(data, 200, headers)

    do_HEAD = do_GET

    def entry(self, name, file):
        size = self.server.claimed or file.stat().st_size
        entry = {"rfilename": name, "size": size if self.server.lists_sizes else None}
        if name.endswith(".safetensors") and self.server.lists_hashes:
            entry["lfs"] = {"size": size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest(), "pointerSize": 130}
        return entry

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            if len(body) > STALL_BYTES:
                self.wfile.write(body[:STALL_BYTES])
                self.server.go_on.wait(60)
                body = body[STALL_BYTES:]
            with contextlib.suppress(ConnectionError):  # the client was interrupted
                self.wfile.write(body)

    def log_message(self, *_):
        pass
