"""``device_map`` and ``max_memory`` on each way in, and their errors."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from typer.testing import CliRunner

import loader
from loader.cli.commands import app
from tests.support.oracle import SECOND, T4, Function, assert_same, both, needs_simulator, on_cuda, to
from tests.support.servers import serve_folder

X = torch.randn(3, 8)
LAYER = 8 * 8 * 4


def stack(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in zip((8, *widths), widths, strict=False)))


def exported(module):
    return torch.export.export(module, (X,))


def devices(module):
    return [str(tensor.device) for tensor in module.state_dict().values()]


def without_weights(path):
    for shard in path.glob("*.safetensors"):
        shard.unlink()
    return path


def cli(*args, code=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


def rehearsed(path, *options):
    return cli("inspect", path, "--device-map", "auto", *options, "--json")["relocation"]


def test_the_longest_prefix_wins_and_map_location_takes_the_rest(saved):
    module = nn.Sequential(stack(8, 8), *stack(*[8] * 10))
    path, placement = saved(exported(module)), {"0": "cpu", "0.1": SECOND, "1": "cpu"}
    for options in (
        {"device_map": placement | {"": SECOND}},
        {"device_map": placement, "map_location": SECOND},
    ):
        for loaded in both(path, **options):
            assert devices(loaded) == ["cpu", SECOND, "cpu", *[SECOND] * 9]
            assert_same(loaded(X), module(X))


@pytest.mark.parametrize(
    ("widths", "layers", "expected"),
    [
        ((8, 8, 8, 8, 8), (2, 2), "0011c"),
        # A small layer is not sent back to a device that is full.
        ((8, 8, 8, 1), (2.5, 0), "00cc"),
        # Layers that fit no accelerator do not push the last one off.
        ((8, 64, 8, 8), (2, 2), "0cc0"),
        # Nor do layers that fit only the second leave the first idle.
        ((32, 8, 8), (1, 8), "110"),
    ],
)
def test_auto_fills_the_accelerators_in_order(widths, layers, expected, saved):
    module = stack(*widths)
    limits = f"cuda:1={int(layers[1] * LAYER)},cuda:0={int(layers[0] * LAYER)}"
    found = rehearsed(without_weights(saved(exported(module))), "--max-memory", limits)
    names = [{"c": "cpu"}.get(letter, f"cuda:{letter}") for letter in expected]
    assert [found["placement"].get(str(i), found["placement"][""]) for i in range(len(widths))] == names
    sizes = [layer.weight.nbytes for layer in module]
    assert found["memory"] == {d: sum(s for s, n in zip(sizes, names, strict=True) if n == d) for d in names}


def test_auto_splits_weights_that_one_module_holds(saved):
    def function(s, x):
        for weight in s.weights:
            x = x @ weight
        return x

    module = Function(function, weights=nn.ParameterList(torch.randn(8, 8) for _ in range(3)))
    for loaded in both(saved(exported(module)), device_map="auto", max_memory={SECOND: 2 * LAYER}):
        assert devices(loaded) == [SECOND, SECOND, "cpu"]
        assert_same(loaded(X), module(X))


def test_auto_keeps_tied_modules_together_and_counts_copies(saved):
    module = stack(8, 8, 8)
    module[2].weight = module[0].weight
    found = rehearsed(saved(exported(module)), "--max-memory", f"cuda:0={LAYER}")
    assert found["placement"] == {"": "cuda:0", "1": "cpu"} and found["memory"] == {
        "cuda:0": LAYER,
        "cpu": LAYER,
    }

    def function(s, x):
        for layer in s.layers:
            x = layer(x, s.buffer)
        return x

    layer = lambda: Function(lambda s, x, table: s.linear(x) @ table, linear=stack(8))
    module = Function(function, layers=nn.ModuleList(layer() for _ in range(6)), buffer=torch.randn(8, 8))
    found = rehearsed(saved(exported(module)), "--max-memory", f"cuda:0={3 * LAYER},cuda:1={3 * LAYER}")
    assert max(found["memory"]["cuda:0"], found["memory"]["cuda:1"]) == 3 * LAYER
    assert sum(found["memory"].values()) == (6 + 3) * LAYER


def test_auto_goes_by_the_new_dtype(saved):
    module = stack(8, 8, 8, 8)
    options = {"device_map": "auto", "max_memory": {SECOND: LAYER}}
    for loaded in both(saved(exported(module)), dtype="bfloat16", **options):
        assert devices(loaded) == [SECOND, SECOND, "cpu", "cpu"]
        assert_same(
            loaded(X.bfloat16()), copy.deepcopy(module).bfloat16()(X.bfloat16()), atol=0.02, rtol=0.02
        )
    # Once a part is on the CPU, "auto" means float32 for all, and less fits.
    path = saved(torch.export.export(copy.deepcopy(module).half(), (X.half(),)))
    loaded = loader.load_module(path, dtype="auto", **options)
    assert devices(loaded) == [SECOND, "cpu", "cpu", "cpu"]
    assert_same(loaded(X), module(X), atol=0.01, rtol=0.01)


@needs_simulator
def test_auto_leaves_room_to_compute_by_default(saved, monkeypatch):
    torch.cuda.empty_cache()
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 * LAYER, 2**30))
    assert devices(loader.load_module(saved(exported(stack(8, 8, 8))), device_map="auto")) == [
        SECOND,
        T4,
        "cpu",
    ]


def test_every_source_and_weights(saved, tmp_path):
    module, tuned = stack(8, 8), nn.Sequential(*reversed(stack(8, 8)))
    path, placement = saved(exported(module)), {"1": SECOND}
    torch.export.save(exported(module), tmp_path / "model.pt2")
    safetensors.torch.save_file(tuned.state_dict(), tmp_path / "tuned.safetensors")
    empty = saved(torch.export.export(stack(8, 8).to("meta"), (X.to("meta"),)))
    with serve_folder(path.parent) as server:
        for source, options, expected in [
            (tmp_path / "model.pt2", {}, module),
            (f"{server.url}/model", {}, module),
            (path, {"mmap": True}, module),
            (path, {"weights": tuned.state_dict()}, tuned),
            (empty, {"weights": tmp_path / "tuned.safetensors", "map_location": "cpu"}, tuned),
        ]:
            for loaded in both(source, device_map=placement, **options):
                assert devices(loaded) == ["cpu", SECOND]
                assert_same(loaded(X), expected(X))


def test_move_and_convert(saved, tmp_path):
    module, placement = stack(8, 8), {"1": SECOND}
    module[1].weight = module[0].weight
    moved = loader.move(exported(module), device_map={"0": "cpu", "": SECOND})
    assert_same(moved.module()(to(X, SECOND)), module(X), device=SECOND)
    assert_same(loader.load_module(saved(moved), "cpu")(X), module(X))
    module = stack(8, 8)
    loader.convert(saved(exported(module)), tmp_path / "placed", device_map=placement)
    assert loader.inspect(tmp_path / "placed").format == 1
    for map_location, expected in ((None, ["cpu", SECOND]), ("cpu", ["cpu", "cpu"])):
        for loaded in both(tmp_path / "placed", map_location):
            assert devices(loaded) == expected
            assert_same(loaded(X), module(X))
    assert devices(loader.load_module(tmp_path / "placed", device_map={"0": SECOND, "": "cpu"})) == [
        SECOND,
        "cpu",
    ]


def test_programs_share_their_state_across_devices(saved):
    count = Function(lambda s, x: s.buffer.add_(x), buffer=torch.zeros(3, 8))
    read = Function(lambda s, x, total: x + total)
    write = Function(lambda s, x: s.count(x) + 0, count=count, read=read)
    look = Function(lambda s, x: s.read(x, s.count.buffer), count=count, read=read)
    path = saved({"write": exported(write), "look": exported(look)})
    programs = loader.load_all(path, device_map={"count": SECOND})
    module = loader.load_module(path, device_map={"count": SECOND})
    for write, look in [[program.module() for program in programs.values()], (module.write, module.look)]:
        for calls in (1, 2):
            write(X)
            assert_same(look(X), X * (calls + 1))


@pytest.mark.gpu
def test_the_variant_is_that_of_the_first_device(saved):
    module = Function(lambda s, x: s.net(x) * (2 if x.is_cuda else 1), net=stack(8, 8))
    path = saved([exported(module), torch.export.export(on_cuda(module), (X.cuda(),))])
    for placement, factor in (({"": "cpu"}, 1), ({"": "cpu", "net.0": 0}, 2), ("auto", 2)):
        assert_same(loader.load_module(path, device_map=placement)(X), module(X) * factor)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_map": {"nett": "cpu"}}, loader.UsageError, r"nett \(did you mean net\?\)"),
        ({"device_map": {"1": "cpu"}}, loader.UsageError, r"1 \(did you mean net.1\?\)"),
        ({"device_map": {1: "cpu"}}, loader.UsageError, "module paths"),
        ({"device_map": {"net": "disk"}}, loader.UsageError, "not swapped"),
        ({"device_map": {"net": None}}, loader.UsageError, "device_map= takes devices"),
        ({"device_map": {"net.0": "meta"}}, loader.UsageError, "no values to pass"),
        ({"device_map": "balanced"}, loader.UsageError, "even out"),
        ({"device_map": {"net": "cuda:9"}}, loader.DeviceUnavailableError, "Change device_map"),
        ({"max_memory": {"cpu": 1}}, loader.UsageError, 'needs a device_map="auto"'),
        ({"device_map": "auto", "max_memory": "1GB"}, loader.UsageError, "takes a dict"),
        ({"device_map": "auto", "max_memory": {"cpu": "much"}}, loader.UsageError, "no size"),
        (
            {"device_map": "auto", "max_memory": {"cuda:9": 1}},
            loader.DeviceUnavailableError,
            "Change max_memory",
        ),
        (
            {"device_map": "auto", "max_memory": {SECOND: 300, "cpu": 9}},
            loader.DeviceUnavailableError,
            "do not fit",
        ),
        (
            {"device_map": SECOND, "max_memory": {SECOND: 300}},
            loader.DeviceUnavailableError,
            "would hold 512 bytes",
        ),
    ],
)
def test_errors_come_before_any_weight_is_read(options, error, message, saved):
    path = without_weights(saved(exported(Function(lambda s, x: s.net(x), net=stack(8, 8)))))
    with pytest.raises(error, match=message):
        loader.load_module(path, **options)


def test_an_obstacle_is_only_one_on_the_device_that_has_it(saved):
    wide = Function(lambda s, x: x.double().sin().float())
    path = saved(exported(Function(lambda s, x: s.net(s.wide(x)), net=stack(8), wide=wide)))
    assert not cli("inspect", path, "--device-map", "net=mps", "--json")["relocation"]["obstacles"]
    assert "mps has no float64" in cli("inspect", path, "--device-map", "wide=mps", code=1)


def test_a_full_device_advises_a_placement(saved, monkeypatch):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    path = saved(exported(stack(8)))
    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(loader.DeviceUnavailableError, match='(?s)no room.*device_map="auto"'):
        loader.load_module(path)
    with pytest.raises(loader.DeviceUnavailableError, match="(?s)no room.*max_memory"):
        loader.load_module(path, device_map="cpu")
    assert "--device-map auto" in cli("run", path, code=1)


def test_the_commands(saved, tmp_path):
    module = stack(8, 8)
    path, auto = (
        saved(exported(module)),
        ("--device-map", "auto", "--max-memory", f"{SECOND}={LAYER},cpu=1KiB"),
    )
    for options in (auto, ("--device-map", f"0={SECOND}", "--device-map", "cpu")):
        cli("run", path, *options, "--output", tmp_path / "out.safetensors")
        assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors")["output"], module(X))
    cli("convert", path, tmp_path / "placed", *auto)
    assert devices(loader.load_module(tmp_path / "placed")) == [SECOND, "cpu"]
    assert all(part in cli("inspect", path, *auto) for part in ("Placement", "(the rest)", "256 bytes"))
    assert "--max-memory" in cli("inspect", path, "--device-map", "auto", "--max-memory", "cpu=1", code=1)
    assert "pairs such as" in cli("run", path, "--device-map", "auto", "--max-memory", "1GB", code=2)
