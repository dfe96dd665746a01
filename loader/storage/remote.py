"""A file at an address, and the requests for it, each tried again while its failure may pass."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlsplit

from loader.errors import NotFoundError, StorageError
from loader.format.limits import MIB
from loader.storage.faults import may_pass, network_errors, redact, retrying
from loader.storage.transports.answers import Body, Facts
from loader.storage.transports.generic import Transport
from loader.storage.transports.sessions import Ftp, Sftp
from loader.storage.transports.streaming import S3, Http
from loader.storage.waiting import Silence, Watch

_DOWNLOAD_BYTES = MIB


class _Server:
    """What the files at one address have in common."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.has_answered = self.is_silent = False


def _transport(url: str, options: Mapping[str, Any], writing: bool) -> Transport:
    scheme = url.partition("://")[0].lower()
    if scheme in ("s3", "s3a"):
        return S3(url, options, writing)
    kinds = {"http": Http, "https": Http, "ftp": Ftp, "sftp": Sftp, "ssh": Sftp}
    return kinds.get(scheme, Transport)(url, options)


class Remote:
    def __init__(self, transport: Transport, url: str) -> None:
        self.server, self.path, self.label = _Server(transport), transport.path, redact(url)
        self.http, self.streams = isinstance(transport, Http), transport.streams

    @classmethod
    def at(
        cls, url: str, options: Mapping[str, Any] | None, stack: ExitStack, writing: bool = False
    ) -> "Remote":
        with network_errors("open", url):
            transport = _transport(url, options or {}, writing)
        stack.callback(transport.close)
        return cls(transport, url)

    @property
    def name(self) -> str:
        return (urlsplit(self.path).path if self.http else self.path).rstrip("/").rpartition("/")[2]

    def child(self, name: str, sibling: bool = False) -> "Remote":
        path, mark, query = self.path.partition("?") if self.http else (self.path, "", "")
        folder = path.rpartition("/")[0] if sibling else path.rstrip("/")
        other = copy.copy(self)
        other.path = f"{folder}/{quote(name) if self.http else name}{mark}{query}"
        other.label = redact(self.server.transport.url_of(other.path))
        return other

    def _request[T](self, action: str, attempt: Callable[[Watch], T], timed: bool = True) -> T:
        server = self.server
        with network_errors(action, self.label):
            # Its timeout has been waited out once already.
            if server.is_silent:
                raise Silence
            try:
                result = retrying(attempt, server.has_answered, timed and server.transport.timed)
            except Silence:
                server.is_silent = True
                raise
        server.has_answered = True
        return result

    def stat(self) -> Facts:
        return self._request("read", lambda watch: self.server.transport.stat(self.path, watch))

    def as_file(self) -> Facts | None:
        """None if the address is a folder's. A server may refuse to describe one, or list it on a page."""
        try:
            facts = self.stat()
        except StorageError:
            if self.server.is_silent:
                raise
            return None
        return None if facts.is_page else facts

    def size(self) -> int | None:
        """The size of the file, or None if there is no such file."""
        try:
            return self.stat().size
        except NotFoundError:
            return None

    def get(self, start: int, stop: int, take: Callable[[Body], None], reached: Callable[[], object]) -> None:
        """Hand ``take`` the answer for a range, which may end early.

        An answer that has changed what ``reached`` gives is progress, even if it then breaks off. So a long
        transfer does not run out of attempts, and the caller asks again for what is left.
        """

        def attempt(watch: Watch) -> None:
            before = reached()
            try:
                with self.server.transport.get(self.path, start, stop, watch) as body:
                    take(body)
            except Exception as error:
                if not may_pass(error) or reached() == before:
                    raise

        self._request("download", attempt)

    def download(self, out: IO[bytes], limit: int | None = None) -> Facts | None:
        """Write the file as one answer gives it, which is of one version whatever the server tells of it.

        If it is larger than ``limit`` and can be read in parts, write nothing, and return what is known of it.
        """
        transport = self.server.transport

        def attempt(watch: Watch) -> Facts | None:
            out.seek(0)
            out.truncate()
            known = None if transport.tells_facts else transport.stat(self.path, watch)
            if known and limit and (known.size or 0) > limit:
                return known
            stop = known.size if known else limit
            with transport.get(self.path, 0, stop, watch) as body:
                facts = known or body.facts
                assert facts
                if limit and not body.whole and (facts.size is None or facts.size > limit):
                    return facts
                for part in body.parts(min(facts.size or _DOWNLOAD_BYTES, _DOWNLOAD_BYTES)):
                    out.write(part)
                    if out.tell() == facts.size:
                        break
            if facts.size not in (None, out.tell()):
                raise ConnectionError("the answer ends early")
            out.flush()
            return None

        return self._request("download", attempt)

    def change[T](self, action: str, call: Callable[[Any], T]) -> T:
        """Call a method of the file system. It shows no progress, so only the client can time it out."""

        def attempt(watch: Watch) -> T:
            with self.server.transport.client(watch) as fs:
                return watch.call(lambda: call(fs))

        return self._request(action, attempt, timed=False)

    def upload(self, path: Path, streams: int) -> None:
        options = self.server.transport.upload_options(path.stat().st_size, streams)
        self.change("upload", lambda fs: fs.put_file(str(path), self.path, **options))

    def make_folder(self) -> None:
        """The one around the file."""
        self.change("upload", lambda fs: self.server.transport.make_folder(fs, self.path.rpartition("/")[0]))

    def remove(self) -> None:
        with suppress(NotFoundError):
            self.change("remove", lambda fs: fs.rm_file(self.path))
