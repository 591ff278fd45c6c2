"""As much of the Hugging Face Hub as a download needs, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_" + "t" * 30


def forget_answers():
    """As a new process would have none of the Hub's."""
    from shardstudio.checkpoints.hub import hub_loras, repos

    repos._listings.clear()
    hub_loras._located.cache_clear()
    hub_loras.lora_shapes.cache_clear()


class MockHub:
    def __init__(self):
        self.reset()
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.hub = self
        self.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.gated, self.downloads = {}, set(), []
        self.cut_once = set()  # files whose first transfer breaks off half way
        self.refused = set()
        self.stalled = {}  # a file, and the event that its transfer waits for half way
        self.down = False
        self.requests = []
        self.heads, self.history = {}, {}  # each repository's latest commit; earlier ones' files
        self.denied = {}  # a repository, and the status and headers that its files answer with
        self.ignores_ranges = False

    def add(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repos[repo] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}
        return self.repos[repo]

    def commit(self, repo, changes, squash=False):
        """Makes a new commit, and returns its id. A squash forgets the one before."""
        before = self.heads.get(repo, COMMIT)
        if not squash:
            self.history[repo, before] = self.repos[repo]
        self.repos[repo] = self.repos[repo] | changes
        self.heads[repo] = hashlib.sha1(before.encode()).hexdigest()
        return self.heads[repo]


def _blob(name, data):
    """As on the Hub, weights go by their SHA-256, and small files by their id in git."""
    if name.endswith((".safetensors", ".gguf")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _sibling(name, data):
    listed, blob = {"rfilename": name, "size": len(data)}, _blob(name, data)
    if len(blob) == 40:
        return listed | {"blobId": blob}
    lfs = {"size": len(data), "sha256": blob, "pointerSize": 134}
    return listed | {"blobId": "0" * 40, "lfs": lfs}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlparse(self.path).path)
        owner, name, *rest = [*path.removeprefix("/api/models").strip("/").split("/"), ""]
        repo, file = f"{owner}/{name}", "/".join(rest[2:-1])
        hub.requests.append(path)
        if hub.down:
            return self._answer(400)
        if repo not in hub.repos:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        head = hub.heads.get(repo, COMMIT)
        commit = rest[1] if rest[0] in ("resolve", "revision") and rest[1] != "main" else head
        files = hub.repos[repo] if commit == head else hub.history.get((repo, commit))
        if files is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if path.startswith("/api/"):
            listing = [_sibling(name, data) for name, data in files.items()]
            info = {"id": repo, "sha": commit, "siblings": listing}
            return self._answer(200, body=json.dumps(info).encode())
        if repo in hub.denied:
            return self._answer(*hub.denied[repo])
        if repo in hub.gated and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_blob(file, files[file])}"'}
        return self._send_file(repo, file, files[file], headers)

    def _send_file(self, repo, file, data, headers):
        hub = self.server.hub
        if self.command == "HEAD":
            return self._answer(200, headers, data)
        if file in hub.refused:
            return self._answer(400)
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start = 0 if hub.ignores_ranges else int(first)
        if last:  # a look at the header, which is no download
            return self._answer(206, headers, data[start : int(last) + 1])
        hub.downloads.append(f"{repo}/{file}")
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        sent = len(data) // 2 if file in hub.cut_once else None
        hub.cut_once.discard(file)
        if (go_on := hub.stalled.get(file)) and not go_on.is_set():
            self._answer(200, headers, data, len(data) // 2)
            return go_on.wait(60)
        return self._answer(206 if start else 200, headers, data[start:], sent)

    def _answer(self, status, headers=None, body=b"", sent=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])
