"""Servers on loopback."""

import base64
import collections
import contextlib
import functools
import hashlib
import http.server
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *args):
        """Clients hang up on answers that they no longer want."""
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(*args)


@contextlib.contextmanager
def serve(handler):
    """Yields the server, whose ``url`` is its address and whose ``log`` lists (method, path) of each request."""
    with Server(("127.0.0.1", 0), handler) as server:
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


class Store(Logged):
    """A folder, served as an object store does, with ranges and ETags. An S3 client can read it too.

    ``server.fault`` takes the request, and may give a status, a status with headers, "drop" (no answer),
    "cut" (half of it), "stall" (half, then silence), "silent" or "slow". ``server.sent`` counts bytes by name.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        server = self.server
        self.name = unquote(urlsplit(self.path).path).lstrip("/")
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.ranges else None
        self.start = int(span[1]) if span else 0
        self.length = int(span[2]) + 1 - self.start if span else math.inf
        fault = server.fault(self)
        if fault in ("drop", "silent"):
            self.close_connection = True
            return server.closing.wait(60 * (fault == "silent"))
        if isinstance(fault, int | tuple):
            return self.answer(*(fault if isinstance(fault, tuple) else (fault, {})))
        try:
            with (server.folder / self.name).open("rb") as file:
                status = os.fstat(file.fileno())
                stop = min(int(span[2]) + 1, status.st_size) if span else status.st_size
                if span and stop <= self.start:
                    return self.answer(416, {})
                file.seek(self.start)
                data = file.read(stop - self.start) if self.command == "GET" else b""
        except OSError:
            return self.answer(404, {})
        headers = {
            "Content-Length": stop - self.start,
            "Content-Range": f"bytes {self.start}-{stop - 1}/{status.st_size}" if span else None,
            "Accept-Ranges": "bytes" if server.ranges else None,
            "ETag": f'"{status.st_ino:x}-{status.st_mtime_ns:x}"',
        } | server.headers
        self.close_connection |= fault in ("cut", "stall") or headers["Content-Length"] is None
        self.answer(206 if span else 200, headers)
        data = data[: len(data) // 2] if fault in ("cut", "stall") else data
        step = len(data) // 20 + 1 if fault == "slow" else 1 << 16
        for start in range(0, len(data), step):
            time.sleep(0.05 * (fault == "slow"))
            with server.lock:
                if server.budget <= 0:
                    fault = "stall"
                    break
                server.sent[self.name] += len(data[start : start + step])
                server.budget -= len(data[start : start + step])
            self.wfile.write(data[start : start + step])
        if fault == "stall":
            self.close_connection = True
            server.closing.wait(60)

    do_HEAD = do_GET


@contextlib.contextmanager
def serve_store(folder):
    """After ``server.budget`` bytes it falls silent. ``server.headers`` go into each answer; None removes one."""
    with serve(Store) as server:
        server.folder, server.ranges, server.headers, server.fault = Path(folder), True, {}, lambda _: None
        server.sent, server.budget = collections.Counter(), math.inf
        server.lock, server.closing = threading.Lock(), threading.Event()
        try:
            yield server
        finally:
            server.closing.set()


@contextlib.contextmanager
def serve_ftp(folder):
    """Yields the address of the folder."""
    from pyftpdlib import authorizers, handlers, ioloop, servers

    class Handler(handlers.FTPHandler):
        authorizer = authorizers.DummyAuthorizer()

    Handler.authorizer.add_user("me", "SECRET", str(folder), perm="elradfmw")
    server, done = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop()), threading.Event()

    def run():
        while not done.is_set():
            server.ioloop.loop(0.02, blocking=False)
        server.close_all()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield f"ftp://me:SECRET@127.0.0.1:{server.address[1]}"
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def serve_sftp(folder):
    """Yields the address of the folder."""
    import paramiko

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, user, password):
            return paramiko.AUTH_SUCCESSFUL if password == "SECRET" else paramiko.AUTH_FAILED

        def check_channel_request(self, *_):
            return paramiko.OPEN_SUCCEEDED

    def on_disk(action):
        def call(self, path, *args):
            try:
                return action(Path(folder, path.lstrip("/")), *args) or paramiko.sftp.SFTP_OK
            except OSError as error:
                return paramiko.SFTPServer.convert_errno(error.errno)

        return call

    def open_file(path, flags, _):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = handle.writefile = path.open("wb" if flags & os.O_CREAT else "rb")
        return handle

    class Disk(paramiko.SFTPServerInterface):
        stat = lstat = on_disk(lambda path: paramiko.SFTPAttributes.from_stat(path.stat()))
        open, remove, mkdir = on_disk(open_file), on_disk(Path.unlink), on_disk(lambda path, _: path.mkdir())

    key = paramiko.ECDSAKey.generate()

    def session(connection, *_):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with paramiko.Transport(connection) as transport:
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Disk)
            transport.start_server(server=Login())
            transport.join(60)

    with serve(session) as server:
        yield f"sftp://me:SECRET@127.0.0.1:{server.server_port}"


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
        return self.server.refs.get(unquote(revision), revision)

    def as_model(self):
        """The path, with the repository's own type written as that of a model."""
        path, kind = urlsplit(self.path).path, self.server.kind
        if kind == "models":
            return path
        if f"/{kind}/" not in path:
            return path.replace("/org/repo", "/org/absent")
        return path.replace(f"/api/{kind}/", "/api/models/").removeprefix(f"/{kind}")

    def do_GET(self):
        path, commits = self.as_model(), self.server.commits
        if match := re.fullmatch(r"/org/repo/resolve/([^/]+)/(.+)", path):
            sha = self.commit(match[1])
            if sha not in commits:
                return self.reply({}, 404, X_Error_Code="RevisionNotFound")
            if match[2] not in commits[sha]:
                return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
            data = commits[sha][match[2]]
            etag = hashlib.sha256(data).hexdigest()
            if (cdn := self.server.cdn) and not match[2].endswith(("graph.zip", ".json")):
                with cdn.lock:
                    if not (cdn.folder / etag).exists():
                        (cdn.folder / etag).write_bytes(data)
                place = f"{cdn.url.replace('127.0.0.1', 'localhost')}/{etag}?Expires={len(self.server.log)}"
                linked = {"X_Linked_Etag": f'"{etag}"', "X_Linked_Size": len(data), **self.server.linked}
                return self.reply(b"", 302, Location=place, X_Repo_Commit=sha, **linked)
            return self.reply(data, ETag=f'"{etag}"', X_Repo_Commit=sha)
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
        action, _, revision = unquote(self.as_model()).removeprefix("/api/models/org/repo/").partition("/")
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
        server.kind = "models"
        server.cdn, server.linked = (
            None,
            {},
        )  # a store for large files, and further headers of a redirect to it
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
