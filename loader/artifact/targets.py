"""Where a save goes: a folder, a zip, a file object or a URL. None replaces what it did not write."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

from loader.artifact import addresses
from loader.artifact.addresses import Options
from loader.collector import running_gc
from loader.errors import FormatError, NotFoundError, StorageError, UsageError, printable
from loader.format import codec, limits
from loader.storage.commit import replacing_file, replacing_folder
from loader.storage.files import File, open_path, os_errors
from loader.storage.zips import ZipReader, ZipWriter

_MISREAD = (".pt2", ".pt", ".pth", ".safetensors")
_NAME_OFFSET = 30  # of the first member's name in a zip


class Writer(Protocol):
    def stream(self, name: str, write: Callable[[IO[bytes]], str | None]) -> None: ...


def _foreign(name: str) -> StorageError:
    return StorageError(
        f"{printable(name)} exists, and loader.save did not write it. Remove it, or choose another path."
    )


def shards_named_by(graph: File) -> list[str]:
    """The shards of a graph archive that is about to be replaced: of any release, and even if damaged."""
    if (
        graph.size
        and graph.read(_NAME_OFFSET, len(codec.MANIFEST) + 10) != f'{codec.MANIFEST}{{"format":'.encode()
    ):
        raise _foreign(graph.name)
    try:
        with ExitStack() as stack:
            manifest = ZipReader(graph, stack).read(codec.MANIFEST, limits.JSON_BYTES)
    except FormatError:
        return []
    listed = re.findall(r'\["([^"]*)",\d', manifest.decode("latin-1").partition('"extra_files"')[0])
    return [name for name in listed if codec.SHARD_NAME.fullmatch(name)]


def _check_zip(file: File) -> None:
    def ours(name: str) -> bool:
        return name == codec.GRAPH or bool(codec.SHARD_NAME.fullmatch(name))

    try:
        with ExitStack() as stack:
            members = list(ZipReader(file, stack).members)
        replaceable = codec.GRAPH in members and all(map(ours, members))
    except FormatError:
        replaceable = not file.size or ours(
            file.read(_NAME_OFFSET, len(codec.UNNAMED_SHARD)).decode("latin-1")
        )
    if not replaceable:
        raise _foreign(file.name)


def if_present(path: Path, action: Callable[[File], Any]) -> Any:
    if not path.exists():
        return None
    with ExitStack() as stack:
        return action(open_path(path, stack))


def check_name(location: Any) -> None:
    name = location.name if isinstance(location, Path) else location if isinstance(location, str) else ""
    if name.lower().rstrip("/").endswith(_MISREAD):
        raise UsageError(
            f"Other tools would misread an artifact with the suffix {Path(name).suffix}. "
            "Save to a folder or a .zip; `loader convert` writes a real .pt2."
        )
    if Path(name).name.lower() == codec.GRAPH:
        raise UsageError(f"{codec.GRAPH} is the name of a file inside an artifact. Save to its folder.")
    if isinstance(location, str) and location.startswith("hf://"):
        raise UsageError("Use loader.push_to_hub or `loader push` to publish on the Hub.")


@contextmanager
def open_target(location: Any, options: Options) -> Iterator[Writer]:
    """``location`` comes from ``addresses.parse``. The artifact is committed when the block ends."""
    target = _local if isinstance(location, Path) else _remote if isinstance(location, str) else _stream
    with running_gc(), target(location, options) as writer:
        yield writer


@contextmanager
def _local(path: Path, _: Options) -> Iterator[Writer]:
    with os_errors("write", path):
        if addresses.is_single_file(path.name):
            with (
                replacing_file(path, lambda: if_present(path, _check_zip)) as stream,
                ZipWriter(stream) as writer,
            ):
                yield writer
            return
        if path.exists() and not path.is_dir():
            raise StorageError(
                f"{printable(path)} is a file. Save to a folder, or to a path that ends in .zip."
            )

        def in_use() -> list[str]:
            return if_present(path / codec.GRAPH, shards_named_by) or []

        with replacing_folder(path, in_use, codec.SHARD_NAME.fullmatch) as folder:
            yield folder


@contextmanager
def _stream(stream: Any, _: Options) -> Iterator[Writer]:
    # A zip is written with seeks, which pipes, compressors and files open for appending get wrong.
    with os_errors("write", "the file object"), tempfile.SpooledTemporaryFile(64 * limits.MIB) as staged:
        with ZipWriter(staged) as writer:
            yield writer
        staged.seek(0)
        shutil.copyfileobj(staged, stream, limits.MIB)
        if hasattr(stream, "flush"):
            stream.flush()


@contextmanager
def _remote(url: str, options: Options) -> Iterator[Writer]:
    from loader.storage.remote import Remote
    from loader.storage.uploads import open_uncached, replace_folder

    with ExitStack() as stack:
        remote = Remote.at(url, options, stack, writing=True)
        if remote.http:
            raise UsageError(
                f"Cannot save to {remote.label}: HTTP is read-only. Save to a folder, and publish that."
            )
        single = addresses.is_single_file(remote.name)
        last = remote if single else remote.child(codec.GRAPH)

        def in_use() -> list[str]:
            """Raises if what is there must not be replaced."""
            with suppress(NotFoundError):
                if not single:
                    return shards_named_by(open_uncached(last))
                _check_zip(open_uncached(last))
            return []

        if not single and remote.size() is not None:
            raise _foreign(remote.label)
        in_use()
        staged = Path(
            stack.enter_context(tempfile.TemporaryDirectory()), "artifact.zip" if single else "artifact"
        )
        with _local(staged, None) as writer:
            yield writer
        last.make_folder()
        if single:
            remote.upload(staged, remote.streams)
        else:
            shards = {path.name: path for path in staged.iterdir() if path.name != codec.GRAPH}
            replace_folder(remote, shards, staged / codec.GRAPH, in_use)
