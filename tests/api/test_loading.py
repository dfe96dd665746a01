"""The arguments of the loaders and of save, and what people really pass for them."""

import copy
import gc
import io
import os
import pickle
import shutil
import threading
import weakref
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import loader
from loader.format import limits, shards
from tests.support.editing import edit, members, write_zip
from tests.support.oracle import (
    FIXTURES,
    SECOND,
    SECOND_TYPE,
    assert_same,
    both,
    export,
    python,
)

X = torch.randn(3, 4)
PRESENT = 1 if SECOND_TYPE == "sim" else torch.cuda.device_count()


def assert_loads(source, program, **options):
    assert_same(loader.load_module(source, **options)(X), program.module()(X), exact=True)


@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        *[
            (None, "cpu"),
            ("CPU", "cpu"),
            ("cpu:0", "cpu"),
            (SECOND_TYPE, SECOND),
            (torch.device(SECOND_TYPE, 0), SECOND),
            ("meta", "meta"),
        ],
        *[
            ({"cpu": SECOND_TYPE}, SECOND),
            ({torch.device("cpu"): torch.device("meta")}, "meta"),
            ({"cuda:3": "cuda:9"}, "cpu"),
        ],
    ],
)
def test_forms_of_map_location(map_location, device, small, saved):
    program = loader.load(saved(small), map_location)
    tensors = [
        *program.state_dict.values(),
        *program.example_inputs[0],
        *(n.meta["val"] for n in list(program.graph.nodes)[:-1]),
    ]
    assert {str(tensor.device) for tensor in tensors} == {device}


def test_auto_and_an_index_mean_the_accelerator(small, saved):
    path = saved(small)
    assert (
        next(loader.load(path, "auto").parameters()).device == next(loader.load(path, 0).parameters()).device
    )
    code = "import sys, loader; print(next(loader.load(sys.argv[1], 'auto').parameters()).device.type)"
    assert python(code, path) == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("map_location", "message"),
    [
        *[
            ("cdua", "'cdua' is not a device"),
            ({"gpu": "cpu"}, "'gpu' is not a device"),
            ("cuda:300", "not a device"),
        ],
        *[
            (lambda storage, _: storage, 'write "cpu"'),
            (["cpu"], "got list"),
            ("cuda:99", "would be loaded on cuda:99"),
            (f"{SECOND_TYPE}:{PRESENT + 4}", f"only {PRESENT} {SECOND_TYPE.upper()}"),
        ],
    ],
)
def test_a_bad_map_location_is_refused_before_weights_are_read(map_location, message, small, saved):
    next((path := saved(small)).glob("weights-*")).unlink()
    with pytest.raises(loader.LoaderError, match=message):
        loader.load(path, map_location)
    assert loader.load_module(path, "meta")(X.to("meta")).shape == (3, 4)


@pytest.mark.parametrize("load", [loader.load, loader.load_module])
def test_extra_files_come_back_in_their_types(load, small, saved, tmp_path):
    files = {"vocab.txt": "é", "../odd\\name": b"\xff\x00", "raw": b"abc", "bytes.json": "", "empty": b""}
    path = saved(small, extra_files=files, metadata={"b": "2", "a": "1"})
    loader.convert(path, tmp_path / "converted.zip")
    for source in (path, tmp_path / "converted.zip"):
        load(source, extra_files=(found := {"raw": ""}))
        assert found == files
    assert loader.inspect(path).extra_files == list(files)
    assert loader.inspect(path).metadata == {"a": "1", "b": "2"}


def test_extra_files_without_recorded_types_come_back_as_they_did(small, saved):
    path = saved(small, extra_files={"text": "é", "binary": b"\xff\x00", "raw": b"abc"})
    files = members(path / "graph.zip")
    del files["extra/bytes.json"]
    write_zip(path / "graph.zip", files)
    loader.load(path, extra_files=(found := {"raw": b""}))
    assert found == {"text": "é", "binary": b"\xff\x00", "raw": b"abc"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"program": nn.Linear(1, 1)}, "got Linear. Export it first"),
        ({"program": {}}, "is empty"),
        ({"examples": (torch.zeros(2, 4),)}, "assign program.example_inputs"),
        ({"path": "model.PT2"}, "would misread"),
        ({"path": io.StringIO()}, "text mode"),
        ({"metadata": {"epoch": {3}}}, "'epoch'.* a set"),
        ({"max_shard_size": "big"}, "not a shard size"),
    ],
)
def test_bad_arguments_to_save(options, message, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(loader.UsageError, match=message):
        loader.save(**{"program": small, "path": "model"} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: None, "does not exist"),
        (lambda p: p.mkdir(), "has no graph.zip"),
        (lambda p: p.touch(), "is empty"),
        (lambda p: torch.save({"a": X}, p), "torch.save checkpoint"),
        (lambda p: torch.save({"a": X}, p, _use_new_zipfile_serialization=False), "is a pickle"),
        (
            lambda p: write_zip(p, {"m/data.pkl": "", "m/constants.pkl": "", "m/code/__torch__.py": ""}),
            "is TorchScript",
        ),
        (lambda p: safetensors.torch.save_file({"a": X}, p), "bare safetensors"),
        (lambda p: write_zip(p, {"photo.jpg": ""}), "it holds photo.jpg"),
        (
            lambda p: write_zip(p, {"serialized_exported_program.json": '{"schema_version": {"major": 7}}'}),
            "schema 7.*2.7 or newer",
        ),
    ],
)
def test_a_file_of_another_kind_is_named(write, message, tmp_path):
    write(tmp_path / "thing")
    with pytest.raises(loader.LoaderError, match=message):
        loader.load(tmp_path / "thing")


def test_a_zip_unzips_to_the_folder_and_a_file_object_is_that_zip(small, saved):
    folder, single, stream = (
        saved(small, max_shard_size=70),
        saved(small, "model.ZIP", max_shard_size=70),
        io.BytesIO(),
    )
    loader.save(small, stream, max_shard_size=70)
    assert members(single) == {path.name: path.read_bytes() for path in folder.iterdir()}
    assert len(members(single)) == 3
    assert stream.getvalue() == single.read_bytes()
    assert zipfile.ZipFile(single).testzip() is None


def test_pipes(small):
    reader, writer = (os.fdopen(end, mode) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True))
    thread = threading.Thread(target=lambda: (loader.save(small, writer), writer.close()))
    thread.start()
    with reader:
        assert_loads(reader, small)
    thread.join()


def test_as_people_pass_it_on(small, saved, tmp_path, monkeypatch):
    folder = saved(small, "modèle 模型")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    finder = {
        f"{top}/{dot}{name}": data
        for name, data in files.items()
        for top, dot in (("m", ""), ("__MACOSX/m", "._"))
    }
    write_zip(tmp_path / "finder.zip", finder | {"m/.DS_Store": "x", "m/": ""}, zipfile.ZIP_DEFLATED)
    write_zip(tmp_path / "explorer.bin", {f"a\\b\\{name}": data for name, data in files.items()})
    (tmp_path / "links").mkdir()
    for name in files:
        (tmp_path / "links" / name).symlink_to(folder / name)
    shutil.copytree(folder, tmp_path / "home")
    (tmp_path / "home").chmod(0o555)
    monkeypatch.setenv("HOME", str(tmp_path))
    others = [tmp_path / name for name in ("finder.zip", "explorer.bin", "links", "links/graph.zip")]
    for source in (folder, folder / "graph.zip", folder.as_uri(), "~/home", *others):
        for mmap in (False, True):
            assert_loads(source, small, mmap=mmap)


def test_the_same_bytes_in_another_process_and_folder(tmp_path):
    source = """
import sys, torch, loader
class Model(torch.nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))
torch.manual_seed(0)
call = {"args": (torch.ones(3, 2),), "dynamic_shapes": ({0: torch.export.Dim("n")},)}
loader.save({str(s): torch.export.export(Model(2, 2), **call, strict=s) for s in (False, True)}, sys.argv[1])
"""
    for name in ("alice", "bob"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(source)
        python(
            "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')",
            tmp_path / name / "m.zip",
            tmp_path / name / "train.py",
        )
    data = (tmp_path / "alice" / "m.zip").read_bytes()
    assert data == (tmp_path / "bob" / "m.zip").read_bytes()
    assert b"train.py" in data and b'"/' not in data and b"site-packages" not in data


def test_loaded_weights_are_owned_unless_mapped(small, saved):
    path = saved(small)
    owned, mapped = loader.load_module(path), loader.load_module(path, mmap=True)
    shard = next(path.glob("weights-*"))
    with shard.open("r+b") as file:
        file.seek(-96, os.SEEK_END)
        file.write(bytes(96))
    assert_same(owned(X), small.module()(X))
    assert not mapped(X).any()


def test_loading_inside_other_modes_gives_ordinary_tensors(small, saved):
    path = saved(small)
    with torch.inference_mode(), torch.device("meta"):
        module = loader.load_module(path)
    module(X).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def test_progress_counts_up_to_the_total(saved):
    calls = []
    path = saved(
        export(lambda s, x: x + s.buffer.sum(), X, buffer=torch.ones(6_000_000)),
        progress=lambda *c: calls.append(c),
    )
    assert calls[-1] == (24_000_048, 24_000_048)
    calls.clear()
    loader.load_module(path, progress=lambda *c: calls.append(c))
    assert len(calls) > 2 and calls == sorted(calls) and calls[-1] == (24_000_000, 24_000_000)


def test_several_programs_share_weights_and_name_reads_only_its_own(saved):
    counter, big = torch.zeros(4), torch.ones(1000)
    write = export(lambda s, x: s.buffer.add_(1) + x + s.buffer_big[0], X, buffer=counter, buffer_big=big)
    path = saved(
        {"write": write, "read": export(lambda s, x: s.buffer + x, X, buffer=counter)}, max_shard_size=100
    )
    programs = loader.load_all(path)
    programs["write"].module()(X)
    assert_same(programs["read"].module()(X), X + 1)
    with pytest.raises(loader.UsageError, match=r"several programs.*\['write', 'read'\]"):
        loader.load(path)
    loader.convert(path, path.with_name("both.pt2"))
    assert_same(loader.load_module(path.with_name("both.pt2"), name="read")(X), X)
    max(path.glob("weights-*"), key=lambda shard: shard.stat().st_size).unlink()
    assert_same(loader.load_module(path, name="read")(X), X)


def test_unchanged_shards_keep_their_names(small, saved):
    before = {path.name for path in saved(small, max_shard_size=64).iterdir()}
    small.state_dict["net.2.bias"].data.add_(1)
    after = {path.name for path in saved(small, max_shard_size=64).iterdir()}
    assert len(before - after) == len(after - before) == 1


def test_verify_notices_a_header_that_tells_other_tools_something_else(small, saved):
    edit(path := saved(small), lambda data: data["storages"][0][2][0].__setitem__(2, "renamed"))
    with pytest.raises(loader.FormatError, match="disagrees with the tensor table"):
        loader.verify(path)


@pytest.mark.parametrize(
    "how", [loader.load, loader.load_module, lambda path: loader.move(loader.load(path), "cpu")]
)
def test_weights_are_freed_at_once_without_the_collector(how, small, saved):
    path = saved(small)
    gc.disable()
    try:
        storage = weakref.ref(next(how(path).parameters()).untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


def test_extreme_numbers(saved):
    function = lambda s, x: (x * (x.shape[0] * 1e-300), x + 5e-324, x.long() + (2**63 - 1), 10**30)
    module = export(function, X.double(), dynamic=({0: torch.export.Dim.AUTO},))
    for loaded in both(saved(module)):
        assert_same(loaded(X.double()), function(None, X.double()), exact=True)


def test_a_pt2_with_more_weights_than_descriptors(tmp_path):
    pytest.importorskip("resource")
    tables = nn.ParameterList(torch.rand(2, 3).t() for _ in range(100))
    torch.export.save(export(lambda s, x: x + s.tables[0].sum(), X, tables=tables), tmp_path / "plain.pt2")
    write_zip(tmp_path / "model.pt2", members(tmp_path / "plain.pt2"), zipfile.ZIP_DEFLATED)
    code = """
import resource, sys, torch, loader
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
for name in ("plain", "model"):
    loader.convert(f"{sys.argv[1]}/{name}.pt2", f"{sys.argv[1]}/{name}")
    torch.save(loader.load_module(f"{sys.argv[1]}/{name}.pt2", mmap=True).state_dict(), f"{sys.argv[1]}/{name}.pt")
"""
    python(code, tmp_path)
    for name in ("plain", "model"):
        assert_same(list(torch.load(tmp_path / f"{name}.pt").values()), list(tables), exact=True)
        assert_same(list(loader.load(tmp_path / name).state_dict.values()), list(tables), exact=True)


def test_more_mapped_shards_than_descriptors(saved, tmp_path):
    pytest.importorskip("resource")
    tables = nn.ParameterList(torch.rand(16) for _ in range(150))
    path = saved(export(lambda s, x: x + s.tables[0].sum(), X, tables=tables), max_shard_size=64)
    code = """
import pathlib, resource, sys, torch, loader
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
mapped = lambda: pathlib.Path("/proc/self/maps").read_text().count(sys.argv[1])
for load in (loader.load, loader.load_module):
    weights = [weight.detach() for weight in load(sys.argv[1], mmap=True).parameters()]
    torch.save([weight.clone() for weight in weights], sys.argv[2])
    assert sys.platform != "linux" or mapped() == 150
    del weights
    assert sys.platform != "linux" or mapped() == 0
"""
    python(code, path, tmp_path / "weights.pt")
    assert_same(torch.load(tmp_path / "weights.pt"), list(tables), exact=True)


def test_half_a_million_extra_files_do_not_replace_an_artifact(small, saved):
    path = saved(small)
    with pytest.raises(loader.UnsupportedError, match="join some extra files.* past the limit of 500,000"):
        loader.save(small, path, extra_files=dict.fromkeys(map(str, range(500_001)), ""))
    assert_loads(path, small)


@pytest.mark.parametrize(
    ("module", "limit", "values", "options"),
    [
        (limits, "ZIP_MEMBERS", range(4, 9), {"extra_files": {"a": "", "b": b""}}),
        (limits, "ZIP_MEMBERS", range(11, 16), {"max_shard_size": 1}),
        (limits, "JSON_BYTES", range(2000, 5000, 100), {"max_shard_size": 1}),
        (
            limits,
            "JSON_BYTES",
            range(10_000, 12_000, 100),
            {"max_shard_size": 1, "metadata": {"a": "b" * 10_000}},
        ),
        (limits, "EXTRA_FILE_BYTES", range(2, 6), {"extra_files": {"a": "éé"}}),
        (shards, "HEADER_LIMIT", range(500, 1500, 100), {}),
    ],
)
def test_whatever_save_writes_loads(module, limit, values, options, saved, monkeypatch):
    program = export(
        lambda s, x: x + s.tables[0], X, tables=nn.ParameterList(torch.rand(4) for _ in range(12))
    )
    outcomes = set()
    for value in values:
        before = (path := saved(program, "model.zip")).read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(module, limit, value)
            try:
                loader.save(program, path, **options)
            except loader.UnsupportedError:
                assert path.read_bytes() == before
                outcomes.add("refused")
            else:
                assert_loads(path, program, extra_files={})
                outcomes.add("saved")
    assert outcomes == {"refused", "saved"}


@pytest.mark.parametrize("target", ["out", "out.pt2"])
def test_convert_refuses_a_map_that_matches_nothing(target, small, saved, tmp_path):
    path = saved(small)
    with pytest.raises(loader.UsageError, match="moves cuda:1, but .* uses only cpu.*Name a device"):
        loader.convert(path, tmp_path / target, {"cuda:1": "cpu"})
    assert not list(tmp_path.iterdir())
    assert_loads(path, small, map_location={"cuda": "cpu"})
    loader.convert(
        FIXTURES / "format-1" / "cuda-transformer", tmp_path / target, {"cuda": "cpu", "mps": "cpu"}
    )
    assert loader.inspect(tmp_path / target).programs["model"].devices == ["cpu"]


def test_only_the_chosen_program_needs_its_device(small, saved, tmp_path):
    other = loader.move(export(lambda s, x: x + s.buffer, X, buffer=torch.ones(4)), SECOND)
    loader.convert(saved({"cpu": small, "gpu": other}), path := tmp_path / "both", {SECOND_TYPE: "cuda:77"})
    with pytest.raises(loader.DeviceUnavailableError, match="cuda:77"):
        loader.load(path, name="gpu")
    module = loader.load_module(path, name="cpu")
    copies = [pickle.loads(pickle.dumps(module)), copy.deepcopy(module).to(SECOND).to("cpu")]
    for loaded in (*both(path, name="cpu"), loader.load_all(path, name="cpu")["cpu"].module(), *copies):
        assert_same(loaded(X), small.module()(X))


@pytest.mark.parametrize("block", [0, 1, 2])
def test_damage_shows_in_any_block_of_a_large_member_of_a_pt2(block, tmp_path):
    weight, path = torch.arange(2**21 + 9, dtype=torch.int32), tmp_path / "model.pt2"
    torch.export.save(export(lambda s, x: x + s.buffer[0], X, buffer=weight), path)
    assert torch.equal(loader.load_module(path).buffer, weight)
    content = bytearray(path.read_bytes())
    content[content.index(weight[block * 2**20 :][:8].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(loader.FormatError, match="fails its checksum"):
        loader.load_module(path)


def test_what_is_no_program_gets_its_remedy(small, saved):
    module = loader.load_module(saved(small))
    for given, message in ((module, r"its to\(\)"), ({"w": torch.ones(1)}, "state dict")):
        with pytest.raises(loader.UsageError, match=message):
            loader.move(given, "cpu")
