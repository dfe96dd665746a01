"""Each way in which swapping device strings goes wrong, against eager PyTorch over three calls."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import loader
from tests.support.cases import CASES, attention
from tests.support.oracle import (
    IRS,
    SECOND,
    SECOND_TYPE,
    Function,
    assert_behaves,
    assert_same,
    both,
    export,
    in_ir,
    ops,
)

aten = torch.ops.aten


@torch.library.custom_op("tests::ramp_on", mutates_args=())
def ramp_on(size: int, where: torch.device) -> torch.Tensor:
    return torch.arange(size, device=where).float()


@ramp_on.register_fake
def _(size, where):
    return torch.empty(size, device=where)


@torch.library.custom_op("tests::only_on_cuda", mutates_args=(), device_types="cuda")
def only_on_cuda(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


only_on_cuda.register_fake(torch.empty_like)


def check(module, args, map_location, saved, irs=IRS, **options):
    """``module`` is its own oracle, on the devices that it names."""
    program = torch.export.export(module, args)
    for ir in irs:
        for loaded in both(saved(in_ir(program, ir)), map_location, trusted=["tests"]):
            assert_behaves(loaded, module, args, device=map_location, **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x: aten.to.device(x, torch.device("cpu"), torch.float64) + x,
        lambda s, x: torch.ops.prims.device_put(x, torch.device("cpu")) + x,
        lambda s, x: torch.ops.tests.ramp_on(4, x.device) + x,
        lambda s, x: aten.arange.default(4, device="cpu") + x,
        lambda s, x: aten.arange.default(4) + x,
        lambda s, x: torch.ones(4, pin_memory=True).to(x.device) + x,
    ],
)
def test_devices_are_found_wherever_they_stand(function, saved):
    program = export(function, torch.randn(4))
    x = torch.randn(4)
    expected = loader.load_module(saved(program), "cpu", trusted="tests")(x)
    if "pin_memory': True" not in str([node.kwargs for node in program.graph.nodes]):
        assert_same(expected, function(None, x))
    for loaded in both(saved(program), SECOND, trusted="tests"):
        assert loaded(x.to(SECOND)).device == torch.device(SECOND)
        assert_same(loaded(x.to(SECOND)), expected, device=SECOND)


def write_to_copy(self, x):
    y = x.to(SECOND)
    y.mul_(2)
    return x + 1


def write_to_source(self, x):
    source = x + 1
    y = source.to(SECOND)
    source.view(-1)[0] = 9
    return y + 1


def write_through_views(self, x):
    y = x.t().to(SECOND).cpu()
    y.unbind(0)[1].zero_()
    return x + y.t()


def write_to_constant(self, x):
    y = self.table.to(SECOND)
    y.add_(1)
    return y + x.to(SECOND)


def write_in_region(self, x):
    y = x.to(SECOND)
    with torch.no_grad():
        y.add_(1)
    return y + x.to(SECOND)


def write_to_buffer(self, x):
    old = self.buffer.to(SECOND)
    self.buffer.add_(1)
    return old * x.to(SECOND)


TRANSFERS = [
    *(
        write_to_copy,
        write_to_source,
        write_through_views,
        write_to_constant,
        write_in_region,
        write_to_buffer,
    ),
    lambda s, x: x.to(SECOND),
    lambda s, x: s.buffer.to(SECOND)[0],
    lambda s, x: ((y := x + 1), y.to(SECOND)),
    lambda s, x: x.type_as(torch.ones(1, device=SECOND)).add_(1) * 2,
    lambda s, x: x[:, :2].to(SECOND).view(-1) + 1,
]


@pytest.mark.parametrize("function", TRANSFERS)
@pytest.mark.parametrize("target", ["cpu", SECOND])
def test_a_transfer_that_copied_still_copies(function, target, saved):
    module = Function(function, table=torch.ones(3, 3), buffer=torch.ones(3, 3))
    check(module, (torch.randn(3, 3),), target, saved, scribble=True)


def test_a_transfer_costs_nothing_where_nobody_could_tell():
    program = export(lambda s, x: (x.to(SECOND) + 1).cpu(), torch.randn(3))
    assert ops(loader.move(program, "cpu")) == ops(program)


@pytest.mark.parametrize("name", ["attention", "regions", "cond", "convolution"])
def test_an_identity_map_leaves_the_graph(name):
    program = CASES[name]().export().run_decompositions({})
    assert loader.move(program, "cpu").graph_module.code == program.graph_module.code


def write_through_view(self, x):
    out = self.conv(x)
    out.view(-1)[::2] = 0
    return out


@pytest.mark.parametrize(
    "function",
    [
        write_through_view,
        lambda s, x: s.conv(x).relu().view(2, -1),
        lambda s, x: s.conv(x).as_strided((4, 3), (5, 1), 2) + 0,
        lambda s, x: ((y := s.conv(x)), y.flatten()),
        lambda s, x: torch.cond(
            x.sum() > 0, lambda y: y.view(-1) + 1, lambda y: y.view(-1) - 1, (s.conv(x),)
        ),
    ],
)
def test_views_survive_another_layout(function, saved):
    # In a functional graph, whether outputs alias is torch's choice.
    check(Function(function, conv=nn.Conv2d(2, 3, 2)), (torch.randn(2, 2, 4, 4),), SECOND, saved)


def test_two_outputs_still_share_memory_in_another_layout(saved):
    module = Function(lambda s, x: ((y := s.conv(x)), y.view(-1)), conv=nn.Conv2d(2, 3, 2))
    check(module, (torch.randn(2, 2, 4, 4),), SECOND, saved, irs=["training"], scribble=True)


@pytest.mark.parametrize("ir", IRS)
def test_attention_with_other_output_strides(ir, saved):
    module, args = Function(attention, linear=nn.Linear(4, 4)), (torch.randn(6, 4),)
    path = saved(in_ir(torch.export.export(module, args), ir))
    with sdpa_kernel(SDPBackend.MATH):
        for loaded in both(path, SECOND):
            assert_behaves(loaded, module, args, device=SECOND)


def test_views_are_left_alone_where_no_kernel_can_differ():
    program = export(lambda s, x: s.linear(x).relu().view(-1), torch.randn(2, 4), linear=nn.Linear(4, 4))
    assert ops(loader.move(program, SECOND)) == ops(program)


def packed(self, x, lengths):
    data, sizes = aten._pack_padded_sequence(x, lengths, False)
    return data * 2, sizes + lengths.max()


def test_lengths_stay_on_the_host(saved):
    check(Function(packed), (torch.randn(3, 2, 4), torch.tensor([3, 2])), SECOND, saved, irs=["training"])


def test_split_indices_stay_on_the_host(saved):
    module = Function(lambda s, x: [part + 1 for part in x.tensor_split(torch.tensor([1, 3]))])
    check(module, (torch.randn(5),), SECOND, saved, irs=["training"])


def test_scalars_and_indices_on_the_cpu_survive_a_swap(saved):
    module = Function(lambda s, x, index, scale: (x.to(SECOND)[index] * scale).cpu())
    args = torch.randn(5), torch.tensor([0, 3]), torch.tensor(2.0)
    check(module, args, {"cpu": SECOND, SECOND_TYPE: "cpu"}, saved)


def test_a_copy_to_the_host_is_waited_for():
    program = export(lambda s, x: x.to(SECOND, non_blocking=True) + 1, torch.randn(3))
    assert "non_blocking = True" in program.graph_module.code
    assert (
        "non_blocking = True"
        not in loader.move(program, {"cpu": SECOND, SECOND_TYPE: "cpu"}).graph_module.code
    )


def test_a_split_is_kept_by_a_dict_and_merged_by_a_device(saved):
    path = saved(export(lambda s, x: (x + 1, x.to(SECOND) * 2), torch.randn(3)))
    for map_location, start, expected in [
        ({"cpu": SECOND, torch.device(SECOND_TYPE): "cpu"}, SECOND, [SECOND_TYPE, "cpu"]),
        ({SECOND_TYPE: "meta", SECOND: "cpu"}, "cpu", ["cpu", "cpu"]),
        ({"xpu": "cpu"}, "cpu", ["cpu", SECOND_TYPE]),
        (SECOND, SECOND, [SECOND_TYPE, SECOND_TYPE]),
    ]:
        for loaded in both(path, map_location):
            assert [y.device.type for y in loaded(torch.ones(3).to(start))] == expected


def test_autocast_follows_the_map(saved, tmp_path):
    case = CASES["regions"]()
    loader.convert(saved(case.export()), tmp_path / "cuda", "cuda")
    assert "'cuda', bfloat16, True" in str(graph_text(tmp_path / "cuda"))
    for loaded in both(tmp_path / "cuda", "cpu"):
        assert_behaves(loaded, case.module, *case.call(), exact=True)


def graph_text(path):
    from loader.artifact.reading import with_artifact
    from loader.format.printing import graph_lines

    program = with_artifact(path, None, lambda artifact: artifact.contents.programs["model"])
    return "\n".join(graph_lines(program, program.graph, ""))


def test_autocast_does_not_spread_to_tensors_of_a_merged_device(saved):
    def function(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x, x.to(SECOND) @ x.to(SECOND)

    check(Function(function), (torch.randn(4, 4),), "cpu", saved, exact=True)


def test_one_error_lists_every_obstacle_before_weights_are_read(saved, tmp_path):
    def function(self, x):
        return torch.histogram(x * self.buffer, 3)[0], x.long() @ x.long()

    path = saved(export(function, torch.randn(3), buffer=torch.ones(3, dtype=torch.float64)))
    next(path.glob("weights-*")).unlink()
    with pytest.raises(loader.RelocationError, match="mps has no float64"):
        loader.convert(path, tmp_path / "out", "mps")
    with pytest.raises(loader.RelocationError, match=r"matmul.default does not take int64 on cuda") as error:
        loader.convert(path, tmp_path / "out", "cuda")
    assert ("histogram.bin_ct has no kernel for cuda" in str(error.value)) == (torch.version.cuda is not None)


def test_a_custom_op_without_a_kernel_is_an_obstacle(saved):
    path = saved(export(lambda s, x: torch.ops.tests.only_on_cuda(x.to(SECOND)), torch.randn(3)))
    with pytest.raises(loader.RelocationError, match="tests.only_on_cuda.default has no kernel for cpu"):
        loader.load(path, "cpu", trusted=["tests::only_on_cuda"])


def test_tied_weights_and_views_of_buffers_stay_one_storage(saved):
    def function(self, x):
        self.buffer_view.add_(1)
        return self.net(x) + self.buffer

    base = torch.zeros(4)
    module = Function(function, net=CASES["tied"]().module.net, buffer=base, buffer_view=base[1:3])
    check(module, (torch.randn(2, 4),), SECOND, saved, irs=["training"])
    state = loader.load(saved(torch.export.export(module, (torch.randn(2, 4),))), SECOND).state_dict
    assert state["net.0.weight"] is state["net.2.weight"]


def test_a_generator_is_kept_with_its_state(saved):
    module = Function(
        lambda s, x: x + torch.randn(3, generator=s.generator), generator=torch.Generator().manual_seed(5)
    )
    try:
        program = torch.export.export(module, (torch.ones(3),))
    except Exception:
        pytest.skip("this torch cannot export a generator")
    module.generator.manual_seed(5)
    loaded = both(saved(program), "cpu")
    expected = [module(torch.ones(3)) for _ in range(3)]
    for model in loaded:
        assert_same([model(torch.ones(3)) for _ in range(3)], expected, exact=True)


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("cls", [nn.GRU, nn.LSTM])
def test_recurrent_layers_go_there_and_back(cls, ir, saved):
    if (cls, ir) == (nn.LSTM, "core") and torch.__version__ < "2.12":
        pytest.skip("this torch decomposes an LSTM to the wrong shapes")
    module, args = (
        cls(3, 4, num_layers=2, bidirectional=True, batch_first=True).eval(),
        (torch.randn(2, 5, 3),),
    )
    path = saved(in_ir(torch.export.export(module, args), ir))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        for map_location, where in [(SECOND, SECOND), ("cpu", "cpu"), ({"cpu": SECOND}, SECOND)]:
            for loaded in both(path, map_location):
                assert_behaves(loaded, module, args, device=where, atol=1e-4, rtol=1e-4)
            path = saved(loader.load(path, map_location))


def test_move_leaves_its_argument_untouched():
    case = CASES["mutation"]()
    program = case.export()
    code, before = program.graph_module.code, program.state_dict["buffer"].clone()
    for device in ("cpu", SECOND):
        moved = loader.move(program, device)
        moved.module()(torch.ones(8, 4).to(device))
        assert moved.example_inputs[0][0].device == torch.device(device)
        assert {n.meta["val"].device for n in moved.graph.nodes if n.op == "placeholder"} == {
            torch.device(device)
        }
    assert program.graph_module.code == code
    assert torch.equal(program.state_dict["buffer"], before)
