"""``loader cache``: list and clear this machine's copies of remote files."""

from contextlib import suppress
from datetime import datetime

import typer
from rich.filesize import decimal

from loader.cli import display
from loader.cli.reporting import Json, reporting

app = typer.Typer(help="List or clear the cache of remote files.")


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


@app.command("list")
def show(as_json: Json = False) -> None:
    """List the cached files, the most recently used first."""
    from loader.storage.cache import Cache

    with reporting(as_json):
        cache = Cache()
    files, lines, total = [], [], 0
    for entry in reversed(cache.entries()):
        # It may be another user's, or have been removed just now.
        with suppress(OSError):
            address, stored = entry.address(), entry.stored()
            used = datetime.fromtimestamp(entry.used).astimezone()
            files.append({"address": address, "size": entry.size, "bytes": stored, "used": used.isoformat()})
            lines.append(
                f"{used:%Y-%m-%d %H:%M}  {decimal(stored):>9} of {decimal(entry.size):>9}  {address}"
            )
            total += stored
    if as_json:
        display.json({"folder": str(cache.root), "limit": cache.bound, "bytes": total, "files": files})
        return
    for line in [*lines, f"{decimal(total)} of at most {decimal(cache.bound)} in {cache.root}"]:
        display.line(line)


@app.command()
def clear(as_json: Json = False) -> None:
    """Remove every cached file."""
    from loader.storage.cache import Cache

    with reporting(as_json):
        cache = Cache()
        count = len(cache.entries())
        cache.clear()
    display.json({"removed": count}) if as_json else display.line(f"Files removed from {cache.root}: {count}")
