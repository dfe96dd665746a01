"""Open an archive that torch.export.save wrote.

torch 2.7 puts one program at the top of the zip. 2.8 has a folder of named programs, each with its
weights in one pickle. From 2.9 on, each storage is a member of its own, described by a config.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from loader.artifact.opened import Artifact, Pickle, naming
from loader.errors import FormatError, UnsupportedError
from loader.format import codec, limits, shards
from loader.format.dtypes import row_major, span
from loader.format.table import audit_contents
from loader.pt2 import schema
from loader.pt2.programs import malformed, read_program
from loader.pt2.values import Values
from loader.records import (
    Contents,
    Manifest,
    Piece,
    Program,
    Shard,
    State,
    Storage,
    TensorInfo,
    View,
    value_of,
)
from loader.storage.zips import ZipReader

_FLAT_GRAPH = "serialized_exported_program.json"
_FLAT_PICKLES = {"weights": "state_dict", "constants": "constants", "examples": "example_inputs"}
_FOLDERS = {"weights": "weights", "constants": "constants", "examples": "sample_inputs"}
_STATE_KINDS = {"parameter": "parameter", "buffer": "buffer", "constant_tensor": "constant"}
_Declared = dict[str, tuple[str, Any]]
"""The kind and the TensorInfo of each weight that the graph takes."""


def open_pt2(reader: ZipReader) -> Artifact | None:
    """None if the zip is no .pt2."""
    table = _Table()
    archive = _Reader.of(reader, table)
    if archive is None:
        return None
    programs = {name: archive.program(name, member, name) for name, member in archive.graphs().items()}
    return table.artifact(reader.file.name, programs, [archive])


def open_components(label: str, readers: Mapping[str, ZipReader]) -> Artifact:
    """Archives of one program each, as one artifact whose programs have these names."""
    from loader.pt2.repeats import share_repeats

    table, programs, archives = _Table(), {}, []
    for name, reader in readers.items():
        with reader.file.suspected(), naming(reader.file.name):
            archive = _Reader.of(reader, table)
            if archive is None or len(graphs := archive.graphs()) != 1:
                raise FormatError("It is not a .pt2 of one program. Export the model again.")
            [(own_name, member)] = graphs.items()
            programs[name] = archive.program(own_name, member, name)
        archives.append(archive)
    with naming(label):
        artifact = table.artifact(label, programs, archives)
    return replace(artifact, contents=share_repeats(artifact.contents))


class _Table:
    """The weights of one or more archives. Each member that holds one counts as a shard."""

    def __init__(self) -> None:
        self.tensors: dict[tuple[View, bool], int] = {}
        self.storages: list[Storage] = []
        self.shards: list[Shard] = []
        self.zips: list[ZipReader] = []
        """That of each shard."""
        self.pickles: list[Pickle] = []
        self.version = ""

    def artifact(self, label: str, programs: dict[str, Program], archives: Sequence["_Reader"]) -> Artifact:
        contents = Contents(programs, tuple(view for view, _ in self.tensors), tuple(self.storages))
        audit_contents(contents, self.shards)
        extras = {name: read for archive in archives for name, read in archive.extras().items()}
        manifest = Manifest(
            0, {}, {"torch": self.version}, tuple(programs), tuple(self.shards), tuple(extras), {}
        )
        return Artifact(
            label,
            "pt2",
            manifest,
            contents,
            lambda indices: [self.zips[index].open(self.shards[index].name) for index in indices],
            lambda name: extras[name](),
            self.pickles,
        )


class _Reader:
    def __init__(self, reader: ZipReader, root: str, flat: bool, table: _Table) -> None:
        self._zip, self._root, self._flat, self._table = reader, root, flat, table
        self._numbers: dict[str, int] = {}

    @classmethod
    def of(cls, reader: ZipReader, table: _Table) -> "_Reader | None":
        markers = [
            name for name in reader.members if name.rpartition("/")[2] in ("archive_format", _FLAT_GRAPH)
        ]
        if not markers:
            return None
        reader.check_directory()
        marker = min(markers, key=len)
        return cls(reader, marker[: marker.rfind("/") + 1], marker.endswith(_FLAT_GRAPH), table)

    def _under(self, folder: str) -> dict[str, str]:
        prefix = f"{self._root}{folder}/"
        inside = (name for name in self._zip.members if name.startswith(prefix) and not name.endswith("/"))
        return {name.removeprefix(prefix): name for name in inside}

    def graphs(self) -> dict[str, str]:
        """The member that holds each program."""
        found = {
            name.removesuffix(".json"): member
            for name, member in self._under("models").items()
            if name.endswith(".json")
        }
        graphs = {"model": self._root + _FLAT_GRAPH} if self._flat else found
        if not graphs and self._under("data/aotinductor"):
            raise UnsupportedError(
                "It is an AOTInductor package: compiled code for one device, and no graph. "
                "Open it with torch._inductor.aoti_load_package, or save the ExportedProgram that it was made from."
            )
        if not graphs:
            raise FormatError("It is a .pt2 archive that holds no program. Save the program again.")
        order = f"{self._root}byteorder"
        if order in self._zip.members and self._zip.read(order, 100) != b"little":
            raise UnsupportedError(
                "It was written on a big-endian machine. Save it again on a little-endian one."
            )
        return graphs

    def extras(self) -> dict[str, Callable[[], bytes]]:
        members = self._under("extra_files" if self._flat else "extra")
        return {
            name: partial(self._zip.read, member, limits.EXTRA_FILE_BYTES) for name, member in members.items()
        }

    def program(self, name: str, member: str, known_as: str) -> Program:
        """``name`` is what this archive calls it, and ``known_as`` what the artifact does."""
        program, self._table.version, persistent = read_program(
            self._zip.read(member, limits.PT2_JSON_BYTES), member
        )
        declared: _Declared = {}
        for spec, node in zip(program.inputs, program.graph.nodes, strict=False):
            if spec.kind in _STATE_KINDS and isinstance(info := value_of(program, node), TensorInfo):
                kind = _STATE_KINDS[spec.kind] if persistent.get(str(spec.target), True) else "transient"
                declared[str(spec.target)] = kind, info
        state: dict[str, State] = {}
        for role, folder in _FOLDERS.items():
            config = f"{self._root}data/{folder}/{name}_{folder}_config.json"
            if config in self._zip.members:
                state |= self._configured(config, role, declared, known_as)
            else:
                pickled = f"serialized_{_FLAT_PICKLES[role]}.pt" if self._flat else f"data/{folder}/{name}.pt"
                self._note_pickle(known_as, self._root + pickled, role, None)
        # What lies in a pickle is known from the graph alone until the pickle is read.
        with malformed(member):
            for key, (kind, info) in declared.items():
                if key not in state:
                    state[key] = self._state(
                        key, kind, replace(info, strides=row_major(info.sizes), offset=0), None
                    )
        # A config groups tied weights together, while the graph has them in the model's order.
        return replace(program, state=tuple(state[key] for key in {**declared, **state}))

    def _configured(self, config: str, role: str, declared: _Declared, program: str) -> dict[str, State]:
        """The weights that a config lists as members of their own. Those that are pickles are only noted."""
        state = {}
        payloads = codec.decode(self._zip.read(config, limits.JSON_BYTES), schema.Payloads, config)
        for key, payload in payloads.config.items():
            member = f"{self._root}data/{_FOLDERS[role]}/{payload.path_name}"
            if payload.use_pickle or payload.tensor_meta is None:
                self._note_pickle(program, member, role, key)
                continue
            kind = "buffer" if role == "weights" else "constant"
            if payload.is_param:
                kind = "parameter"
            with malformed(config):
                info = Values().describe(payload.tensor_meta)
                kind, traced = declared.get(key, (kind, info))
                state[key] = self._state(key, kind, replace(info, device=traced.device), member)
        return state

    def _note_pickle(self, program: str, member: str, role: str, name: str | None) -> None:
        if name is not None or (member in self._zip.members and self._zip.members[member].file_size):
            self._table.pickles.append(
                Pickle(program, self._zip.open(member), self._zip.members[member].CRC, role, name)
            )

    def _state(self, name: str, kind: Any, info: Any, member: str | None) -> State:
        geometry = (*info.sizes, *info.strides, info.offset)
        if not all(type(number) is int and 0 <= number < 2**63 for number in geometry):
            raise FormatError(f"The weight {name!r} has no fixed shape.")
        # torch writes fake or meta weights as an empty member, and gives unrelated ones the same member.
        if member and not self._zip.info(member).file_size and 0 not in info.sizes:
            member = None
        number = len(self._table.storages)
        if member:
            number = self._numbers.setdefault(member, number)
        view = View(number, info.dtype, info.sizes, info.strides, info.offset, info.requires_grad)
        if number == len(self._table.storages):
            self._table.storages.append(
                self._storage(name, info.device, member) if member else Storage(info.device, span(view)[1])
            )
        return State(
            name, kind, self._table.tensors.setdefault((view, kind == "parameter"), len(self._table.tensors))
        )

    def _storage(self, name: str, device: str, member: str) -> Storage:
        entry = self._zip.info(member)
        self._table.shards.append(Shard(member, entry.file_size))
        self._table.zips.append(self._zip)
        piece = Piece(
            len(self._table.shards) - 1, 0, name, f"{shards.CRC}{entry.CRC}", "uint8", (entry.file_size,)
        )
        return Storage(device, entry.file_size, (piece,))
