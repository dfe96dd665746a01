"""Write a .pt2 with torch's own writer, for tools that read nothing else."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from torch.export import ExportedProgram

from loader.artifact.opened import Artifact
from loader.errors import (
    DeviceUnavailableError,
    LoaderError,
    StorageError,
    UnsupportedError,
    bullets,
    printable,
)
from loader.format import table
from loader.records import Contents
from loader.storage.commit import replacing_file
from loader.storage.files import os_errors


def write_pt2(artifact: Artifact, path: Path, load: Callable[[], Mapping[str, ExportedProgram]]) -> None:
    """``load`` gives the artifact's programs, once it is clear that they can be written."""

    def require_free() -> None:
        if path.exists():
            raise StorageError(f"{printable(path)} exists. Remove it, or choose another path.")

    require_free()
    if problems := _lost(artifact.contents):
        raise UnsupportedError(
            f"A .pt2 cannot hold this program:{bullets(problems)}\nConvert to a folder or a .zip."
        )
    try:
        programs = load()
    except DeviceUnavailableError as error:
        raise DeviceUnavailableError(
            "torch writes a .pt2 from tensors on their devices; a folder or a .zip needs none. ", *error.args
        ) from None
    extras = {name: artifact.read_extra(name) for name in artifact.manifest.extra_files}
    with os_errors("write", path), replacing_file(path, require_free) as stream:
        _package(programs, extras, stream)


def _lost(contents: Contents) -> list[str]:
    """What torch's format would silently change."""
    problems = []
    for program in contents.programs.values():
        uses: dict[int, tuple[bool, str]] = {}
        for state in program.state:
            for name, _, view in table.views(contents.tensors, state.name, state.tensor):
                use = state.persistent, view.dtype
                if view.conj or view.neg:
                    problems.append(f"{name} is a conjugated or negated view")
                if uses.setdefault(view.storage, use) != use:
                    problems.append(f"{name} shares memory with another dtype, or outside the state dict")
    return problems


def _package(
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
            package_pt2(stream, exported_programs=named, extra_files=texts)
    except (OSError, LoaderError):
        raise
    except Exception as error:
        reason = printable(str(error).strip().rpartition("\n")[2])[:300]
        raise UnsupportedError(
            f"torch cannot write this program as a .pt2: {reason}\nConvert to a folder or a .zip."
        ) from error
