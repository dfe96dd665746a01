"""Put a staged artifact at a remote address, so that readers and other writers always find a whole one."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from loader.errors import NotFoundError
from loader.format.shards import BLOCK
from loader.storage.copies import Copy
from loader.storage.files import File
from loader.storage.lease import leased
from loader.storage.ranges import Ranges
from loader.storage.remote import Remote
from loader.storage.waiting import in_parallel

_FILES = 4


def open_uncached(remote: Remote) -> File:
    size = remote.size()
    if size is None:
        raise NotFoundError(f"{remote.label} was not found.")
    return Ranges(remote, size, Copy()).file()


def _holds(remote: Remote, path: Path, streams: int) -> bool:
    """Whether the file is there, with the very bytes of a local one."""

    def is_same(start: int) -> bool:
        with path.open("rb") as ours:
            ours.seek(start)
            return ours.read(BLOCK) == theirs.read(start, BLOCK)

    try:
        theirs = open_uncached(remote)
        if theirs.size != path.stat().st_size:
            return False
        return all(in_parallel(is_same, range(0, theirs.size, BLOCK), streams))
    except NotFoundError:
        return False


def replace_folder(
    folder: Remote, shards: Mapping[str, Path], graph: Path, shards_in_use: Callable[[], Collection[str]]
) -> None:
    """The upload of ``graph`` is the commit. Only that and the removal of old shards need the lease."""
    streams = max(folder.streams // max(min(len(shards), _FILES), 1), 1)

    def send(name: str) -> None:
        if not _holds(folder.child(name), shards[name], streams):
            folder.child(name).upload(shards[name], streams)

    in_parallel(send, list(shards), _FILES)
    with leased(folder) as check_lease:
        old = shards_in_use()
        # A writer that had the lease meanwhile may have removed a shard that this artifact shares with an old one.
        sizes = in_parallel(lambda name: folder.child(name).size(), list(shards), folder.streams)
        in_parallel(send, [name for name, size in zip(shards, sizes, strict=True) if size is None], _FILES)
        check_lease()
        folder.child(graph.name).upload(graph, folder.streams)
        # A store without conditional writes may have let another writer in: spare what is in use now.
        for name in sorted(set(old).difference(shards, shards_in_use())):
            check_lease()
            folder.child(name).remove()
