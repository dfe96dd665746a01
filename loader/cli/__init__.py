"""The ``loader`` command."""

from loader.cli.commands import main

__all__ = ["main"]
