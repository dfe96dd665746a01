"""Several programs as one module; forks; and saving a module again."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import loader
from tests.support import models
from tests.support.cases import CASES
from tests.support.oracle import IRS, SECOND, assert_behaves, assert_same, export, in_ir, python

X = torch.arange(4.0)


class Counter(nn.Module):
    """Each kind of state, with a view of one of them."""

    def __init__(self):
        super().__init__()
        self.linear, self.plain = nn.Linear(4, 4), torch.zeros(4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("half_of_it", self.total[:2])
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def add(self, x):
        self.steps += 1
        self.plain.add_(x)
        return self.total.add_(self.linear(x)) * torch.tensor([1.0, 2, 3, 4])

    def forward(self, x):
        return self.half_of_it.sum() + self.steps + self.plain + x * torch.tensor([5.0, 6, 7, 8])


def method(model, name):
    twin = copy.copy(model)
    twin.__class__ = type("Method", (type(model),), {"forward": getattr(type(model), name)})
    return twin


@torch.no_grad()
def methods(model, strict=False):
    names = ("add", "forward")
    return {name: torch.export.export(method(model, name), (X,), strict=strict) for name in names}


@torch.no_grad()
def assert_counts_like(loaded, eager, device="cpu"):
    for _ in range(2):
        assert_same(loaded.add(X.to(device)), eager.add(X), device=device)
        assert_same(loaded(X.to(device)), eager(X), device=device)


@pytest.mark.parametrize("strict", [False, True])
def test_methods_share_all_state_and_keep_their_own_literals(strict, saved):
    eager = Counter()
    module = loader.load_module(saved(methods(eager, strict)))
    assert list(module.state_dict()) == list(eager.state_dict())
    assert_counts_like(module, eager)
    assert_counts_like(module.to(SECOND), eager, SECOND)
    for twin in (
        copy.deepcopy(module.cpu()),
        pickle.loads(pickle.dumps(module)),
        loader.load_module(saved(module)),
    ):
        assert_counts_like(twin, copy.deepcopy(eager))
    with pytest.raises(loader.InputError, match=r"takes the arguments \(x\)"):
        module.add(X, X)


def test_move_keeps_what_programs_share():
    eager = Counter()
    moved = {name: program.module() for name, program in loader.move(methods(eager), SECOND).items()}
    with torch.no_grad():
        moved["add"](X.to(SECOND)), eager.add(X)
        assert_same(moved["forward"](X.to(SECOND)), eager(X), device=SECOND)


def test_one_name_for_different_weights_puts_each_program_under_its_own(saved):
    parts = {"encoder": nn.Sequential(nn.Linear(4, 2)), "decoder": nn.Sequential(nn.Linear(4, 3))}
    path = saved({name: torch.export.export(part, (X,)) for name, part in parts.items()})
    module, eager = loader.load_module(path), nn.ModuleDict(parts)
    assert_same(dict(module.state_dict()), dict(eager.state_dict()))
    seen = []
    module.encoder.register_forward_hook(lambda *call: seen.append(call[2]))
    module.encoder[0].register_forward_hook(lambda *call: seen.append(call[2]))
    assert_same((module.encoder(X), module.decoder(X)), (eager.encoder(X), eager.decoder(X)))
    assert_same(seen, [eager.encoder(X)] * 2)
    assert_same(dict(loader.load_module(path, weights=path).state_dict()), dict(eager.state_dict()))
    again = loader.load_module(saved(loader.load_module(path, weights=eager.state_dict()).double()))
    assert_same(loader.fork(again).decoder(X.double()), eager.double().decoder(X.double()))
    with pytest.raises(loader.InputError, match=r"one of its methods: \['encoder', 'decoder'\]"):
        module(X)


@pytest.mark.parametrize("name", ["train", "a.b", "_modules"])
def test_a_name_that_cannot_be_a_method_is_refused(name, small, saved):
    with pytest.raises(loader.UsageError, match="cannot be a method.*name="):
        loader.load_module(saved({name: small, "other": small}))


def test_device_dtype_and_metadata_unless_the_model_has_those_names(small, saved):
    module = loader.load_module(saved(small, metadata={"labels": ["cat", "dog"], "epoch": 7}))
    assert (module.device, module.dtype) == (torch.device("cpu"), torch.float32)
    assert module.metadata == {"labels": ["cat", "dog"], "epoch": 7}
    module.to(SECOND, torch.float64)
    assert (module.device, module.dtype) == (torch.device(SECOND), torch.float64)
    own = export(lambda s, x: s.device(x) + s.metadata, X, device=nn.Linear(4, 4), metadata=X + 1)
    module = loader.load_module(saved(loader.load_module(saved(own, metadata={"a": 1}))))
    assert isinstance(module.device, nn.Module) and torch.equal(module.metadata, X + 1)
    assert not hasattr(module, "other")


@pytest.mark.parametrize("ir", IRS)
def test_a_fork_shares_the_weights_and_copies_the_state(ir, saved):
    eager = Counter()
    # Functionalization refuses to write to a constant, or to one of two views.
    eager.half_of_it = eager.half_of_it if ir == "training" else eager.half_of_it.clone()
    eager.register_buffer("plain", vars(eager).pop("plain"))
    module = loader.load_module(saved({name: in_ir(p, ir) for name, p in methods(eager).items()}))
    assert_counts_like(module, eager)
    fork, eager_fork = loader.fork(module), copy.deepcopy(eager)
    assert fork.linear.weight is module.linear.weight
    assert_counts_like(fork, eager_fork)
    assert_counts_like(fork, eager_fork)
    assert_counts_like(module, eager)
    assert_counts_like(fork.to(SECOND), eager_fork, SECOND)
    fork.linear = nn.Identity()
    assert_counts_like(module, eager)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 cannot export a generator")
def test_a_fork_has_a_generator_of_its_own(saved):
    generator = torch.Generator().manual_seed(1)
    module = loader.load_module(saved(export(lambda s, x: x + torch.rand(4, generator=s.g), X, g=generator)))
    assert_same(loader.fork(module)(X), module(X), exact=True)


def test_a_module_is_freed_without_the_collector(small, saved):
    module = loader.load_module(saved(small))
    module(torch.ones(2, 4))
    weight = weakref.ref(next(module.parameters()))
    gc.collect()
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["tied", "mutation", "constant", "cond", "regions", "containers", "derived"])
def test_a_saved_module_behaves_as_the_original(name, saved):
    case = CASES[name]()
    path = saved(loader.load_module(saved(case.export()), SECOND))
    assert loader.inspect(path).programs["model"].devices == [SECOND]
    assert_behaves(loader.load_module(path, "cpu"), case.module, *case.call(), atol=2e-2, rtol=2e-2)
    loader.load(path).validate()


def test_a_fine_tuned_module_is_saved_with_all_that_it_had(saved):
    eager = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    program = torch.export.export(eager, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    path = saved(program, metadata={"epoch": 1, "task": "x"}, extra_files={"labels": "a b c", "raw": b"ok"})
    module, x = loader.load_module(path, dtype="float64"), torch.randn(5, 4, dtype=torch.float64)
    for model in (module, eager.double()):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(x).square().sum().backward()
        optimizer.step()
    module.metadata["epoch"] = 2
    loader.save(module, path, metadata={"note": None})
    extras = {}
    again = loader.load_module(path, extra_files=extras)
    assert_same(again(x[:3]), eager(x[:3]))
    assert again.metadata == {"epoch": 2, "task": "x", "note": None}
    assert extras == {"labels": "a b c", "raw": b"ok"}
    assert_same(loader.load(path).example_inputs[0], (torch.zeros(2, 4, dtype=torch.float64),))


def test_a_classifier_is_tuned_saved_and_given_a_new_head(saved, request, tmp_path):
    eager = models.build("resnet", request.config.getoption("pretrained")).double()
    images = lambda batch: {"pixel_values": torch.randn(batch, 3, 64, 64, dtype=torch.float64)}
    module = loader.load_module(saved(models.export(eager, images(2))))

    def train_both():
        for batch in [images(4) for _ in range(3)]:
            for model in (module, eager):
                model.zero_grad()
                nn.functional.cross_entropy(model(**batch).logits, torch.tensor([0, 1, 1, 0])).backward()
                torch.optim.SGD(model.parameters(), 1e-4).step()

    train_both()
    torch.save(batch := images(7), tmp_path / "batch")
    code = "import sys, torch, loader; _, model, file = sys.argv; "
    python(
        code + "torch.save(loader.load_module(model)(**torch.load(file)).logits, file)",
        saved(module),
        tmp_path / "batch",
    )
    assert_same(torch.load(tmp_path / "batch"), eager(**batch).logits)
    eager.classifier[1] = nn.Linear(module.classifier[1].in_features, 5, dtype=torch.float64)
    module.classifier[1] = copy.deepcopy(eager.classifier[1])
    train_both()
    assert_same(module(**batch).logits, eager(**batch).logits)


def test_a_weight_that_was_untied_is_its_layers_own(saved):
    eager = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    eager[1].weight = eager[0].weight
    module = loader.load_module(saved(torch.export.export(eager, (X,))))
    for model in (module, eager):
        model[0].weight = nn.Parameter(torch.eye(4))
    assert_same(module(X), eager(X))
    assert_same(loader.load_module(saved(module))(X), eager(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "head", nn.Linear(4, 1)), "head was added"),
        (lambda m: setattr(m, "linear", nn.Linear(4, 4)), "linear was replaced"),
        (lambda m: m.linear.register_forward_hook(print), "linear has hooks"),
        (lambda m: m.register_forward_pre_hook(print), "the module has hooks"),
        (lambda m: prune.identity(m.linear, "weight"), "linear.weight_orig was added"),
        (lambda m: setattr(m.linear, "bias", nn.Parameter(torch.ones(1))), r"linear.bias is float32 \[1\]"),
    ],
)
def test_a_changed_structure_is_refused_with_the_remedy(change, message, saved, tmp_path):
    module = loader.load_module(saved(export(lambda s, x: s.linear(x), X, linear=nn.Linear(4, 4))))
    change(module)
    with pytest.raises(loader.UnsupportedError, match=f"(?s){message}.*torch.export.export"):
        loader.save(module, tmp_path / "again")
    assert not (tmp_path / "again").exists()
