"""What all commands share: the --json option, and how a failure is shown."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from loader.cli import display
from loader.errors import LoaderError, Option, UsageError

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def _spelled(option: Option) -> str:
    flag = "device" if option.name == "map_location" else option.name.replace("_", "-")
    if isinstance(option.value, list):
        return " ".join(f"--{flag} {item}" for item in option.value)
    if isinstance(option.value, str):
        return f"--{flag} {option.value}"
    return f"--no-{flag}" if option.value is False else f"--{flag}"


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except LoaderError as error:
        message = error.describe(_spelled)
        if as_json:
            display.json({"error": type(error).__name__, "message": message})
        display.error(message)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
