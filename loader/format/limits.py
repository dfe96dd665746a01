"""Limits on a file, all well above real use. docs/security.md lists them."""

import re

from msgspec import Struct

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
METADATA_INTEGER_BITS = 2048
NAME_PARTS = 100
DIMENSIONS = 64
EXPRESSION_TEXT = 256 * MIB
# Each guard and input size becomes code of its own, in which what it shares with another is repeated.
REPEATED_TERMS = 2_000_000
EXPRESSION_BITS = 1 << 16
STORAGE_BYTES = 1 << 40
# Parts of storages that no tensor can see are not stored, but they take address space.
UNSTORED_BYTES = 4 * GIB


def parse_bytes(text: str) -> int | None:
    """The size that a text such as "5GB" or "512 MiB" gives, if it gives one."""
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?\s*", text.upper())
    if not match:
        return None
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise FormatError(f"{what} is {amount:,}, past the limit of {limit:,}.")


class Extent(Struct, frozen=True, gc=False):
    """The size of an expression when it is written out as a tree, and the most arguments of one call."""

    terms: int
    depth: int
    arguments: int

    def fits(self, limit: "Extent") -> bool:
        return self.terms <= limit.terms and self.depth <= limit.depth and self.arguments <= limit.arguments

    def check(self, limit: "Extent") -> None:
        check(self.terms, limit.terms, "The number of terms in an expression")
        check(self.depth, limit.depth, "The depth of an expression")
        check(self.arguments, limit.arguments, "The number of arguments in an expression")


# sympy visits every term of the tree, recursively, so torch cannot export an expression near this size.
EXPRESSION = Extent(terms=10_000_000, depth=1000, arguments=10_000)
# What a file without shared expressions may hold: the first release reads no more.
TREE = Extent(terms=10_000, depth=64, arguments=500)
TREE_TERMS_IN_ALL = 10_000_000
