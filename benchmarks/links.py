"""Loopback servers that behave as an object store does: a delay for each request, a rate for each connection.

    python -m benchmarks.links FOLDER-OR-PORT BYTES-PER-SECOND DELAY

serves a folder, also as the Hub's repository org/repo, or relays to a port, and prints its own port.
A rate of 0 is no limit.
"""

import contextlib
import http.server
import os
import re
import socket
import socketserver
import sys
import threading
import time
from pathlib import Path

STEP = 512 << 10
COMMIT = "0" * 40
HUB_MAIN, HUB_PINNED = "/org/repo/resolve/main", f"/org/repo/resolve/{COMMIT}"


class Files(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        time.sleep(self.server.delay)
        path = Path(self.server.target, self.path.removeprefix(HUB_MAIN).removeprefix(HUB_PINNED).lstrip("/"))
        if not path.is_file():
            return self.send_error(404)
        status = path.stat()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), min(int(span[2]) + 1, status.st_size)) if span else (0, status.st_size)
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("ETag", f'"{status.st_ino:032x}{status.st_mtime_ns:032x}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            began, rate = time.monotonic(), self.server.rate
            with path.open("rb") as file, contextlib.suppress(OSError):
                for at in range(start, stop, STEP):
                    count = min(STEP, stop - at)
                    if rate:
                        time.sleep(max(began + (at + count - start) / rate - time.monotonic(), 0))
                    self.connection.sendfile(file, at, count)

    do_HEAD = do_GET


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", int(self.server.target))) as store:
            for end in (store, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.due = 0
            threading.Thread(target=self.answers, args=(store,), daemon=True).start()
            with contextlib.suppress(OSError):
                while data := self.request.recv(STEP):
                    time.sleep(self.server.delay)
                    self.due = time.monotonic()
                    store.sendall(data)
                store.shutdown(socket.SHUT_RDWR)

    def answers(self, store):
        """Through a pipe, so that the relay takes little of the processor that the clients need."""
        import fcntl

        out, into = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, STEP)
        with contextlib.suppress(OSError):
            while count := os.splice(store.fileno(), into, STEP):
                self.due += count / self.server.rate
                time.sleep(max(self.due - time.monotonic(), 0))
                while count:
                    count -= os.splice(out, self.request.fileno(), count)
        os.close(out)
        os.close(into)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512


if __name__ == "__main__":
    target = sys.argv[1]
    with Server(("127.0.0.1", 0), Relay if target.isdecimal() else Files) as server:
        server.target, server.rate, server.delay = target, float(sys.argv[2]), float(sys.argv[3])
        print(server.server_address[1], flush=True)
        server.serve_forever()
