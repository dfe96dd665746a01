"""Open the remote files of one load, so that what it reads of each is from one version.

| file | known by | a change meanwhile shows in |
|---|---|---|
| an artifact's shard | its name, which is a hash | its checksums |
| a zip or .pt2 | its directory, which has a CRC of each member | those, and then the directory |
| any other | what the server says of it | each answer, and a last look |
"""

import io
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import IO, Any

from loader.errors import FormatError, LoaderError, NotFoundError, UnsupportedError
from loader.records import Shard
from loader.storage.cache import Cache, Wanted, digest
from loader.storage.copies import Copy
from loader.storage.files import File, Replaced, os_errors
from loader.storage.folders import Folder
from loader.storage.ranges import Ranges, wrong_size
from loader.storage.remote import Remote
from loader.storage.transports.answers import Facts
from loader.storage.transports.generic import STREAMS
from loader.storage.waiting import in_parallel
from loader.terminal import Tally, tallying

_SMALL_GRAPH = 512 << 10
_HEAD_BYTES = 16 << 10
_TAIL_BYTES = 4 << 10


def _replaced(remote: Remote) -> Replaced:
    return Replaced(f"{remote.label} was replaced while it was being read. Try again.")


def _directory(remote: Remote, size: int) -> tuple[str | None, Ranges]:
    """A digest of a zip's directory, or None if it has none; and the bytes that were read for it."""

    def check(facts: Facts | None) -> None:
        if facts and facts.size != size:
            raise _replaced(remote)

    ranges = Ranges(remote, size, Copy(), check)
    file = ranges.file()
    file.prefetch([(size - _TAIL_BYTES, size)])
    try:
        with zipfile.ZipFile(file.stream()) as archive:
            members = [(m.filename, m.CRC, m.header_offset, m.compress_size) for m in archive.infolist()]
    except LoaderError:
        raise
    except Exception:
        # Its reader will say what is wrong with it.
        return None, ranges
    return digest(members), ranges


class Downloads:
    def __init__(
        self, url: str, options: Mapping[str, Any] | None, stack: ExitStack, show_progress: bool = False
    ) -> None:
        self.remote = Remote.at(url, options, stack)
        self._cache, self._show_progress = Cache(), show_progress
        self._stack = stack.enter_context(ExitStack())
        # Each takes whether the load has failed, and raises if its file has changed.
        self._last_looks: list[Callable[[bool], None]] = []
        stack.push(self._look_again)

    def _look_again(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, FormatError | UnsupportedError):
            in_parallel(lambda look: look(kind is not None), self._last_looks, STREAMS)

    def _scratch(self, remote: Remote) -> IO[bytes]:
        if not self._cache.bound:
            return io.BytesIO()
        with os_errors("keep a temporary copy of", remote.label):
            return self._stack.enter_context(tempfile.SpooledTemporaryFile(_SMALL_GRAPH))

    def _private(self, remote: Remote, limit: int | None = None) -> File | Facts:
        """A copy for this load alone, unless the file is larger than ``limit`` and can be read in parts."""
        stream = self._scratch(remote)
        if facts := remote.download(stream, limit):
            return facts
        return File(remote.label, stream.tell(), lambda: nullcontext(stream), native=False)

    def whole(self, remote: Remote) -> File:
        file = self._private(remote)
        assert isinstance(file, File)
        return file

    def graph(self, remote: Remote) -> File:
        """Most graph archives are so small that one request brings them."""
        found = self._private(remote, _SMALL_GRAPH)
        return found if isinstance(found, File) else self.zip(remote, found)

    def zip(self, remote: Remote, facts: Facts | None = None) -> File:
        facts = facts or remote.stat()
        size = facts.size
        if not size or not facts.ranges:
            return self.plain([remote], [facts])[0]
        directory, probe = _directory(remote, size)
        if directory is None or probe.whole_reach:
            return probe.file()
        in_doubt = False

        def check(answer: Facts | None) -> None:
            nonlocal in_doubt
            if answer and answer.size != size:
                raise _replaced(remote)
            # Mirrors may disagree on the stamp of one file, so the directory has the last word.
            in_doubt |= not answer or not facts.is_settled or answer.stamp != facts.stamp

        def look(failed: bool) -> None:
            if (failed or in_doubt) and _directory(remote, size)[0] != directory:
                ranges.discard()
                raise _replaced(remote)

        [copy] = self._cache.open([Wanted(f"zip-{directory}", size, remote.label)], self._stack)
        ranges = Ranges(remote, size, copy, check, probe.memory)
        self._last_looks.append(look)
        return ranges.file()

    def plain(self, remotes: Sequence[Remote], facts: Sequence[Facts] | None = None) -> list[File]:
        facts = facts or in_parallel(Remote.stat, remotes, STREAMS)
        wanted = {
            index: Wanted(f"file-{digest(known.stamp)}", known.size, remotes[index].label, supersedes=True)
            for index, known in enumerate(facts)
            if known.size and known.is_settled
        }
        copies = dict(zip(wanted, self._cache.open(list(wanted.values()), self._stack), strict=True))
        with tallying(self._show_progress, sum(known.size or 0 for known in facts), "Downloading") as tally:
            return in_parallel(
                lambda index: self._plain(remotes[index], facts[index], copies.get(index), tally),
                range(len(remotes)),
                self.remote.streams,
            )

    def _plain(self, remote: Remote, facts: Facts, copy: Copy | None, tally: Tally) -> File:
        if not facts.size or not (copy or (facts.etag and facts.ranges)):
            return self.whole(remote)

        def check(answer: Facts | None) -> None:
            if answer and answer.stamp != facts.stamp:
                raise _replaced(remote)

        def look(_: bool) -> None:
            if remote.stat().stamp != facts.stamp:
                ranges.discard()
                raise _replaced(remote)

        ranges = Ranges(remote, facts.size, copy or Copy(), check)
        ranges.tally = tally
        try:
            ranges.file().prefetch([(0, _HEAD_BYTES)])
        except Replaced:
            # The server says one thing of the file, and another with its bytes.
            return self.whole(remote)
        self._last_looks.append(look)
        return ranges.file()

    def shards(self, graph: Remote, shards: Sequence[Shard]) -> list[File]:
        def open_shard(shard: Shard, copy: Copy) -> Ranges:
            remote = graph.child(shard.name, sibling=True)

            def check(facts: Facts | None) -> None:
                size = facts.size if facts else None
                if facts and facts.is_page and size != shard.nbytes:
                    raise FormatError(f"{remote.label} is an HTML page, not a shard. Check your access.")
                if size not in (None, shard.nbytes):
                    raise wrong_size(remote.label, size, shard.nbytes)

            return Ranges(remote, shard.nbytes, copy, check)

        def begin(index: int) -> File:
            opened[index].tally = tally
            file = opened[index].file()
            file.prefetch([(0, shards[index].header_nbytes)])
            return file

        wanted = [
            Wanted(f"weights-{digest(shard)}", shard.nbytes, graph.child(shard.name, sibling=True).label)
            for shard in shards
        ]
        opened = list(map(open_shard, shards, self._cache.open(wanted, self._stack)))
        # A server without ranges sends all of a file when it is opened, before the reader shows any progress.
        with tallying(self._show_progress, sum(shard.nbytes for shard in shards), "Downloading") as tally:
            return in_parallel(begin, range(len(shards)), graph.streams)


class RemoteFolder(Folder):
    """The files beside a graph archive. ``shards`` are those that it lists."""

    def __init__(self, downloads: Downloads, graph: Remote, archive: File, shards: Sequence[Shard]) -> None:
        self._downloads, self._graph = downloads, graph
        self._shards = {shard.name: shard for shard in shards}
        self._opened: dict[str, File] = {}
        # The manifest comes first, and its header has its CRC.
        self._head = archive.read(0, _TAIL_BYTES)

    def open(self, names: Sequence[str]) -> list[File]:
        if new := [name for name in dict.fromkeys(names) if name not in self._opened]:
            files = self._downloads.shards(self._graph, [self._shards[name] for name in new])
            self._opened.update(zip(new, files, strict=True))
        return [self._opened[name] for name in names]

    def was_replaced(self) -> bool:
        try:
            return self._downloads.graph(self._graph).read(0, _TAIL_BYTES) != self._head
        except NotFoundError:
            return False


class RemoteSiblings:
    """The files around one that lists them without their sizes or hashes."""

    def __init__(self, downloads: Downloads, listing: Remote) -> None:
        self._downloads, self._listing = downloads, listing

    def archives(self, names: Sequence[str]) -> list[File]:
        return [self._downloads.zip(self._listing.child(name, sibling=True)) for name in names]

    def present(self, names: Sequence[str]) -> dict[str, File]:
        def fetch(name: str) -> File | None:
            try:
                return self._downloads.whole(self._listing.child(name, sibling=True))
            except NotFoundError:
                return None

        files = in_parallel(fetch, names, self._listing.streams)
        return {name: file for name, file in zip(names, files, strict=True) if file}
