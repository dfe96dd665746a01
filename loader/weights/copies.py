"""Store once the weights that several programs have with equal bytes. They stay separate tensors when loaded."""

import xxhash
from msgspec.structs import replace

from loader.format import shards
from loader.format.dtypes import nbytes
from loader.format.table import storages_of
from loader.weights.storing import Payload, Planned, geometry

# Less than this is not worth making an artifact need a newer reader.
_LEAST_SAVING = 1 << 14


def without_copies(payload: Payload) -> Payload:
    contents = payload.contents
    if len(contents.programs) < 2:
        return payload
    pieces: dict[int, list[Planned]] = {}
    for planned in payload.chosen:
        pieces.setdefault(planned.storage, []).append(planned)
    # Only storages of one shape can be equal, so the others are not read.
    alike: dict[object, dict[int, int]] = {}
    for number, program in enumerate(contents.programs.values()):
        for storage in sorted(
            storages_of(contents.tensors, (s.tensor for s in program.state)) & pieces.keys()
        ):
            shape = (
                contents.storages[storage].nbytes,
                *(geometry(planned.piece) for planned in pieces[storage]),
            )
            alike.setdefault(shape, {}).setdefault(storage, number)
    copies: dict[int, int] = {}
    for owners in alike.values():
        if len(set(owners.values())) > 1:
            copies |= _pair(owners, {storage: _digest(payload, pieces[storage]) for storage in owners})
    has_variants = any(program.variant_of is not None for program in contents.programs.values())
    if not has_variants and sum(contents.storages[storage].nbytes for storage in copies) < _LEAST_SAVING:
        return payload
    chosen = [planned for planned in payload.chosen if planned.storage not in copies]
    return Payload(replace(contents, copies=tuple(sorted(copies.items()))), chosen, payload.read)


def _digest(payload: Payload, pieces: list[Planned]) -> bytes:
    digest = xxhash.xxh3_128()
    for planned in pieces:
        size = nbytes(planned.piece)
        for start in range(0, size, shards.BLOCK):
            digest.update(payload.read(planned, start, min(start + shards.BLOCK, size)))
    return digest.digest()


def _pair(owners: dict[int, int], digests: dict[int, bytes]) -> dict[int, int]:
    """Each program takes an original at most once, which bounds the memory that a small file can claim."""
    originals: dict[bytes, list[int]] = {}
    taken: dict[tuple[bytes, int], int] = {}
    copies = {}
    for storage, program in owners.items():
        equal = originals.setdefault(digests[storage], [])
        position = taken.get((digests[storage], program), 0)
        taken[digests[storage], program] = position + 1
        if position < len(equal):
            copies[storage] = equal[position]
        else:
            equal.append(storage)
    return copies
