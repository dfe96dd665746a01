"""Weights that come from outside the artifact: find them, and match them to a program's names. No torch."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from loader.errors import FormatError, NotFoundError, WeightsError, bullets, printable
from loader.format import codec, shards
from loader.format.dtypes import DTYPES, nbytes
from loader.records import Piece
from loader.storage.files import File, os_errors
from loader.storage.folders import open_paths
from loader.storage.foreign import impostor
from loader.weights.plan import Cover, Named, by_storage, elements

_DTYPE_OF_CODE = {code: name for name, (_, code) in DTYPES.items() if code}
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


class Offer(Struct, frozen=True):
    """What a checkpoint has under one name."""

    dtype: str
    sizes: tuple[int, ...]


class _Index(Struct):
    weight_map: dict[str, str]


def indexed_files(index: Path) -> list[str]:
    with os_errors("read", index):
        decoded: _Index = codec.decode(index.read_text("utf-8-sig", "replace"), _Index, printable(index))
    names = sorted(set(decoded.weight_map.values()))
    if any(Path(name).name != name or "\\" in name or name in ("", "..") or "\0" in name for name in names):
        raise FormatError(f"{printable(index)} names files outside its folder.")
    return names


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return (
            [path.with_name(name) for name in indexed_files(path)]
            if path.suffix.lower() == ".json"
            else [path]
        )
    # macOS leaves a "._" twin beside each file on foreign disks.
    present = sorted(p for p in path.iterdir() if not p.name.startswith("."))
    indices = [p for p in present if p.name.lower().endswith(".safetensors.index.json")]
    if path / INDEX in indices or len(indices) == 1:
        return _files_of(path / INDEX if path / INDEX in indices else indices[0])
    files = (
        [path / SINGLE]
        if path / SINGLE in present
        else [p for p in present if p.suffix.lower() == ".safetensors"]
    )
    if not files:
        raise NotFoundError(
            f"{printable(path)} holds no .safetensors file. Pass other checkpoints as a state dict."
        )
    return files


def open_checkpoint(
    path: Path, first_shard: int, stack: ExitStack
) -> tuple[dict[int, File], dict[str, Piece]]:
    """The files of a checkpoint, numbered from ``first_shard``, and where each tensor lies in them."""
    with os_errors("read", path):
        paths = _files_of(path)
    files = dict(enumerate(open_paths(paths, list(map(str, paths)), stack), first_shard))
    pieces: dict[str, Piece] = {}
    for shard, file in files.items():
        for key, piece in _read_header(file, shard).items():
            if pieces.setdefault(key, piece) is not piece:
                raise WeightsError(
                    f"Several files in {printable(path)} hold {key!r}. Pass the one that you mean."
                )
    return files, pieces


def _read_header(file: File, shard: int) -> dict[str, Piece]:
    name = printable(file.name)
    length = int.from_bytes(file.read(0, 8), "little")
    if length > shards.HEADER_LIMIT or file.read(8, 1) != b"{":
        other = "is not a safetensors file. Pass other checkpoints as a state dict."
        raise FormatError(f"{name} {impostor(file) or other}")
    try:
        header = shards.decode_header(file.read(8, length))
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None
    pieces = {}
    for key, entry in header.items():
        start, stop = entry.data_offsets
        dtype = _DTYPE_OF_CODE.get(entry.dtype, entry.dtype)
        piece = pieces[key] = Piece(shard, 8 + length + start, key, shards.UNCHECKED, dtype, entry.shape)
        if 8 + length + stop > file.size or (dtype in DTYPES and nbytes(piece) != stop - start):
            raise FormatError(
                f"{name} is cut short or damaged at the tensor {key!r}. Copy or download it again."
            )
    return pieces


def keys_for(names: Collection[str], offers: Collection[str]) -> dict[str, str]:
    """A wrapper or a task head puts a prefix before a model's names, which its checkpoint lacks."""
    prefixes = {""}
    for name in names:
        prefixes.update(name[: i + 1] for i, c in enumerate(name) if c == "." and name[i + 1 :] in offers)
    exact = {name: name for name in names if name in offers}
    if exact or len(prefixes) > 16:
        return exact
    options = [
        {n: n.removeprefix(p) for n in names if n.startswith(p) and n.removeprefix(p) in offers}
        for p in prefixes
    ]
    options.sort(key=len, reverse=True)
    return options[0] if len(options) == 1 or len(options[0]) > len(options[1]) else {}


class Match(Struct, frozen=True):
    """A piece of a storage, and the checkpoint's keys for it: several if the weight is tied."""

    named: Named
    piece: Piece
    keys: list[str]


def match(
    views: Sequence[Named], required: Collection[int], offers: Mapping[str, Offer], keys: Mapping[str, str]
) -> dict[int, list[Match]]:
    """Which keys fill which storage. Every storage in ``required`` must be filled, and others may be."""
    matches: dict[int, list[Match]] = {}
    problems = {}
    for storage, group in by_storage(views).items():
        offered = [named for named in group if named.name in keys]
        if not offered and storage not in required:
            continue
        for name, _, view in offered:
            found, expected = offers[keys[name]], Offer(view.dtype, view.sizes)
            if found != expected:
                problems[name] = (
                    f"expected {view.dtype} {list(view.sizes)}, found {found.dtype} {list(found.sizes)}"
                )
        cover = Cover(offered)
        problems.update({n.name: "missing" for n in group if n.name not in keys and not cover.holds(n.view)})
        tied: dict[object, list[str]] = {}
        for named in offered:
            tied.setdefault(elements(named.view), []).append(keys[named.name])
        matches[storage] = [Match(named, piece, tied[elements(named.view)]) for named, piece in cover.chosen]
    if problems:
        unused = sorted(set(offers).difference(keys.values()))
        hint = f"\nNames in weights= that the program lacks include {unused[:5]}." if unused else ""
        raise WeightsError(
            f"weights= does not fit the program:{bullets(f'{n}: {p}' for n, p in problems.items())}{hint}"
        )
    return matches
