"""Servers on loopback."""

import base64
import contextlib
import functools
import hashlib
import http.server
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def serve(handler):
    """Yields the server, whose ``url`` is its address and whose ``log`` lists (method, path) of each request."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.log = f"http://127.0.0.1:{server.server_port}", []
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class Logged(http.server.BaseHTTPRequestHandler):
    def log_request(self, *_):
        self.server.log.append((self.command, self.path))

    def log_message(self, *_):
        pass


class Files(Logged, http.server.SimpleHTTPRequestHandler):
    """Python's own file server, with no range requests. ``server.fault`` spoils shards: "cut", or a status."""

    def do_GET(self):
        fault = getattr(self.server, "fault", None) if "weights-" in self.path else None
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault:
            with self.send_head() as file:
                data = file.read()
            self.wfile.write(data[:-10] + (b"" if fault == "cut" else bytes(10)))
        else:
            super().do_GET()


def serve_folder(folder):
    return serve(functools.partial(Files, directory=folder))


class Hub(Logged):
    """The Hub's endpoints for one repository, org/repo, as huggingface_hub's source calls them."""

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def commit(self, revision):
        return self.server.refs.get(revision, revision)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        commits = self.server.commits
        if match := re.fullmatch(r"/org/repo/resolve/([^/]+)/(.+)", path):
            sha = self.commit(match[1])
            if sha not in commits:
                return self.reply({}, 404, X_Error_Code="RevisionNotFound")
            if match[2] not in commits[sha]:
                return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
            data = commits[sha][match[2]]
            return self.reply(data, ETag=f'"{hashlib.sha256(data).hexdigest()}"', X_Repo_Commit=sha)
        if match := re.fullmatch(r"/api/models/org/repo/tree/([^/]+)/?", path):
            return self.reply(
                [
                    {"type": "file", "path": n, "size": len(d), "oid": "0"}
                    for n, d in commits[self.commit(match[1])].items()
                ]
            )
        if match := re.fullmatch(r"/api/models/org/repo(?:/revision/(.+))?", path):
            return self.reply(
                {
                    "id": "org/repo",
                    "sha": self.commit(match[1] or "main"),
                    "private": bool(self.server.private),
                }
            )
        return self.reply({}, 404, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        body, refs = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.refs
        action, _, revision = urlsplit(self.path).path.removeprefix("/api/models/org/repo/").partition("/")
        if action == "preupload":
            return self.reply(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in json.loads(body)["files"]
                    ]
                }
            )
        if self.path == "/api/repos/create" and self.server.private is None:
            settings = json.loads(body)
            self.server.private = bool(settings.get("private")) or settings.get("visibility") == "private"
        if action == "branch":
            refs.setdefault(revision, refs["main"])
        if action != "commit":
            return self.reply({"url": f"{self.server.url}/org/repo"})
        header, *operations = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit") != refs[revision]:
            return self.reply({"error": "A commit has happened since."}, 412)
        files = dict(self.server.commits[refs[revision]])
        for operation in operations:
            if operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
            else:
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
        sha = refs[revision] = f"{len(self.server.commits):040}"
        self.server.commits[sha] = files
        return self.reply({"commitOid": sha, "commitUrl": f"{self.server.url}/org/repo/commit/{sha}"})


@contextlib.contextmanager
def serve_hub():
    with serve(Hub) as server:
        server.refs, server.commits = {"main": "0" * 40}, {"0" * 40: {}}
        server.private = None  # until the repository has been created
        yield server


@contextlib.contextmanager
def process(command, ready, **options):
    """Start a server, with ``{port}`` in its command filled in, and yield its address once ``ready`` answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    child = subprocess.Popen(
        [str(part).format(port=port) for part in command], start_new_session=True, **options
    )
    try:
        for _ in range(1800):
            assert child.poll() is None, "the server has exited"
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{ready}"):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
