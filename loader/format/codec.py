"""The JSON members of a graph archive."""

import re
from typing import Any, TypeVar

import msgspec

from loader.errors import FormatError, UnsupportedError, printable
from loader.format import shards
from loader.format.audit import require
from loader.format.dtypes import nbytes
from loader.format.table import audit_contents
from loader.records import Contents, Manifest
from loader.version import VERSION

T = TypeVar("T")

FORMAT = 1
FEATURES: frozenset[str] = frozenset()
GRAPH = "graph.zip"
MANIFEST = "manifest.json"
CONTENTS = "contents.json"
UNNAMED_SHARD = f"weights-{0:032}.safetensors"
SHARD_NAME = re.compile(r"weights-[0-9a-f]{32}\.safetensors")


class _Preamble(msgspec.Struct):
    """The part of a manifest that every release, past or future, writes the same way."""

    format: int
    requires: dict[str, str]
    producer: dict[str, str]


def extra_member(index: int) -> str:
    """Extra files go by position, so that any string can name one and unzipping is harmless."""
    return f"extra/{index}"


def encode(record: Manifest | Contents) -> bytes:
    return msgspec.json.encode(record)


def decode(data: bytes | str, kind: type[T] | Any, member: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise FormatError(f"{member} is nested past any limit.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise FormatError(f"{member} is not valid: {printable(error)}.") from None


def decode_manifest(data: bytes) -> Manifest:
    preamble: _Preamble = decode(data, _Preamble, MANIFEST)
    unknown = {name: release for name, release in preamble.requires.items() if name not in FEATURES}
    if preamble.format > FORMAT or unknown:
        needs = [f"{name!r} (release {printable(release)})" for name, release in unknown.items()]
        writer = printable(preamble.producer.get("loader", "a newer release"))
        raise UnsupportedError(
            f"It needs {', '.join(needs) or f'format {preamble.format}'}, which release {VERSION} cannot read. "
            f"Upgrade torch-export-loader to {writer} or newer."
        )
    manifest: Manifest = decode(data, Manifest, MANIFEST)
    require(manifest.format == FORMAT, "there is no format {}", manifest.format)
    require(len({shard.name for shard in manifest.shards}) == len(manifest.shards), "a shard is listed twice")
    for shard in manifest.shards:
        require(
            SHARD_NAME.fullmatch(shard.name) or shard.name == shards.EXAMPLES,
            "{} cannot name a shard",
            shard.name,
        )
        require(
            shard.header_nbytes <= min(shard.nbytes, shards.HEADER_LIMIT),
            "the header of {} is too long",
            shard.name,
        )
    return manifest


def decode_contents(data: bytes, manifest: Manifest) -> Contents:
    contents: Contents = decode(data, Contents, CONTENTS)
    require(tuple(contents.programs) == manifest.programs, "the programs are not those of the manifest")
    audit_contents(contents, manifest.shards)
    for storage in contents.storages:
        for piece in storage.pieces or ():
            if (
                len(piece.checksum) != shards.block_count(nbytes(piece)) * shards.DIGITS
                or ":" in piece.checksum
            ):
                require(False, "the checksum of {} is incomplete", piece.key)
    return contents
