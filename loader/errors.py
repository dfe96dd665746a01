"""The errors that callers can catch, and helpers that keep their messages readable."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

# Messages name these, and never this library's extras: its name on PyPI is not ours.
EXTRAS = {
    "hub": "huggingface_hub>=1.0",
    "remote": "fsspec[http]>=2025.3",
    "s3": "s3fs>=2025.3",
    "mlflow": "mlflow>=3",
}


class Option(NamedTuple):
    """An argument that a message names, which each interface spells in its own way."""

    name: str
    value: str | bool | list[str] | None = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name if self.name == "map_location" else f"{self.name}="
        return f'{self.name}="{self.value}"' if isinstance(self.value, str) else f"{self.name}={self.value}"


class LoaderError(RuntimeError):
    """Base of every error about a file, a program or a device. Its ``args`` are the parts of its message."""

    def describe(self, spell: Callable[[Option], str]) -> str:
        return "".join(spell(part) if isinstance(part, Option) else str(part) for part in self.args)

    def __str__(self) -> str:
        return self.describe(str)


class UsageError(LoaderError, ValueError):
    """An argument has the wrong type or value."""


class StorageError(LoaderError):
    """A file or address could not be read or written."""


class NotFoundError(StorageError):
    """A file or address does not exist."""


class FormatError(LoaderError):
    """A file is damaged, past a limit, or of another kind."""


class UnsupportedError(LoaderError):
    """A program holds something that cannot be stored, or that this installation lacks."""


class UntrustedError(LoaderError):
    """A program calls operators that need ``trusted=``."""


class DeviceUnavailableError(LoaderError):
    """A program would land on a device that this machine does not have."""


class RelocationError(LoaderError):
    """A program cannot keep its behaviour under the requested change."""


class WeightsError(LoaderError):
    """Weights are missing, or do not fit the program."""


class InputError(LoaderError, ValueError):
    """A loaded module was called with inputs that it was not exported for."""


def printable(text: object) -> str:
    """Spell out control characters, so that a file's text cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def bullets(lines: Iterable[str]) -> str:
    return "".join(f"\n  - {printable(line)}" for line in lines)


@contextmanager
def blaming_the_file(problem: str) -> Iterator[None]:
    """Around code that is handed a file's data, and may refuse it with an error of any kind."""
    try:
        with checking_torch():
            yield
    except LoaderError:
        raise
    except Exception as error:
        raise FormatError(f"{printable(problem)}: {printable(repr(error))[:300]}.") from error


@contextmanager
def checking_torch() -> Iterator[None]:
    """Around code that uses torch's private API, which any release may change."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        owner = error.name if isinstance(error, ImportError) else getattr(error.obj, "__name__", "")
        if "torch" not in sys.modules or str(owner).partition(".")[0] != "torch":
            raise
        raise UnsupportedError(
            f"torch {sys.modules['torch'].__version__} lacks something that loader uses ({printable(error)}). "
            "Install a torch from 2.11 to 2.16, or upgrade loader from its source."
        ) from error


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(package: str, extra: str) -> UnsupportedError:
    return UnsupportedError(
        f'This needs {package}, which is not installed. Run: pip install "{EXTRAS[extra]}"'
    )
