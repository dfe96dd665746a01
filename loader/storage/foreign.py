"""Name a file that is not what was expected, and say what to do about it."""

from collections.abc import Collection

from loader.errors import FormatError, printable
from loader.storage.files import File

_EXPORT = "Export the model with torch.export.export, and save the program with loader.save."
_CONVERT = "Without its source, convert it with torch._export.converter.TS2EPConverter."


def impostor(file: File) -> str | None:
    """What a failed download leaves in a file's place."""
    head = file.read(0, 512).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not file.size:
        return "is empty. Copy or download it again."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    if head.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<error")):
        return "is an HTML or XML page, probably a server's error. Check your access, and download it again."
    return None


def not_a_zip(file: File) -> FormatError:
    head = file.read(0, 16)
    if found := impostor(file):
        pass
    elif head[8:9] == b"{" and head[4:8] == bytes(4):
        found = (
            "is a bare safetensors file, with no graph. Load an artifact's folder, and pass this as weights=."
        )
    elif head.startswith(b"\x80"):
        found = f"is a pickle, such as an old torch.save checkpoint. {_EXPORT}"
    elif head.startswith(b"\x1f\x8b") or file.read(257, 5) == b"ustar":
        found = "is a gzip or tar archive. Unpack it, and load the folder."
    else:
        found = f"is neither an artifact nor a .pt2: it starts with {head[:8]!r}. If it is damaged, copy it again."
    return FormatError(f"{printable(file.name)} {found}")


def unknown_zip(file: File, members: Collection[str]) -> FormatError:
    names = {member.rpartition("/")[2] for member in members}
    if "constants.pkl" in names:
        found = f"is TorchScript, which torch.jit.load opens. {_EXPORT} {_CONVERT}"
    elif "data.pkl" in names:
        found = f"is a torch.save checkpoint, which holds no graph. {_EXPORT}"
    else:
        some = printable(", ".join(sorted(members)[:5]))[:300] or "nothing"
        found = f"is a zip without graph.zip: it holds {some}. Zip the whole folder that loader.save wrote."
    return FormatError(f"{printable(file.name)} {found}")
