"""Whatever is done to a layer of a loaded module takes effect as in eager, or raises."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrize, prune
from torch.utils import _pytree as pytree

import loader
from tests.support import models
from tests.support.oracle import IRS, SECOND, Function, assert_same, in_ir

UNCLEAR = {"expected_exception": loader.LoaderError, "match": "preserve_module_call_signature"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 6), nn.ReLU(True), nn.Linear(6, 4))

    def forward(self, x, mask):
        return x + self.mlp(self.norm(x)).view(x.shape[0], -1, 4) * mask


class Mix(nn.Module):
    def forward(self, a, b, *, scale):
        return {"sum": b * scale - a, "none": None, "max": a.max()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.mix = nn.Linear(3, 4), nn.ModuleList([Block(), Block()]), Mix()
        self.act, self.skip, self.drop, self.head = nn.Tanh(), nn.Identity(), nn.Dropout(), nn.Linear(4, 2)

    def forward(self, x):
        mask, first = x[..., :1] > 0, self.act(self.skip(self.embed(x)))
        hidden = first
        for block in self.blocks:
            hidden = block(hidden, mask)
        mixed = self.mix(first, hidden, scale=2)
        return self.head(self.drop(self.act(mixed["sum"] + mixed["max"]).mean(1))).log_softmax(-1)


def pair(saved, ir="training", **options):
    eager, shapes = Net().eval(), ({0: Dim.AUTO, 1: Dim.AUTO},)
    program = torch.export.export(eager, (torch.randn(2, 5, 3),), dynamic_shapes=shapes, **options)
    return loader.load_module(saved(in_ir(program, ir))), eager


def assert_trains_alike(module, eager):
    x = torch.randn(3, 7, 3)
    for model in (module, eager):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x)[:, 0].sum().backward()
            optimizer.step()
    assert_same(module(x), eager(x))
    assert_same(dict(module.state_dict()), dict(eager.state_dict()))


def watch(model, paths):
    seen = {path: [] for path in paths}

    def hook(path):
        tensors = lambda value: [t.clone() for t in pytree.tree_leaves(value) if torch.is_tensor(t)]
        return lambda _, args, output: seen[path].append((tensors(args[:1]), tensors(output)))

    return seen, [model.get_submodule(path).register_forward_hook(hook(path)) for path in paths]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("ir", IRS)
def test_hooks_see_what_eagers_see(ir, strict, saved):
    module, eager = pair(saved, ir, strict=strict)
    paths = ["embed", "act", "blocks", "blocks.0", "blocks.0.mlp", "blocks.1.norm", "head"]
    paths += ["blocks.0.mlp.0", "blocks.0.mlp.2"]
    (seen, handles), (expected, _), x = watch(module, paths), watch(eager, paths), torch.randn(3, 7, 3)
    assert_same(module(x), eager(x))
    assert_same(seen, expected)
    for handle in handles:
        handle.remove()
    module(x)
    assert len(seen["act"]) == 2 and not seen["blocks"]


def wrapped(layer):
    return Function(
        lambda s, *args, **kwargs: s.base(*args, **kwargs) * s.gain,
        base=layer,
        gain=nn.Parameter(torch.ones(4)),
    )


def seeded(make):
    torch.manual_seed(1)
    return make()


CHANGES = {
    "output": lambda m: m.blocks[0].register_forward_hook(lambda _, args, out: out + args[0]),
    "in place": lambda m: m.blocks[1].register_forward_hook(lambda _, args, out: (out.mul_(2), None)[1]),
    "input": lambda m: m.blocks[1].register_forward_pre_hook(lambda _, args: (args[0] * 2, *args[1:])),
    "strides": lambda m: m.blocks[0].mlp.register_forward_hook(lambda _, a, out: out.mT.contiguous().mT),
    "backward": lambda m: m.blocks[0].norm.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,)),
    "forward": lambda m: setattr(m.act, "forward", torch.sin),
    "activation": lambda m: setattr(m, "act", nn.GELU()),
    "by its table": lambda m: m.blocks[0].mlp._modules.update({"1": nn.SiLU()}),
    "head": lambda m: setattr(m, "head", seeded(lambda: nn.Linear(m.head.in_features, 5))),
    "wider": lambda m: setattr(
        m.blocks[0], "mlp", seeded(lambda: nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 4)))
    ),
    "adapter": lambda m: setattr(m, "embed", wrapped(m.embed)),
    "wrapped block": lambda m: m.blocks.__setitem__(1, wrapped(m.blocks[1])),
    "skipped block": lambda m: m.blocks.__setitem__(0, Function(lambda s, x, *rest: x)),
    "swapped blocks": lambda m: setattr(m, "blocks", nn.ModuleList(list(m.blocks)[::-1])),
    "resized": lambda m: [
        setattr(m.head, n, nn.Parameter(getattr(m.head, n)[:1].clone())) for n in ("weight", "bias")
    ],
    "pruning": lambda m: prune.l1_unstructured(m.blocks[0].mlp[0], "weight", 0.5),
    "parametrization": lambda m: parametrize.register_parametrization(m.head, "weight", nn.Tanh()),
    "weight norm": lambda m: nn.utils.weight_norm(m.embed),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("ir", ["training", "core"])
def test_a_changed_layer_trains_as_in_eager(change, ir, saved):
    module, eager = pair(saved, ir)
    module(torch.randn(2, 2, 3))
    CHANGES[change](module), CHANGES[change](eager)
    assert_trains_alike(module, eager)


def test_a_changed_module_moves_and_is_copied(saved):
    module, eager = pair(saved)
    for model in (module, eager):
        model.head, model.act = seeded(lambda: nn.Linear(4, 5)), nn.Sequential(model.act, nn.ReLU())
        prune.l1_unstructured(model.embed, "weight", 0.5)
    x = torch.randn(3, 7, 3)
    with torch.no_grad():
        assert_same(module.to(SECOND)(x.to(SECOND)), eager(x), device=SECOND)
        assert_same(module.cpu().double()(x.double()), eager.double()(x.double()))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loader.fork(module)):
        assert_same(twin.float()(x), eager.float()(x))


def test_parametrizations_survive_a_copy_and_a_conversion(saved):
    eager, x = nn.Sequential(nn.Linear(3, 3)), torch.randn(2, 3)
    for original, path in ((eager[0], ""), (eager, "0")):
        module = loader.load_module(saved(torch.export.export(original, (x,))))
        models = [module, copy.deepcopy(original)]
        for model in models:
            nn.utils.parametrizations.weight_norm(model.get_submodule(path))
        twins = [copy.deepcopy(model).double() for model in models]
        assert_same(*(twin(x.double()) for twin in twins))
        assert_same(*(model(x) for model in models))


def test_a_layer_can_be_called_and_outlives_its_module(saved):
    module, eager = pair(saved)
    x = torch.randn(3, 7, 4)
    assert_same(module.blocks[1].mlp(x), eager.blocks[1].mlp(x))
    assert_same(module.act(x), x.tanh())
    with pytest.raises(loader.InputError, match=r"must be a tensor of shape \[\*, 4\]"):
        module.head(x[0, :, :3])
    chain = nn.Sequential(module.blocks[0].norm)
    del module
    assert_same(chain.to(SECOND).cpu().double()(x.double()), eager.blocks[0].norm.double()(x.double()))


def test_a_preserved_signature_is_exact(saved):
    module, eager = pair(saved, preserve_module_call_signature=("mix", "blocks.0"))
    seen, x = [], torch.randn(3, 7, 3)
    for model in (module, eager):
        model.mix.register_forward_pre_hook(lambda _, args: args[::-1])
        model.mix.register_forward_hook(lambda _, *call: seen.append(call), with_kwargs=True)
        model.blocks[0] = Function(lambda s, x, mask: x * mask)
    assert_same(module(x), eager(x))
    assert_same(*seen)
    assert_same(module.mix(*seen[0][0], scale=2), eager.mix(*seen[0][0], scale=2))


@pytest.mark.parametrize(
    "action",
    [
        lambda m: m.mix.register_forward_hook(print),
        lambda m: m.mix._forward_hooks.update({0: print}),
        lambda m: setattr(m, "mix", Mix()),
        lambda m: m.skip.register_forward_pre_hook(print),
        lambda m: setattr(m, "skip", nn.ReLU()),
        lambda m: m.blocks.__setitem__(0, Block()),
        lambda m: m.blocks[0](torch.ones(2, 2, 4), torch.ones(2, 2, 1)),
        lambda m: m.blocks[0].register_forward_hook(lambda _, args, output: output[0]),
    ],
)
def test_an_unclear_boundary_names_the_remedy(action, saved):
    module = pair(saved)[0]
    with pytest.raises(**UNCLEAR):
        action(module)
        module(torch.randn(3, 7, 3))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: setattr(m.drop, "p", 0.9), "would not change the graph"),
        (lambda m: setattr(m.mix, "scale", 3), "would not change the graph"),
        (lambda m: setattr(m, "temperature", 0.5), "Setting temperature would not change the graph"),
        (lambda m: m.drop.train(), "training mode of drop is fixed"),
        (lambda m: setattr(m.blocks[0].norm, "eps", None), "would not change the graph"),
        (lambda m: m.blocks[0].mlp.add_module("last", nn.Tanh()), "blocks.0.mlp has new layers"),
        (lambda m: m.head.half(), "head cannot change its own"),
        (lambda m: delattr(m.blocks, "1"), "blocks.1 was removed"),
        (lambda m: m.blocks.add_module("2", Block()), "blocks has new layers"),
        (lambda m: setattr(m, "embed", nn.Linear(3, 8)), r"embed returned float32 \[3, 7, 8\]"),
        (
            lambda m: m.embed.register_forward_hook(lambda _, a, out: out[:, :4]),
            r"exported for float32 \[3, 7, 4\]",
        ),
    ],
)
def test_what_cannot_take_effect_raises(action, message, saved):
    module = pair(saved)[0]
    with pytest.raises(loader.LoaderError, match=message):
        action(module)
        module(torch.randn(3, 7, 3))


@pytest.mark.parametrize("strict", [False, True])
def test_layers_in_regions_and_under_two_names_raise(strict, saved):
    def function(s, x):
        with torch.no_grad():
            x = s.frozen(x)
        x = torch.cond(x.sum() > 0, lambda x: s.branch(x), lambda x: x.sin(), (s.frozen(s.branch(x)),))
        return s.second(s.first(x))

    shared = nn.Linear(2, 2)
    eager = Function(function, frozen=nn.Linear(2, 2), branch=nn.Linear(2, 2), first=shared, second=shared)
    module = loader.load_module(saved(torch.export.export(eager, (torch.ones(2),), strict=strict)))
    for layer in (module.frozen, module.branch, module.second):
        with pytest.raises(**UNCLEAR):
            layer.register_forward_hook(print)


@pytest.mark.parametrize("ir", IRS)
def test_a_hooked_norm_keeps_its_statistics(ir, saved):
    eager, x = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)), torch.randn(4, 3)
    module = loader.load_module(saved(in_ir(torch.export.export(eager, (x,)), ir)))
    seen, expected = watch(module, ["0"])[0], watch(eager, ["0"])[0]
    assert_same((module(x), module[0](x), module(x), seen), (eager(x), eager[0](x), eager(x), expected))
    assert_same(dict(module.state_dict()), dict(eager.state_dict()))


def test_what_a_class_of_the_models_hides_is_refused(saved):
    def function(s, x, gate):
        return s.a(x, gate) + s.b(x, gate.neg()) + s.direct.forward(x) + s.mean(x)

    gated, x = lambda: Function(lambda s, x, gate: x.sin() * gate), torch.randn(2, 2)
    mean = Function(
        lambda s, x: nn.functional.dropout(x @ s.w, 0.5, s.training).sum(1) / s.w.shape[1],
        w=nn.Parameter(x + 1),
    )
    eager = Function(function, a=gated(), b=gated(), direct=nn.Linear(2, 2), mean=mean).eval()
    path = saved(torch.export.export(eager, (x, x + 1)))
    for action, message in (
        (lambda m: m.a.register_forward_pre_hook(print), "order is not recorded"),
        (lambda m: setattr(m, "direct", nn.Linear(2, 2)), "direct is not in the graph"),
        (lambda m: m.mean.train(), "training mode of mean is fixed"),
        (
            lambda m: setattr(m.mean, "w", nn.Parameter(torch.ones(2, 4))),
            "parameter of mean has another shape",
        ),
    ):
        module = loader.load_module(path)
        assert_same(module(x, x + 1), eager(x, x + 1))
        with pytest.raises(loader.LoaderError, match=message):
            action(module)
            module(x, x + 1)


def test_hooks_of_all_modules_reach_the_layers(saved):
    module, seen = pair(saved)[0], []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        module(torch.randn(3, 7, 3))
    assert seen.count(module.act) == 2 and module.blocks[1].mlp[2] in seen


@pytest.mark.parametrize("how", ["compile", "export"])
def test_compilers_see_the_changes(how, saved):
    (module, eager), x = pair(saved), torch.randn(3, 7, 3)
    module.head.register_forward_hook(print).remove()
    assert_same(torch.compile(module, backend="eager", fullgraph=True)(x), eager(x))
    torch._dynamo.reset()
    compiled = torch.compile(module, backend="eager")
    assert_same(compiled(x), eager(x))
    for model in (module, eager):
        CHANGES["output"](model), CHANGES["head"](model)
    assert_same((compiled if how == "compile" else torch.export.export(module, (x,)).module())(x), eager(x))


def test_threads_keep_their_calls_apart(saved):
    (module, eager), barrier, results = pair(saved), threading.Barrier(2, timeout=30), {}
    module.blocks[0].register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])
    inputs = [torch.randn(3, 7, 3) for _ in range(2)]
    threads = [threading.Thread(target=lambda i=i: results.update({i: module(inputs[i])})) for i in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert_same([results[0], results[1]], list(map(eager, inputs)))


def hook_counts(module, eager, inputs):
    """The paths whose hooks see what eager's see, and those that raise."""
    paths, refused = [path for path, _ in eager.named_modules() if path], []
    for path in paths:
        try:
            module.get_submodule(path).register_forward_hook(print).remove()
        except loader.LoaderError as error:
            assert "preserve_module_call_signature" in str(error)
            refused.append(path)
    paths = [path for path in paths if path not in refused]
    seen, expected = watch(module, paths)[0], watch(eager, paths)[0]
    with torch.no_grad():
        assert_same(module(**inputs), eager(**inputs), atol=1e-3, rtol=1e-3)
    for path in paths:
        # A call by keyword has no positional arguments.
        pairs = zip(seen[path], expected[path], strict=True)
        assert_same(
            [(a if b else [], out) for (a, out), (b, _) in pairs], expected[path], atol=1e-3, rtol=1e-3
        )
    return paths, refused


@pytest.mark.parametrize(
    ("name", "ir"),
    [
        ("resnet", "training"),
        ("bert", "training"),
        ("gpt2", "training"),
        ("gpt2", "core"),
        ("smollm2", "training"),
    ],
)
def test_every_block_and_leaf_of_a_real_model_can_be_hooked(name, ir, saved, request):
    eager = models.build(name, request.config.getoption("pretrained")).float()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        program = in_ir(models.export(eager, models.inputs(name, eager, 2, 8)), ir)
    inputs, called = models.inputs(name, eager, 3, 6), set()
    for path, layer in eager.named_modules():
        layer.register_forward_hook(lambda *_, path=path: called.add(path))
    working, refused = hook_counts(loader.load_module(saved(program)), eager, inputs)
    print(name, ir, len(working), "work;", len(refused), "raise:", [p for p in refused if p in called])
    # From torch 2.14 on, a decomposition leaves nothing of a dropout that is off.
    traceless = (nn.Identity, nn.Dropout) if ir == "core" else nn.Identity
    for path in called.intersection(refused):
        layer = eager.get_submodule(path)
        is_leaf = type(layer).__module__.startswith("torch.") and not isinstance(layer, traceless)
        assert not is_leaf and not (path[-1].isdigit() and list(layer.children())), path
