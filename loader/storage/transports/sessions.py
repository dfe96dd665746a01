"""FTP and SFTP."""

import ftplib
import math
import threading
import time
from calendar import timegm
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from loader.errors import import_extra
from loader.storage.transports.answers import Body, Facts, filling
from loader.storage.transports.generic import Options, Transport, file_system
from loader.storage.waiting import Watch

_SFTP_BYTES = 256 << 10


class _Sessions(Transport):
    """A protocol whose connection serves one request at a time, so that each thread needs its own."""

    timed = True

    def __init__(self, url: str, options: Options) -> None:
        parts = urlsplit(url)
        self._connect = lambda: file_system(url, {**options, "skip_instance_cache": True})[0]
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self.path = import_extra("fsspec.utils", "remote").infer_storage_options(url)["path"]
        self.streams = 4
        self._turns = threading.Semaphore(self.streams)
        self._idle: list[Any] = []

    def url_of(self, path: str) -> str:
        return self._origin + path

    def _hang_up(self, fs: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        while self._idle:
            self._hang_up(self._idle.pop())

    @contextmanager
    def _lend(self, watch: Watch) -> Iterator[Any]:
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = watch.call(self._connect)
        try:
            yield fs
        except BaseException:
            # Closing may wait for a thread that is still reading.
            threading.Thread(target=self._hang_up, args=(fs,), daemon=True).start()
            raise
        self._idle.append(fs)


class Ftp(_Sessions):
    def _hang_up(self, fs: Any) -> None:
        fs.ftp.close()

    def make_folder(self, fs: Any, folder: str) -> None:
        for path in reversed([PurePosixPath(folder), *PurePosixPath(folder).parents]):
            with suppress(ftplib.error_perm):
                fs.ftp.mkd(str(path))

    def stat(self, path: str, watch: Watch) -> Facts:
        """fsspec lists the folder instead, which a server may not allow."""

        def ask(ftp: ftplib.FTP) -> Facts:
            ftp.voidcmd("TYPE I")
            size, modified = ftp.size(path), None
            with suppress(ftplib.error_perm, ValueError):
                modified = float(timegm(time.strptime(ftp.voidcmd(f"MDTM {path}")[4:18], "%Y%m%d%H%M%S")))
            return Facts(size, self.url_of(path), modified=modified)

        with self.client(watch) as fs:
            return watch.call(lambda: ask(fs.ftp))

    @contextmanager
    def get(self, path: str, start: int, stop: int | None, watch: Watch) -> Iterator[Body]:
        with self.client(watch) as fs:
            watch.call(lambda: fs.ftp.voidcmd("TYPE I"))
            with closing(watch.call(lambda: fs.ftp.transfercmd(f"RETR {path}", start or None))) as data:
                yield Body(filling(lambda count: watch.call(lambda: data.recv(count))))
            # The server reports a transfer that was not read to the end of the file as aborted.
            with suppress(ftplib.error_temp):
                watch.call(fs.ftp.voidresp)


class Sftp(_Sessions):
    def _hang_up(self, fs: Any) -> None:
        fs.client.close()

    @contextmanager
    def get(self, path: str, start: int, stop: int | None, watch: Watch) -> Iterator[Body]:
        def read(count: int) -> bytes:
            nonlocal start
            # Unlike read, readv does not wait for each packet before it asks for the next.
            span = start, min(count, _SFTP_BYTES, (stop or math.inf) - start)
            data = watch.call(lambda: b"".join(file.readv([span])))
            start += len(data)
            return data

        with self.client(watch) as fs:
            file = watch.call(lambda: fs.open(path, "rb"))
            yield Body(filling(read))
            watch.call(file.close)
