"""The JSON members of a graph archive."""

import re

import msgspec

from loader.errors import FormatError, UnsupportedError, printable
from loader.format import shards, sharing
from loader.format.audit import inconsistent, require
from loader.format.dtypes import nbytes
from loader.format.table import audit_contents, with_copies
from loader.records import Call, Contents, Manifest
from loader.version import VERSION

FORMAT = 1
SHARED_EXPRESSIONS = "shared-expressions"
VARIANTS = "variants"
SHARED_BYTES = "shared-bytes"
# Each feature, with the release that introduced it.
FEATURES = dict.fromkeys((SHARED_EXPRESSIONS, VARIANTS, SHARED_BYTES), "0.2.0")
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


class _SharedContents(Contents, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    expressions: tuple[Call, ...] = ()


def extra_member(index: int) -> str:
    """Extra files go by position, so that any string can name one and unzipping is harmless."""
    return f"extra/{index}"


def required_features(contents: Contents) -> dict[str, str]:
    """What the manifest must list in ``requires`` for the encoding of these contents."""
    uses = {
        SHARED_EXPRESSIONS: sharing.needs_table(contents.programs),
        VARIANTS: any(program.variant_of is not None for program in contents.programs.values()),
        SHARED_BYTES: bool(contents.copies),
    }
    return {feature: FEATURES[feature] for feature, is_used in uses.items() if is_used}


def encode(record: Manifest | Contents) -> bytes:
    if isinstance(record, Manifest):
        from loader.format.metadata import as_texts

        record = as_texts(record)
    elif sharing.needs_table(record.programs):
        programs, table = sharing.pack(record.programs)
        record = _SharedContents(programs, record.tensors, record.storages, record.copies, table)
    return msgspec.json.encode(record)


def decode[T](data: bytes | str, kind: type[T], member: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise FormatError(f"{member} is nested past any limit.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise FormatError(f"{member} is not valid: {printable(error)}.") from None


def decode_manifest(data: bytes) -> Manifest:
    preamble = decode(data, _Preamble, MANIFEST)
    unknown = {name: release for name, release in preamble.requires.items() if name not in FEATURES}
    if preamble.format > FORMAT or unknown:
        needs = [f"{name!r} (release {printable(release)})" for name, release in unknown.items()]
        writer = printable(preamble.producer.get("loader", "a newer release"))
        raise UnsupportedError(
            f"It needs {', '.join(needs) or f'format {preamble.format}'}, which release {VERSION} cannot read. "
            f"Upgrade loader, from its source, to {writer} or newer."
        )
    manifest = decode(data, Manifest, MANIFEST)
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
    require(all(type(value) is str for value in manifest.metadata.values()), "metadata is not all strings")
    if not manifest.json_metadata:
        return manifest
    from loader.format.metadata import as_values

    return as_values(manifest)


def decode_contents(data: bytes, manifest: Manifest) -> Contents:
    if SHARED_EXPRESSIONS in manifest.requires:
        shared = decode(data, _SharedContents, CONTENTS)
        programs = sharing.unpack(shared.programs, shared.expressions)
        contents = Contents(programs, shared.tensors, shared.storages, shared.copies)
    else:
        contents = decode(data, Contents, CONTENTS)
        sharing.check_trees(contents.programs)
    require(tuple(contents.programs) == manifest.programs, "the programs are not those of the manifest")
    audit_contents(contents, manifest.shards)
    for storage in contents.storages:
        for piece in storage.pieces or ():
            digits = shards.block_count(nbytes(piece)) * shards.DIGITS
            if len(piece.checksum) != digits or ":" in piece.checksum:
                raise inconsistent("the checksum of {} is incomplete", piece.key)
    return with_copies(contents) if contents.copies else contents
