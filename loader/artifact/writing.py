"""Write records, and the bytes of their tensors, as an artifact."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from loader.artifact.addresses import Options, is_single_file
from loader.artifact.opened import BINARY_EXTRAS
from loader.artifact.targets import open_target
from loader.errors import FormatError, UnsupportedError
from loader.format import codec, limits, metadata, shards
from loader.format.dtypes import nbytes
from loader.records import Contents, Manifest, Piece, Shard
from loader.storage.zips import ZipWriter
from loader.terminal import Progress, Tally, tallying
from loader.version import VERSION
from loader.weights.storing import Payload, Planned, Reader, pack


class Draft(Struct, frozen=True):
    """All that goes into an artifact."""

    payload: Payload
    torch_version: str
    extra_files: Mapping[str, str | bytes]
    metadata: Mapping[str, object]
    close_source: Callable[[], None] = lambda: None
    """Called before the commit: the target may be the source, and Windows does not replace an open file."""


def write_artifact(
    draft: Draft, location: Any, max_shard_size: int, options: Options, progress: Progress
) -> None:
    draft = replace(draft, metadata=metadata.checked(draft.metadata))
    chosen = draft.payload.chosen
    groups = pack([p for p in chosen if not p.example], max_shard_size)
    examples = pack([p for p in chosen if p.example], None)
    try:
        extras = _extra_members(draft.extra_files)
        _check_members(location, len(groups), len(examples) + len(extras))
        _check_records(draft, groups + examples)
    except (FormatError, UnicodeEncodeError) as error:
        raise UnsupportedError(f"The program cannot be stored. {error}") from None
    written: list[Shard] = []
    pieces: list[Planned] = []

    def add_shard(group: list[Planned], name: str | None, out: IO[bytes]) -> str:
        shard, done = _write_shard(group, len(written), draft.payload.read, tally, out)
        written.append(replace(shard, name=name or shard.name))
        pieces.extend(done)
        return shard.name

    def add_graph(out: IO[bytes]) -> None:
        with tempfile.SpooledTemporaryFile(64 * limits.MIB) as staged, tempfile.TemporaryFile() as inputs:
            for group in examples:
                add_shard(group, shards.EXAMPLES, inputs)
            with ZipWriter(staged) as archive:
                archive.add(codec.MANIFEST, codec.encode(_manifest(draft, written)))
                archive.add(codec.CONTENTS, codec.encode(_with_pieces(draft.payload.contents, pieces)))
                if examples:
                    archive.stream(shards.EXAMPLES, partial(_copy, inputs))
                for member, data in extras.items():
                    archive.add(member, data)
            _copy(staged, out)

    with (
        tallying(progress, sum(nbytes(p.piece) for p in chosen), "Writing") as tally,
        open_target(location, options) as target,
    ):
        for group in groups:
            target.stream(codec.UNNAMED_SHARD, partial(add_shard, group, None))
        target.stream(codec.GRAPH, add_graph)
        draft.close_source()


def _extra_members(files: Mapping[str, str | bytes]) -> dict[str, bytes]:
    members, binary = {}, []
    for index, (name, content) in enumerate(files.items()):
        data = content.encode() if isinstance(content, str) else content
        limits.check(len(data), limits.EXTRA_FILE_BYTES, f"The size of the extra file {name!r}")
        members[codec.extra_member(index)] = data
        if isinstance(content, bytes):
            binary.append(index)
    if binary:
        members[BINARY_EXTRAS] = msgspec.json.encode(binary)
    return members


def _copy(source: IO[bytes], out: IO[bytes]) -> None:
    source.seek(0, os.SEEK_SET)
    shutil.copyfileobj(source, out, limits.MIB)


def _manifest(draft: Draft, written: list[Shard]) -> Manifest:
    producer = {"loader": VERSION, "torch": draft.torch_version}
    contents = draft.payload.contents
    requires, programs = codec.required_features(contents), tuple(contents.programs)
    return Manifest(
        codec.FORMAT,
        requires,
        producer,
        programs,
        tuple(written),
        tuple(draft.extra_files),
        dict(draft.metadata),
    )


def _write_shard(
    group: list[Planned], index: int, read: Reader, tally: Tally, out: IO[bytes]
) -> tuple[Shard, list[Planned]]:
    def write(planned: Planned, start: int, stop: int) -> str:
        block = read(planned, start, stop)
        out.write(block)
        tally(len(block))
        return shards.checksum(block)

    header = shards.encode_header(planned.piece for planned in group)
    out.write(header)
    return _lay_out(group, index, header, write)


def _lay_out(
    group: list[Planned], index: int, header: bytes, checksum: Callable[[Planned, int, int], str]
) -> tuple[Shard, list[Planned]]:
    """The shard's record, and its pieces with their places. ``checksum`` is called for each block in turn."""
    digest, position, placed = xxhash.xxh3_128(header), len(header), []
    for planned in group:
        size = nbytes(planned.piece)
        starts = range(0, size, shards.BLOCK)
        sums = "".join([checksum(planned, start, min(start + shards.BLOCK, size)) for start in starts])
        placed.append(
            replace(planned, piece=replace(planned.piece, shard=index, start=position, checksum=sums))
        )
        digest.update(sums.encode())
        position += size
    name = f"weights-{digest.hexdigest()}.safetensors"
    return Shard(name, position, len(header), shards.checksum(header)), placed


def _with_pieces(contents: Contents, placed: Sequence[Planned]) -> Contents:
    pieces: dict[int, list[Piece]] = {}
    for planned in placed:
        pieces.setdefault(planned.storage, []).append(planned.piece)
    storages = (
        replace(s, pieces=tuple(pieces[i]) if i in pieces else None) for i, s in enumerate(contents.storages)
    )
    return replace(contents, storages=tuple(storages))


def _check_members(location: Any, shard_count: int, further_members: int) -> None:
    """``further_members`` are those of the graph archive beside its manifest and contents."""
    what = "The number of members of graph.zip (join some extra files)"
    limits.check(2 + further_members, limits.ZIP_MEMBERS, what)
    is_zip = not isinstance(location, Path | str) or is_single_file(str(location).partition("?")[0])
    if is_zip:
        limits.check(
            1 + shard_count, limits.ZIP_MEMBERS, "The number of members of the zip (raise max_shard_size)"
        )


def _check_records(draft: Draft, groups: Sequence[list[Planned]]) -> None:
    """Decode the records as a load will, with blank checksums, so that what it would refuse is never written."""
    listed, pieces = [], []
    for index, group in enumerate(groups):
        header = shards.encode_header(planned.piece for planned in group)
        limits.check(len(header), shards.HEADER_LIMIT, "The size of a shard's header (lower max_shard_size)")
        shard, placed = _lay_out(group, index, header, lambda *_: "0" * shards.DIGITS)
        listed.append(replace(shard, name=shards.EXAMPLES) if group[0].example else shard)
        pieces += placed
    manifest = codec.encode(_manifest(draft, listed))
    contents = codec.encode(_with_pieces(draft.payload.contents, pieces))
    limits.check(len(manifest), limits.JSON_BYTES, "The size of the metadata and names in bytes")
    limits.check(len(contents), limits.JSON_BYTES, "The size of the graph in bytes")
    codec.decode_contents(contents, codec.decode_manifest(manifest))
