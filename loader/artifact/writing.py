"""Write records, and the bytes of their tensors, as an artifact."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from typing import IO, Any

import xxhash
from msgspec import Struct
from msgspec.structs import replace

from loader.artifact.addresses import Options
from loader.artifact.targets import open_target
from loader.errors import FormatError, UnsupportedError
from loader.format import codec, limits, shards
from loader.format.dtypes import nbytes
from loader.format.table import audit_contents
from loader.records import Contents, Manifest, Piece, Shard
from loader.storage.zips import ZipWriter
from loader.version import VERSION
from loader.weights.jobs import Progress, Tally, tallying
from loader.weights.plan import Planned, Reader, pack


class Draft(Struct, frozen=True):
    """All that goes into an artifact. The storages of ``contents`` get their pieces as they are written."""

    contents: Contents
    plan: Sequence[Planned]
    read: Reader
    torch_version: str
    extra_files: Mapping[str, bytes]
    metadata: Mapping[str, str]


def write_artifact(
    draft: Draft, location: Any, max_shard_size: int, options: Options, progress: Progress
) -> None:
    groups = pack([p for p in draft.plan if not p.example], max_shard_size)
    examples = pack([p for p in draft.plan if p.example], None)
    _check_limits(draft)
    written: list[Shard] = []
    pieces: dict[int, list[Piece]] = {planned.storage: [] for planned in draft.plan}

    def add_shard(group: list[Planned], name: str | None, out: IO[bytes]) -> str:
        shard, done = _write_shard(group, len(written), draft.read, tally, out)
        written.append(replace(shard, name=name or shard.name))
        for planned, piece in zip(group, done, strict=True):
            pieces[planned.storage].append(piece)
        return shard.name

    def add_graph(out: IO[bytes]) -> None:
        with tempfile.SpooledTemporaryFile(64 * limits.MIB) as staged, tempfile.TemporaryFile() as inputs:
            for group in examples:
                add_shard(group, shards.EXAMPLES, inputs)
            with ZipWriter(staged) as archive:
                archive.add(codec.MANIFEST, codec.encode(_manifest(draft, written)))
                archive.add(codec.CONTENTS, codec.encode(_with_pieces(draft.contents, pieces)))
                if examples:
                    archive.stream(shards.EXAMPLES, partial(_copy, inputs))
                for index, data in enumerate(draft.extra_files.values()):
                    archive.add(codec.extra_member(index), data)
            _copy(staged, out)

    with (
        tallying(progress, sum(nbytes(p.piece) for p in draft.plan), "Writing") as tally,
        open_target(location, options) as target,
    ):
        for group in groups:
            target.stream(codec.UNNAMED_SHARD, partial(add_shard, group, None))
        target.stream(codec.GRAPH, add_graph)


def _copy(source: IO[bytes], out: IO[bytes]) -> None:
    source.seek(0, os.SEEK_SET)
    shutil.copyfileobj(source, out, limits.MIB)


def _manifest(draft: Draft, written: list[Shard]) -> Manifest:
    producer = {"loader": VERSION, "torch": draft.torch_version}
    programs, extras = tuple(draft.contents.programs), tuple(draft.extra_files)
    requires, metadata = codec.required_features(draft.contents), dict(sorted(draft.metadata.items()))
    return Manifest(codec.FORMAT, requires, producer, programs, tuple(written), extras, metadata)


def _write_shard(
    group: list[Planned], index: int, read: Reader, tally: Tally, out: IO[bytes]
) -> tuple[Shard, list[Piece]]:
    header = shards.encode_header(planned.piece for planned in group)
    out.write(header)
    digest, position, pieces = xxhash.xxh3_128(header), len(header), []
    for planned in group:
        size, sums = nbytes(planned.piece), []
        for start in range(0, size, shards.BLOCK):
            block = read(planned, start, min(start + shards.BLOCK, size))
            sums.append(shards.checksum(block))
            out.write(block)
            tally(len(block))
        pieces.append(replace(planned.piece, shard=index, start=position, checksum="".join(sums)))
        digest.update(pieces[-1].checksum.encode())
        position += size
    return Shard(
        f"weights-{digest.hexdigest()}.safetensors", position, len(header), shards.checksum(header)
    ), pieces


def _with_pieces(contents: Contents, pieces: Mapping[int, list[Piece]]) -> Contents:
    storages = (
        replace(s, pieces=tuple(pieces[i]) if i in pieces else None) for i, s in enumerate(contents.storages)
    )
    return replace(contents, storages=tuple(storages))


def _check_limits(draft: Draft) -> None:
    """Refuse, before anything is written, what a load would refuse."""
    pieces: dict[int, list[Piece]] = {}
    for planned in draft.plan:
        pieces.setdefault(planned.storage, []).append(planned.piece)
    try:
        whole = Shard("", sum(nbytes(planned.piece) for planned in draft.plan))
        contents = _with_pieces(draft.contents, pieces)
        audit_contents(contents, [whole])
        # Each piece has yet to get its place and its checksums.
        to_come = 32 * len(draft.plan) + shards.DIGITS * shards.block_count(whole.nbytes)
        for record in (contents, _manifest(draft, [])):
            limits.check(
                len(codec.encode(record)) + to_come, limits.JSON_BYTES, "The size of the graph in bytes"
            )
        for name, data in draft.extra_files.items():
            limits.check(len(data), limits.EXTRA_FILE_BYTES, f"The size of the extra file {name!r}")
    except (FormatError, UnicodeEncodeError) as error:
        raise UnsupportedError(f"The program cannot be stored. {error}") from None
