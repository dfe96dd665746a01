"""Write a .pt2 with torch's own writer, for tools that read nothing else."""

import warnings
from collections.abc import Mapping
from typing import IO

from torch.export import ExportedProgram

from loader.errors import LoaderError, UnsupportedError, printable


def write_pt2(
    programs: Mapping[str, ExportedProgram], extra_files: Mapping[str, bytes], stream: IO[bytes]
) -> None:
    from torch.export.pt2_archive._package import package_pt2

    # torch.export.load opens the program called "model".
    named = {"model": next(iter(programs.values()))} if len(programs) == 1 else dict(programs)
    if unsafe := [
        name for name in (*named, *extra_files) if {"", ".."} & set(name.replace("\\", "/").split("/"))
    ]:
        raise UnsupportedError(f"A .pt2 uses names as paths, and these would lead outside it: {unsafe}.")
    try:
        texts = {name: data.decode() for name, data in extra_files.items()}
    except UnicodeDecodeError:
        raise UnsupportedError(
            "A .pt2 holds extra files as text, and one of these is not UTF-8. Convert to a folder or a .zip."
        ) from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            package_pt2(
                stream,
                exported_programs=named,
                extra_files=texts,
            )
    except (OSError, LoaderError):
        raise
    except Exception as error:
        reason = printable(str(error).strip().rpartition("\n")[2])[:300]
        raise UnsupportedError(
            f"torch cannot write this program as a .pt2: {reason}\nConvert to a folder or a .zip."
        ) from error
