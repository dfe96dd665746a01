"""Safetensors headers, and the checksums of the bytes that follow them."""

from collections.abc import Iterable

import msgspec
import xxhash
from msgspec import Struct

from loader.errors import FormatError
from loader.format import limits
from loader.format.dtypes import DTYPE_OF_CODE, DTYPES, nbytes
from loader.records import Count, Piece

BLOCK = 4 * limits.MIB
DIGITS = 16
HEADER_LIMIT = 100_000_000
EXAMPLES = "examples.safetensors"
# Pieces of other formats: a member of a .pt2 has a CRC, and a plain checkpoint has nothing.
CRC = "crc32:"
UNCHECKED = "none"

checksum = xxhash.xxh3_64_hexdigest


class HeaderEntry(Struct, gc=False):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def header_entry(piece: Piece, start: int) -> HeaderEntry:
    """A dtype that safetensors lacks is stored as bytes, with one more dimension."""
    size, code = DTYPES[piece.dtype]
    return HeaderEntry(
        code or "U8", piece.sizes if code else (*piece.sizes, size), (start, start + nbytes(piece))
    )


def torch_form(entry: HeaderEntry) -> tuple[str, tuple[int, ...]]:
    """The dtype and sizes as torch has them. A dtype that it lacks keeps its code."""
    # Safetensors counts each 4-bit number, and torch each pair of them.
    if entry.dtype == "F4" and entry.shape and entry.shape[-1] % 2 == 0:
        return "float4_e2m1fn_x2", (*entry.shape[:-1], entry.shape[-1] // 2)
    return DTYPE_OF_CODE.get(entry.dtype, entry.dtype), entry.shape


def encode_header(pieces: Iterable[Piece]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for piece in pieces:
        entry = header[piece.key] = header_entry(piece, start)
        start = entry.data_offsets[1]
    text = msgspec.json.encode(header)
    # Mapped tensors then have the alignment of torch's allocator, on which kernels' rounding depends.
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def decode_header(text: bytes) -> dict[str, HeaderEntry]:
    try:
        entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        decoder = msgspec.json.Decoder(HeaderEntry)
        return {key: decoder.decode(entry) for key, entry in entries.items() if key != "__metadata__"}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FormatError(f"Its safetensors header is not valid: {error}.") from None


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def is_intact(expected: str, start: int, block: memoryview) -> bool:
    """Whether the block at this byte of a piece has the checksum that was saved. A CRC covers a whole piece."""
    if expected.startswith(CRC):
        # Up to six times as fast as the standard library's.
        from zlib_ng import zlib_ng

        return expected == f"{CRC}{zlib_ng.crc32(block)}"
    first = start // BLOCK * DIGITS
    return expected == UNCHECKED or expected[first : first + DIGITS] == checksum(block)
