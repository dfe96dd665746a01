"""Tell paths, URLs and file objects apart."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from loader.errors import UsageError

Location = str | os.PathLike[str] | IO[bytes]
Options = Mapping[str, Any] | None

_URL = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_FILE_URL = re.compile(r"file:(?://(?P<host>[^/]*)|(?=/))(?P<path>.*)", re.IGNORECASE | re.DOTALL)


def parse(location: object, method: str) -> Any:
    """A Path for what is local, a str for a URL, or the file object itself if it has ``method``."""
    if isinstance(location, str | os.PathLike):
        # The URL paths of some libraries have no file system path.
        text = str(location) if _URL.match(str(location)) else os.fsdecode(location)
        if url := _FILE_URL.fullmatch(text):
            text = _path_of(url["host"] or "", url["path"])
        if not text or "\0" in text:
            raise UsageError(f"{text!r} is not a path.")
        return text if _URL.match(text) else Path(os.path.expanduser(text))
    if isinstance(location, io.TextIOBase):
        raise UsageError(f"The file is open in text mode. Open it with mode '{method[0]}b'.")
    if getattr(location, "closed", False):
        raise UsageError("The file object is closed.")
    if not hasattr(location, method):
        hint = " Wrap bytes in io.BytesIO." if isinstance(location, bytes | bytearray) else ""
        raise UsageError(
            f"Expected a path, a URL or a binary file object, and got {type(location).__name__}.{hint}"
        )
    return location


def _path_of(host: str, path: str) -> str:
    from urllib.request import url2pathname

    if host.lower() in ("", "localhost"):
        return url2pathname(path)
    if os.name != "nt":
        raise UsageError(
            f"A file:// address cannot name the host {host!r}. Write file:///absolute/path, or a plain path."
        )
    # A drive, or a server's share.
    return url2pathname(f"/{host}{path}" if host.endswith(":") else f"//{host}{path}")


def is_single_file(name: str) -> bool:
    return name.lower().endswith((".zip", ".pt2"))
