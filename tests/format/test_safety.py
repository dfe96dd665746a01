"""A stranger's file: its text stays data, its calls pass an allowlist, and its size has limits."""

import collections
import contextlib
import json
import os
import pickle
import shutil
import sys
import zipfile

import pytest
import torch
from torch import nn

import loader
from tests.support.cases import CASES, Pair
from tests.support.editing import edit, members, places, put, write_zip
from tests.support.oracle import Function, assert_same, both, export

MARK = "LOADER_TEST_RAN"
CODE = f"__import__('os').environ.setdefault('{MARK}', '1')"
PAYLOADS = [
    CODE,
    f'x", {CODE}) or getattr(self, "x',
    f'" + str({CODE}) + "',
    f"' + str({CODE}) + '",
    f'"""\n    {CODE}\n    """',
    f"x={CODE}",
    "__class__.__init__.__globals__",
    "this",
]


@pytest.fixture(autouse=True)
def nothing_runs():
    yield
    assert os.environ.pop(MARK, None) is None
    assert "this" not in sys.modules


def exercise(path, decompose=False):
    """Everything that makes torch generate source. Only loading must fail cleanly; the rest must stay inert."""
    for load in (loader.load_module, loader.load):
        try:
            loaded = load(path)
        except loader.LoaderError:
            return
    steps = [str, lambda p: p.module()(*p.example_inputs[0], **p.example_inputs[1])]
    for step in steps + [lambda p: steps[1](p.run_decompositions({}))] * decompose:
        with contextlib.suppress(Exception):
            step(loaded)


def rich_program():
    def function(self, x, table, *, mode):
        y = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (self.layer(x),))
        return collections.defaultdict(list, out=Pair(y + table["key"] + self.table, mode))

    class Rich(Function):
        def forward(self, x, table, *, mode):
            return function(self, x, table, mode=mode)

    module = Rich(None, layer=nn.Linear(2, 2), table=torch.ones(2))
    args, shapes = (torch.ones(4, 2), {"key": torch.ones(2)}), ({0: torch.export.Dim.AUTO}, {"key": None})
    return torch.export.export(module, args, {"mode": "fast"}, dynamic_shapes=(*shapes, None))


@pytest.mark.parametrize("payload", PAYLOADS)
@pytest.mark.parametrize("show_meta", ["0", "1"])
def test_code_in_any_text_field_stays_inert(payload, show_meta, saved, monkeypatch):
    """Each distinct text is replaced everywhere at once, so that the records stay consistent."""
    path = saved(rich_program())
    monkeypatch.setenv("FX_GRAPH_SHOW_META", show_meta)
    original = members(path / "graph.zip")
    contents = original["contents.json"].decode()
    texts = {value for _, value in places(json.loads(contents)) if isinstance(value, str)}
    assert {"fast", "key", "mode", "layer.weight", "true_graph_0", "list"} <= texts
    for text in sorted(texts):
        write_zip(
            path / "graph.zip",
            original | {"contents.json": contents.replace(json.dumps(text), json.dumps(payload))},
        )
        exercise(path, decompose=text in ("fast", "key", "mode", "layer.weight", "table"))
        assert MARK not in os.environ, text


@pytest.mark.parametrize("payload", PAYLOADS[:4])
def test_code_in_a_pt2_stays_inert(payload, tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(CASES["guarded"]().export(), path)
    original = members(path)
    data = json.loads(next(data for name, data in original.items() if name.endswith("models/model.json")))
    for place in [place for place, value in places(data) if isinstance(value, str)]:
        write_zip(path, original)
        edit(path, lambda data, place=place: put(data, place, payload), "models/model.json")
        exercise(path)
        assert MARK not in os.environ, place


class Payload:
    def __reduce__(self):
        return eval, (CODE,)


def test_pickles_in_a_pt2_are_never_run(small, tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(small, path)
    files = members(path)
    write_zip(
        path,
        {
            name: pickle.dumps(Payload(), 2) if "sample_inputs" in name else data
            for name, data in files.items()
        },
    )
    assert loader.load(path).example_inputs is None
    write_zip(
        path,
        {name: pickle.dumps(Payload(), 2) if "weight_" in name else data for name, data in files.items()},
    )
    edit(
        path,
        lambda data: [entry.update(use_pickle=True) for entry in data["config"].values()],
        "weights_config.json",
    )
    with pytest.raises(loader.UnsupportedError, match="weights_only"):
        loader.load(path)


@pytest.mark.parametrize(
    "name", ["a,b;c(d", "__metadata__", "ünï 名", "it's", "0", "[x]", 'a"b', "a\nb", "a\\", "class", "graph"]
)
def test_any_string_can_name_a_weight(name, saved):
    path = saved(
        export(lambda s, x: s.layer(x) + s.buffer, torch.ones(2), layer=nn.Linear(2, 2), buffer=torch.ones(2))
    )
    expected = loader.load_module(path)(torch.ones(2))
    quoted = json.dumps(name)[1:-1]
    edit(path, lambda data: json.dumps(data).replace('"layer', f'"{quoted}').encode())
    path = saved(loader.load(path)) if name.isprintable() and name not in ('a"b', "a\\", "graph") else path
    module = loader.load_module(path)
    assert list(module.state_dict()) == ["buffer", f"{name}.weight", f"{name}.bias"]
    assert_same(module(torch.ones(2)), expected)
    assert_same(loader.load(path).module()(torch.ones(2)), expected)


@pytest.mark.parametrize("text", ["it's", 'say "hi"', "a\nb\\"])
def test_any_string_can_be_an_input_or_a_key(text, saved):
    args = {text: torch.ones(2)}, text
    path = saved(export(lambda s, table, word: {word: table[word] + 1}, *args))
    assert loader.load(path).example_inputs[0][1] == text
    for loaded in both(path):
        assert loaded(*args)[text].tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="other"):
            loaded(args[0], "other")


REFUSED = """
aten.from_file.default aten.save.default debugprims.load_tensor.default aten._print.default
aten.manual_seed.default aten.record_stream.default profiler._record_function_enter_new.default
_c10d_functional.all_reduce.default inductor._reinterpret_tensor.default
inductor.resize_storage_bytes_.default aten.set_.source_Storage aten.append.t higher_order.call_torchbind
higher_order.flat_apply higher_order.invoke_leaf_function higher_order.inline_asm_elementwise
higher_order.triton_kernel_wrapper_mutation higher_order.executorch_call_delegate higher_order.print
image.write_file.default os.system builtins.eval torch.load operator.attrgetter
load_library.__call__.__call__
""".split()


def test_one_error_lists_every_refused_call(small, saved):
    def add_calls(data):
        nodes = data["programs"]["model"]["graph"][0]
        nodes += [[f"call_{i}", op] for i, op in enumerate(REFUSED[1:])]
        nodes.append(["wrapped", "higher_order.auto_functionalized_v2", [["operator", REFUSED[0]]]])

    edit(path := saved(small), add_calls)
    with pytest.raises(loader.UntrustedError) as error:
        loader.load(path)
    assert all(f"- {op}\n" in str(error.value) for op in REFUSED)
    with pytest.raises(loader.UnsupportedError, match=r"(?s)builtins.eval.*load_library.*os.system"):
        loader.load(path, trusted=REFUSED)


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def program_of(data):
    return data["programs"]["model"]


def with_size(expr):
    return lambda data: program_of(data)["values"].append(["symbolic", "int", expr])


LIMITS = {
    "nodes": (lambda d: program_of(d)["graph"][0].extend([["a", "b"]] * 1_000_001), "number of nodes"),
    "arguments": (
        lambda d: program_of(d)["graph"][0][-1][2].append(nested(40, lambda a: ["items", [a]], 1)),
        "nesting",
    ),
    "json": (
        lambda d: (
            json.dumps(d)
            .replace('"dialect"', '"custom":' + '["items",[' * 99_999 + "]]" * 99_999 + ',"dialect"')
            .encode()
        ),
        "nested",
    ),
    "subgraphs": (
        lambda d: program_of(d)["graph"].__setitem__(
            slice(2, None), [nested(40, lambda g: {"g": [[], None, g]}, {})]
        ),
        "nesting",
    ),
    "terms": (with_size(["Add", [["Add", [1] * 400]] * 400]), "number of terms"),
    "power": (with_size(["Pow", [9, ["Pow", [9, 99]]]]), "number of bits"),
    "symbol": (lambda d: program_of(d)["symbols"].update({"u" + "9" * 30: [None, []]}), "symbol's name"),
    "storage": (lambda d: put(d, ("storages", 0, 1), 2**50), "size of a tensor"),
    "holes": (lambda d: put(d, ("storages", 0, 1), 2**39), "between tensors"),
    "view": (lambda d: put(d, ("tensors", 0, 3), [4, 5]), "outside its storage"),
    "piece": (lambda d: put(d, ("storages", 0, 2, 0, 1), 10**6), "outside its file"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_past_a_limit_the_file_is_refused(name, small, saved):
    change, message = LIMITS[name]
    edit(path := saved(small), change)
    for use in (loader.inspect, loader.load):
        with pytest.raises(loader.FormatError, match=message):
            use(path)


def test_a_zip_bomb_is_refused_unread(small, saved):
    path = saved(small) / "graph.zip"
    write_zip(path, members(path) | {"contents.json": b" " * 100_000_000}, zipfile.ZIP_DEFLATED)
    with pytest.raises(loader.FormatError, match="inflates past the limit"):
        loader.inspect(path)


@pytest.mark.parametrize("name", ["../{}", "/tmp/{}", "sub/{}", "..\\{}", "model.safetensors"])
def test_a_shard_cannot_lie_outside_the_artifact(name, small, saved):
    path = saved(small)
    shard = next(path.glob("weights-*"))
    shutil.copy(shard, path.parent)
    edit(path, lambda manifest: put(manifest, ("shards", 0, 0), name.format(shard.name)), "manifest.json")
    with pytest.raises(loader.FormatError, match="cannot name a shard"):
        loader.load(path)


def test_a_newer_artifact_says_which_release_it_needs(small, saved):
    edit(
        path := saved(small),
        lambda manifest: manifest.update(requires={"zstd": "0.9.0"}, shards=None),
        "manifest.json",
    )
    with pytest.raises(loader.UnsupportedError, match=r"'zstd' \(release 0.9.0\)"):
        loader.load(path)
    edit(
        path,
        lambda manifest: manifest.update(requires={}, format=2, producer={"loader": "2.0"}),
        "manifest.json",
    )
    with pytest.raises(loader.UnsupportedError, match="format 2.*Upgrade loader, from its source, to 2.0"):
        loader.inspect(path)


def test_what_this_torch_lacks_is_named_with_the_version_that_wrote_it(small, saved):
    calls = [
        ["a", "aten.telepathy.default"],
        ["b", "aten.relu.default", ["a"], None, None, [["softly", True]]],
    ]
    edit(path := saved(small), lambda data: program_of(data)["graph"][0].extend(calls))
    edit(path, lambda manifest: manifest["producer"].update(torch="3.1.0"), "manifest.json")
    with pytest.raises(
        loader.UnsupportedError, match=r"(?s)torch 3.1.0.*argument softly of aten.relu.*aten.telepathy"
    ):
        loader.load_module(path)
