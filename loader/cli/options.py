"""The options that several commands share, and their values as the library takes them."""

import importlib
from typing import Annotated

import typer

from loader.errors import UsageError

Source = Annotated[
    str, typer.Argument(help="An artifact's folder or zip, a .pt2, a URL or an hf:// address.")
]
Device = Annotated[
    list[str] | None,
    typer.Option(
        "--device", "-d", metavar="D", help="cpu, cuda:1, auto or meta; or pairs such as cuda:0=cpu."
    ),
]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="T", help="float16, bfloat16, float32, float64 or auto; or pairs OLD=NEW."),
]
DeviceMap = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MAP", help="auto; or pairs such as encoder=cuda:0, with one bare device for the rest."
    ),
]
MaxMemory = Annotated[
    list[str] | None,
    typer.Option(metavar="D=SIZE", help="The room for weights on each device, such as 0=10GiB,cpu=30GiB."),
]
Trusted = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Admit this operator or namespace.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="MODULE", help="Import this first, for its operators.")
]


def _pairs(given: list[str] | None, flag: str) -> dict[str, str]:
    """From ``a=1,b=2``, which may be spread over several uses of the flag. An item without a key has the key ""."""
    items = [part.rpartition("=") for item in given or () for part in item.split(",")]
    pairs = {key.strip(): value for key, _, value in items}
    if len(pairs) != len(items):
        raise UsageError(f"{flag} takes one value, or pairs that name each key once.")
    return pairs


def map_location(given: Device) -> str | dict[str, str] | None:
    pairs = _pairs(given, "--device")
    if "" in pairs and len(pairs) > 1:
        raise UsageError("--device takes either one device, or pairs such as cuda:0=cpu.")
    return pairs.get("", pairs or None)


def device_map(given: DeviceMap) -> str | dict[str, str] | None:
    pairs = _pairs(given, "--device-map")
    return pairs[""] if list(pairs) == [""] else pairs or None


def max_memory(given: MaxMemory) -> dict[str, str] | None:
    pairs = _pairs(given, "--max-memory")
    if "" in pairs:
        raise UsageError("--max-memory takes pairs such as 0=10GiB,cpu=30GiB.")
    return pairs or None


def import_modules(modules: Imports) -> None:
    for module in modules or ():
        try:
            importlib.import_module(module)
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(
                f"--import {module}: {error}. It takes the name of a module that is installed or on PYTHONPATH."
            ) from None
