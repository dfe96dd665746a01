"""The errors that callers can catch, and helpers that keep their messages readable."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

# Messages name these, and never this library's extras: its name on PyPI is not ours.
EXTRAS = {
    "hub": "huggingface_hub>=1.0",
    "remote": "fsspec[http]>=2025.3",
    "s3": "s3fs>=2025.3",
    "mlflow": "mlflow>=3",
}


class LoaderError(RuntimeError):
    """Base of every error about a file, a program or a device."""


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
        yield
    except LoaderError:
        raise
    except Exception as error:
        raise FormatError(f"{printable(problem)}: {printable(repr(error))[:300]}.") from error


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(package: str, extra: str) -> UnsupportedError:
    return UnsupportedError(
        f'This needs {package}, which is not installed. Run: pip install "{EXTRAS[extra]}"'
    )
