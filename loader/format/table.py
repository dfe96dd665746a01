"""The tensor table: its checks, and the walk from names to storages."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from loader.format import limits
from loader.format.audit import (
    audit_attribute,
    audit_device,
    audit_literal,
    audit_program,
    inconsistent,
    require,
)
from loader.format.dtypes import DTYPES, nbytes, span
from loader.records import Contents, Entry, Generator, Piece, Program, Shard, Sparse, View, Wrapper

SPARSE_PARTS = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}
_OUTSIDE = "a view with the sizes {} reaches outside its storage"
_Extents = dict[object, tuple[int, int]]
"""For each geometry that has been checked, its last byte and its size. Most weights share theirs with others."""


def views(tensors: Sequence[Entry], name: str, index: int) -> Iterator[tuple[str, int, View]]:
    """The plain tensors that make up an entry, each with its name and index. A part is ``name#part``."""
    entry = tensors[index]
    if type(entry) is View:
        yield name, index, entry
    elif type(entry) is Sparse or type(entry) is Wrapper:
        for part, inner in entry.parts:
            yield from views(tensors, f"{name}#{part}", inner)


def example_tensors(program: Program) -> list[int]:
    return [leaf for leaf in program.examples.leaves if isinstance(leaf, int)] if program.examples else []


def storages_of(tensors: Sequence[Entry], indices: Iterable[int]) -> set[int]:
    found = set()
    for index in indices:
        if type(entry := tensors[index]) is View:
            found.add(entry.storage)
        else:
            found.update(view.storage for _, _, view in views(tensors, "", index))
    return found


def weight_storages(tensors: Sequence[Entry], program: Program) -> dict[str, int]:
    """The storage of each of the program's plain weights, by name."""
    return {s.name: view.storage for s in program.state if type(view := tensors[s.tensor]) is View}


def audit_contents(contents: Contents, shards: Sequence[Shard] | None) -> None:
    """``shards`` is None for records that come from memory, and have no pieces yet."""
    require(contents.programs, "there is no program")
    for device in {storage.device for storage in contents.storages}:
        audit_device(device)
    largest = max((storage.nbytes for storage in contents.storages), default=0)
    limits.check(largest, limits.STORAGE_BYTES, "The size of a tensor in bytes")
    if shards is not None:
        _audit_pieces(contents, shards)
    leaves: list[int] = []
    known: _Extents = {}
    for entry in contents.tensors:
        leaves.append(_audit_entry(entry, contents, leaves, known))
    for program in contents.programs.values():
        audit_program(program, len(contents.tensors))
        if program.variant_of is not None:
            first = contents.programs.get(program.variant_of)
            require(
                first and first.variant_of is None, "a variant's program {} is missing", program.variant_of
            )
        for state in program.state:
            generator = type(contents.tensors[state.tensor]) is Generator
            require(
                not generator or state.kind in ("constant", "attribute"), "{} is not a tensor", state.name
            )


def with_copies(contents: Contents) -> Contents:
    """Give each storage that is stored as a copy the pieces of its original."""
    storages, uses = list(contents.storages), Counter[int]()
    for copy, original in contents.copies:
        require(max(copy, original) < len(storages), "a copy's storage is missing")
        source = contents.storages[original]
        fits = (
            source.pieces is not None
            and storages[copy].pieces is None
            and source.nbytes == storages[copy].nbytes
        )
        uses[original] += 1
        require(fits and uses[original] < len(contents.programs), "the storage {} cannot be a copy", copy)
        storages[copy] = replace(storages[copy], pieces=source.pieces)
    return Contents(contents.programs, contents.tensors, tuple(storages))


def _audit_pieces(contents: Contents, shards: Sequence[Shard]) -> None:
    unstored, read = 0, 0
    known: _Extents = {}
    for storage in contents.storages:
        if storage.pieces is None:
            continue
        stored = 0
        for piece in storage.pieces:
            size = _audit_geometry(piece, storage.nbytes, known)
            if piece.shard >= len(shards) or piece.start + size > shards[piece.shard].nbytes:
                raise inconsistent("the tensor {} lies outside its file", piece.key)
            stored += size
        read += stored
        if stored < storage.nbytes:
            unstored += storage.nbytes - stored
    require(read <= sum(shard.nbytes for shard in shards), "tensors claim more bytes than their files hold")
    limits.check(
        unstored,
        limits.UNSTORED_BYTES + read,
        "The number of bytes between tensors (clone small views of huge ones)",
    )


def _audit_geometry(tensor: View | Piece, storage_bytes: int, known: _Extents) -> int:
    """Returns the bytes of the elements."""
    geometry = tensor.dtype, tensor.sizes, tensor.strides, tensor.offset
    end, size = known.get(geometry) or known.setdefault(geometry, _extent(tensor))
    if end > storage_bytes:
        raise inconsistent(_OUTSIDE, tensor.sizes)
    return size


def _extent(tensor: View | Piece) -> tuple[int, int]:
    sizes, strides = tensor.sizes, tensor.strides
    require(tensor.dtype in DTYPES, "{} is not a dtype", tensor.dtype)
    is_shaped = len(sizes) <= limits.DIMENSIONS and (strides is None or len(strides) == len(sizes))
    require(is_shaped, "a tensor has the sizes and strides {}", (sizes, strides))
    require(math.prod(filter(None, sizes)) < 2**59 and tensor.offset < 2**59, _OUTSIDE, sizes)
    return span(tensor)[1], nbytes(tensor)


def _audit_entry(entry: Entry, contents: Contents, leaves: list[int], known: _Extents) -> int:
    """Returns how many entries this one is made of; ``leaves`` holds that for the earlier ones."""
    if isinstance(entry, View):
        if entry.storage >= len(contents.storages):
            raise inconsistent("a tensor's storage is missing")
        _audit_geometry(entry, contents.storages[entry.storage].nbytes, known)
        if entry.requires_grad and "float" not in entry.dtype and "complex" not in entry.dtype:
            raise inconsistent("a tensor of {} requires gradients", entry.dtype)
        return 1
    if isinstance(entry, Generator):
        audit_device(entry.device)
        return 1
    for name, index in entry.parts:
        audit_attribute(name)
        require(
            index < len(leaves) and type(contents.tensors[index]) is not Generator,
            "the part {} is missing",
            name,
        )
    if isinstance(entry, Sparse):
        names = tuple(name for name, _ in entry.parts)
        require(names == SPARSE_PARTS.get(entry.layout), "a sparse tensor has the parts {}", names)
    else:
        require(entry.parts and entry.dtype in DTYPES, "a tensor of the class {} is incomplete", entry.cls)
        audit_literal(entry.context)
    count = 1 + sum(leaves[index] for _, index in entry.parts)
    limits.check(count, 4 * limits.NESTING, "The number of parts of a tensor")
    return count
