"""Limits on a file, all well above real use. docs/security.md lists them."""

from loader.errors import FormatError

MIB = 1 << 20
GIB = 1 << 30

JSON_BYTES = 256 * MIB
PT2_JSON_BYTES = GIB
EXTRA_FILE_BYTES = 2 * GIB
ZIP_MEMBERS = 500_000
# A compressed member may inflate to INFLATED_BYTES freely, and beyond that by this ratio.
ZIP_RATIO = 200
INFLATED_BYTES = 64 * MIB
NODES = 1_000_000
NESTING = 32
NAME_PARTS = 100
DIMENSIONS = 64
EXPRESSION_TERMS = 10_000
EXPRESSION_DEPTH = 64
EXPRESSION_BITS = 1 << 16
STORAGE_BYTES = 1 << 40
# Parts of storages that no tensor can see are not stored, but they take address space.
UNSTORED_BYTES = 4 * GIB


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise FormatError(f"{what} is {amount:,}, past the limit of {limit:,}.")
