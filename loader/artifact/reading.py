"""Open a source of any kind, recognised by its content."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loader.artifact import addresses
from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact, naming
from loader.collector import paused_gc, running_gc
from loader.errors import FormatError, NotFoundError, StorageError, printable
from loader.format import codec, limits, shards
from loader.records import Manifest
from loader.storage import foreign
from loader.storage.files import File, Replaced, open_path, open_stream, os_errors
from loader.storage.folders import Beside, Folder, LocalFolder, ZipFolder
from loader.storage.zips import ZipReader
from loader.terminal import Progress

_ATTEMPTS = 100
_EXPORT = "export.json"
"""What marks a folder that an exporter of transformers wrote."""


@contextmanager
def open_artifact(
    source: Location, options: Options, progress: Progress = None, partly: bool = False
) -> Iterator[Artifact]:
    """``partly`` says that much of the weights may not be read, for the Hub's client, which takes whole files."""
    with ExitStack() as stack, paused_gc():
        opener = _Opener(stack, options, show_progress=progress is True, partly=partly)
        try:
            artifact = replace(opener.open(addresses.parse(source, "read")), close=stack.close)
            with naming(artifact.label):
                yield artifact
        except Replaced:
            raise
        except NotFoundError as error:
            if opener.folder.was_replaced():
                raise Replaced(*error.args) from None
            raise


def with_artifact[T](
    source: Location,
    options: Options,
    action: Callable[[Artifact], T],
    progress: Progress = None,
    partly: bool = False,
) -> T:
    """Open the source and act on it, starting over if it is replaced in between."""
    for _ in range(_ATTEMPTS):
        with suppress(Replaced), open_artifact(source, options, progress, partly) as artifact:
            return action(artifact)
    raise NotFoundError(
        f"The artifact was replaced during each of {_ATTEMPTS} attempts to read it. Try again."
    )


def read_manifest(archive: ZipReader) -> Manifest:
    with naming(archive.file.name):
        return codec.decode_manifest(archive.read(codec.MANIFEST, limits.JSON_BYTES))


def open_zip(file: File, stack: ExitStack) -> ZipReader:
    if file.read(0, 2) != b"PK":
        raise foreign.not_a_zip(file)
    return ZipReader(file, stack)


def _declared_bytes(reader: ZipReader, graph: str) -> int:
    """The room that a zipped graph archive needs for examples and extra files, by the manifest at its start."""
    if reader.info(graph).file_size <= limits.INFLATED_BYTES:
        return 0
    try:
        manifest = codec.decode_manifest(reader.read_first_inside(graph, limits.INFLATED_BYTES))
    except FormatError:
        # Another tool has repacked it, so the usual limit applies.
        return 0
    examples = sum(shard.nbytes for shard in manifest.shards if shard.name == shards.EXAMPLES)
    return examples + len(manifest.extra_files) * limits.EXTRA_FILE_BYTES


class _Alone(Folder):
    def open(self, names: Sequence[str]) -> list[File]:
        if names:
            raise NotFoundError(
                "The source is a graph archive alone. Pass its folder, or a zip of that folder."
            )
        return []


class _Opener:
    def __init__(self, stack: ExitStack, options: Options, show_progress: bool, partly: bool) -> None:
        self.stack, self.options, self.show_progress, self.partly = stack, options, show_progress, partly
        self.folder: Folder = _Alone()

    def open(self, location: Any) -> Artifact:
        if isinstance(location, Path):
            return self._local(location)
        with running_gc():
            if isinstance(location, str):
                return self._hub(location) if location.startswith("hf://") else self._remote(location)
            return self._file(open_stream(location, self.stack))

    def _local(self, path: Path) -> Artifact:
        with os_errors("read", path):
            if path.is_dir():
                if not (path / codec.GRAPH).exists():
                    if not (path / _EXPORT).exists():
                        raise NotFoundError(_no_graph(path))
                    return self._export(
                        open_path(path / _EXPORT, self.stack), LocalFolder(path / _EXPORT, self.stack)
                    )
                path /= codec.GRAPH
            elif not path.exists():
                raise NotFoundError(
                    f"{printable(path)} does not exist. Pass an artifact's folder, a .zip or a .pt2."
                )
        self.folder = LocalFolder(path, self.stack)
        return self._file(open_path(path, self.stack))

    def _hub(self, url: str) -> Artifact:
        from loader.storage.hub import Address
        from loader.storage.hubfiles import HubFolder

        address = Address.parse(url, self.options)
        is_folder = not addresses.is_single_file(address.path)
        try:
            folder = HubFolder(address.child(codec.GRAPH) if is_folder else address, self.stack, self.partly)
        except NotFoundError as missing:
            if not is_folder:
                raise
            try:
                folder = HubFolder(address.child(_EXPORT), self.stack, self.partly)
            except StorageError:
                raise missing from None
            return self._export(folder.file, folder)
        self.folder = folder
        return self._file(folder.file)

    def _remote(self, url: str) -> Artifact:
        from loader.storage.downloads import Downloads, RemoteFolder, RemoteSiblings

        downloads = Downloads(url, self.options, self.stack, self.show_progress)
        remote = downloads.remote
        if remote.name != codec.GRAPH and addresses.is_single_file(remote.name):
            return self._file(downloads.zip(remote))
        graph = remote if remote.name == codec.GRAPH else remote.child(codec.GRAPH)
        try:
            file = downloads.graph(graph)
        except Replaced:
            raise
        except StorageError as error:
            if graph is remote:
                raise
            # It may be a zip under another name.
            if facts := remote.as_file():
                return self._file(downloads.zip(remote, facts))
            siblings = RemoteSiblings(downloads, graph)
            if not isinstance(error, NotFoundError) or not (found := siblings.present([_EXPORT])):
                raise
            return self._export(found[_EXPORT], siblings)
        artifact = self._file(file)
        if artifact.kind == "folder":
            self.folder = RemoteFolder(downloads, graph, file, artifact.manifest.shards)
        return artifact

    def _export(self, listing: File, folder: Beside) -> Artifact:
        from loader.pt2.folders import open_export

        def unzip(file: File) -> ZipReader:
            with file.suspected():
                return open_zip(file, self.stack)

        return open_export(listing, folder, unzip)

    def _file(self, file: File) -> Artifact:
        with file.suspected():
            return self._recognise(file)

    def _recognise(self, file: File) -> Artifact:
        reader = open_zip(file, self.stack)
        if codec.MANIFEST in reader.members and codec.CONTENTS in reader.members:
            return self._graph(reader, "folder")
        found = [name for name in reader.members if name.rpartition("/")[2] == codec.GRAPH]
        if len(found) > 1:
            raise FormatError(
                f"{printable(file.name)} holds several artifacts: {found}. Unzip it, and load one."
            )
        if found:
            graph = reader.open(found[0], _declared_bytes(reader, found[0]))
            artifact = self._graph(open_zip(graph, self.stack), "zip")
            sizes = {shard.name: shard.nbytes for shard in artifact.manifest.shards}
            self.folder = ZipFolder(reader, found[0].removesuffix(codec.GRAPH), sizes)
            return artifact
        from loader.pt2.opening import open_pt2

        with naming(file.name):
            pt2 = open_pt2(reader)
        if pt2 is None:
            raise foreign.unknown_zip(file, reader.members)
        return pt2

    def _graph(self, archive: ZipReader, kind: str) -> Artifact:
        manifest = read_manifest(archive)
        with naming(archive.file.name):
            encoded = archive.read(codec.CONTENTS, limits.JSON_BYTES)
            with paused_gc():
                contents = codec.decode_contents(encoded, manifest)
        positions = {name: index for index, name in enumerate(manifest.extra_files)}

        def open_examples(index: int) -> File:
            # They are never mapped, or Windows would not let a save replace the graph archive.
            return replace(archive.open(shards.EXAMPLES, manifest.shards[index].nbytes), native=False)

        def open_shards(indices: list[int]) -> list[File]:
            names = [manifest.shards[index].name for index in indices]
            outside = [name for name in names if name != shards.EXAMPLES]
            files = dict(zip(outside, self.folder.open(outside) if outside else (), strict=True))
            return [
                files.get(name) or open_examples(index) for index, name in zip(indices, names, strict=True)
            ]

        def read_extra(name: str) -> bytes:
            return archive.read(codec.extra_member(positions[name]), limits.EXTRA_FILE_BYTES)

        label = archive.file.name.removesuffix(codec.GRAPH).rstrip("/\\") or archive.file.name
        return Artifact(label, kind, manifest, contents, open_shards, read_extra, archive=archive)


def _no_graph(folder: Path) -> str:
    inside = [p.parent.name for p in folder.glob(f"*/{codec.GRAPH}")]
    inside += [p.name for p in folder.iterdir() if addresses.is_single_file(p.name)]
    if inside:
        remedy = f"Pass the path of one of these, which lie inside it: {sorted(inside)[:10]}."
    elif any(folder.glob("*.safetensors")):
        remedy = (
            "It holds safetensors weights alone: pass it as weights=, beside an artifact that has the graph."
        )
    else:
        remedy = "Pass a folder that loader.save wrote."
    return f"{printable(folder)} is not an artifact: it has no {codec.GRAPH}. {remedy}"
