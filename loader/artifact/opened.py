"""An artifact whose records have been read and audited, and whose weights have not."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from loader.errors import FormatError, NotFoundError, Option, UnsupportedError, UsageError, printable
from loader.format import codec, limits, shards
from loader.records import Contents, Manifest, Piece
from loader.storage import foreign
from loader.storage.files import File
from loader.storage.zips import ZipReader
from loader.terminal import Progress
from loader.weights.jobs import Sink, reading

BINARY_EXTRAS = "extra/bytes.json"
"""The member of a graph archive that lists the positions of the extra files that were saved as bytes."""


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Put the file's name on errors from code that knows only records."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        if printable(label) in str(error):
            raise
        raise type(error)(f"{printable(label)}: ", *error.args) from error.__cause__


class Pickle(Struct, frozen=True):
    """A member of a .pt2 that torch.save wrote: example inputs, one weight, or (without a name) a dict."""

    program: str
    file: File
    crc: int
    role: str
    name: str | None = None

    def check(self) -> None:
        # torch reads it again, and those must be the bytes that were checked.
        self.file.prefetch([(0, self.file.size)])
        piece = Piece(0, 0, self.name or self.role, f"{shards.CRC}{self.crc}", "uint8", (self.file.size,))
        with reading([(0, piece)], {0: self.file}, Sink, None):
            pass


class Artifact(Struct):
    label: str
    kind: str
    manifest: Manifest
    contents: Contents
    open_shards: Callable[[list[int]], list[File]]
    read_extra: Callable[[str], bytes]
    pickles: list[Pickle] = []
    archive: ZipReader | None = None
    """The graph archive, which a .pt2 lacks."""
    close: Callable[[], None] = lambda: None
    """Closes its files early."""

    @property
    def torch_version(self) -> str:
        return self.manifest.producer.get("torch", "of an unknown version")

    @property
    def names(self) -> list[str]:
        """Those of the programs, without their further variants."""
        return [name for name, program in self.contents.programs.items() if program.variant_of is None]

    def choose(self, name: str | None) -> str:
        names = self.names
        if name is None and len(names) == 1:
            return names[0]
        if name is None or name not in names:
            problem = "holds several programs" if name is None else f"has no program {name!r}"
            raise UsageError(
                f"{printable(self.label)} {problem}. Pass ", Option("name"), f" with one of {names}."
            )
        return name

    def extra_files(self) -> dict[str, str | bytes]:
        """Each in the type that it was saved in, which is text unless the archive says otherwise."""
        binary: set[int] = set()
        if self.archive and BINARY_EXTRAS in self.archive.members:
            binary = codec.decode(
                self.archive.read(BINARY_EXTRAS, limits.JSON_BYTES), set[int], BINARY_EXTRAS
            )
        files: dict[str, str | bytes] = {}
        for index, name in enumerate(self.manifest.extra_files):
            files[name] = data = self.read_extra(name)
            if index not in binary:
                # A .pt2 or an artifact of 0.1 records no types, but what is not UTF-8 cannot have been a str.
                with suppress(UnicodeDecodeError):
                    files[name] = data.decode()
        return files

    def files(self, storages: Collection[int]) -> dict[int, File]:
        """Open the shards that hold these storages, and check all that can be checked without reading weights."""
        table = self.contents.storages
        indices = sorted({piece.shard for storage in storages for piece in table[storage].pieces or ()})
        try:
            files = dict(zip(indices, self.open_shards(indices), strict=True))
        except NotFoundError as error:
            raise NotFoundError(
                f"A shard is missing. {error} Copy or download the whole artifact again."
            ) from None
        if remote := [index for index, file in files.items() if file.streams and self.kind == "zip"]:
            from loader.storage.waiting import in_parallel

            in_parallel(
                lambda index: self._check_shard(index, files[index]), remote, files[remote[0]].streams
            )
        for index in sorted(files.keys() - remote):
            self._check_shard(index, files[index])
        return files

    def _check_shard(self, index: int, file: File) -> None:
        shard = self.manifest.shards[index]
        if file.size != shard.nbytes:
            state = "cut short" if file.size < shard.nbytes else "too long"
            fault = f"is {state}: it has {file.size:,} bytes of {shard.nbytes:,}. Copy or download it again."
        elif (
            self.kind != "pt2" and shards.checksum(file.read(0, shard.header_nbytes)) != shard.header_checksum
        ):
            fault = "is damaged: its header fails its checksum. Copy or download it again."
        else:
            return
        with file.suspected():
            raise FormatError(f"{printable(file.name)} {foreign.impostor(file) or fault}")

    def verify(self, progress: Progress) -> None:
        """Read every byte, and check it."""
        storages = self.contents.storages
        files = self.files(range(len(storages)))
        pieces = [(index, piece) for index, storage in enumerate(storages) for piece in storage.pieces or ()]
        with reading(pieces, files, Sink, progress):
            if self.kind != "pt2":
                self._check_headers(files, [piece for _, piece in pieces])
        for name in self.manifest.extra_files:
            self.read_extra(name)
        for pickle in self.pickles:
            pickle.check()

    def _check_headers(self, files: dict[int, File], pieces: list[Piece]) -> None:
        """Other tools go by a shard's header, so it must tell them what the tensor table tells us."""
        expected: dict[int, dict[str, shards.HeaderEntry]] = {index: {} for index in files}
        for piece in pieces:
            start = piece.start - self.manifest.shards[piece.shard].header_nbytes
            expected[piece.shard][piece.key] = shards.header_entry(piece, start)
        for index, file in files.items():
            header = file.read(8, self.manifest.shards[index].header_nbytes - 8)
            if shards.decode_header(header) != expected[index]:
                raise FormatError(
                    f"{printable(file.name)} has a header that disagrees with the tensor table."
                )
