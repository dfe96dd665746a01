"""The user's metadata. In a manifest every value is a string, so that all releases can open it."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from loader.errors import FormatError, UsageError, printable
from loader.format import limits
from loader.records import Manifest

_REMEDIES: dict[type, str] = {tuple: "Use a list.", set: "Use a list.", bytes: "Put it in extra_files."}


def checked(metadata: object) -> dict[str, Any]:
    """A copy in JSON's own types. Whatever would not come back equal is refused."""
    if not isinstance(metadata, Mapping):
        raise UsageError(f"metadata must be a dict, and is a {type(metadata).__name__}.")
    return dict(sorted(_plain(metadata, ()).items()))


def _plain(value: object, path: tuple[str | int, ...]) -> Any:
    if len(path) > limits.NESTING:
        _refuse(path[:1], f"is nested more than {limits.NESTING} deep, or holds itself. Flatten it.")
    if value is None or isinstance(value, bool):
        return value
    # The base class's methods give the value of an enum's member or of a NumPy scalar, whatever those override.
    if isinstance(value, str):
        return _text(value, path)
    if isinstance(value, int):
        if value.bit_length() > limits.METADATA_INTEGER_BITS:
            _refuse(path, f"has more than {limits.METADATA_INTEGER_BITS:,} bits. Store it as a string.")
        return int.__int__(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            _refuse(path, f"is {value}, which JSON lacks. Store None or a string.")
        return float.__float__(value)
    if isinstance(value, list):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                _refuse(path, f"has the key {key!r}, and JSON has only strings as keys. Use str(key).")
        return {_text(key, path): _plain(item, (*path, key)) for key, item in value.items()}
    remedy = _REMEDIES.get(type(value), "Use a string, number, boolean, None, list or dict.")
    _refuse(path, f"is a {type(value).__name__}, which JSON lacks. {remedy}")


def _text(value: str, path: tuple[str | int, ...]) -> str:
    try:
        return str.encode(value).decode()
    except UnicodeEncodeError:
        _refuse(path, "holds a lone surrogate, which UTF-8 lacks. Replace that character.")


def _refuse(path: tuple[str | int, ...], problem: str) -> NoReturn:
    raise UsageError(printable(f"metadata{''.join(f'[{step!r}]' for step in path)} {problem}")) from None


def as_texts(manifest: Manifest) -> Manifest:
    texts = {
        key: msgspec.json.encode(value).decode()
        for key, value in manifest.metadata.items()
        if not isinstance(value, str)
    }
    return replace(manifest, metadata=manifest.metadata | texts, json_metadata=tuple(texts))


def as_values(manifest: Manifest) -> Manifest:
    try:
        values = {key: msgspec.json.decode(manifest.metadata[key]) for key in set(manifest.json_metadata)}
        checked(values)
    except (KeyError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FormatError(f"The manifest's json_metadata is not valid: {printable(repr(error))}.") from None
    return replace(manifest, metadata=manifest.metadata | values, json_metadata=())
