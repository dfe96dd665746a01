"""Random programs of views, in-place updates, caches, tied weights and regions, under random placements."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.relocation.test_random_programs import random_module as two_device_module
from tests.support.calls import WARM
from tests.support.oracle import SECOND, SIMULATED, T4, Function, assert_same, both, in_ir, to

DEVICES = ("cpu", SECOND, T4) if SIMULATED else ("cpu", SECOND)


def without_grad(s, a, b):
    with torch.no_grad():
        return s.inner(a.add_(1)) + b


# Each step is a module, and takes two earlier tensors. All tensors are 4 by 4.
STEPS = [
    lambda s, a, b: a.t(),
    lambda s, a, b: a[None].unbind(0)[0],
    lambda s, a, b: a.view_as(b),
    lambda s, a, b: a.reshape(2, 8).reshape(4, 4),
    lambda s, a, b: a.contiguous(),
    lambda s, a, b: a.to(b.device),
    lambda s, a, b: b[:1].expand(4, 4) + a,
    lambda s, a, b: a.add_(1),
    lambda s, a, b: (a[1:3, ::2].mul_(-1), a)[1],
    lambda s, a, b: a.copy_(b + 1),
    lambda s, a, b: torch.add(b.sin(), 1, out=a),
    lambda s, a, b: (torch._foreach_add_([a, s.buffer], 0.5), b)[1],
    lambda s, a, b: a + b,
    lambda s, a, b: a + torch.arange(4, device=a.device) + b.new_ones(4),
    lambda s, a, b: a * torch.tensor([1.0, -1, 2, 0], device=a.device),
    lambda s, a, b: s.inner(a).tanh(),
    lambda s, a, b: (a @ s.inner.weight.t()).tanh(),
    lambda s, a, b: s.buffer,
    lambda s, a, b: s.buffer.add_(a.cos()),
    lambda s, a, b: (s.buffer[1].copy_(a[0] + 1), s.buffer + b)[1],
    lambda s, a, b: torch.conv2d(a.expand(1, 2, 4, 4), s.inner.bias.view(2, 2, 1, 1))[0, 1],
    without_grad,
]


def in_region(function):
    def region(*args):
        with torch.no_grad():
            return function(*args)

    return region


def random_module(rng):
    # Recent tensors are likelier picks, which makes chains.
    pick = lambda count: max(rng.randrange(count), rng.randrange(count))
    count = rng.randint(3, 9)
    wiring = [(pick(4 + i), pick(4 + i), rng.random() < 0.2) for i in range(count)]
    outputs = [pick(4 + count) for _ in range(rng.randint(1, 3))]
    steps = [Function(rng.choice(STEPS), inner=nn.Linear(4, 4), buffer=torch.randn(4, 4)) for _ in wiring]
    for step in steps:
        if rng.random() < 0.4:
            step.inner.weight = steps[0].inner.weight

    def function(self, x, y):
        tensors = [x, y, self.buffer, self.table + 0]
        for step, (a, b, is_inline) in zip(self.steps, wiring, strict=True):
            # Inline, it is the parent that reaches for a child's weights.
            tensors.append((step.forward if is_inline else step)(tensors[a], tensors[b]))
        return [tensors[index] for index in outputs]

    function = in_region(function) if rng.random() < 0.25 else function
    module = Function(function, steps=nn.ModuleList(steps), buffer=torch.randn(4, 4), table=torch.randn(4, 4))
    return module.requires_grad_(False)


def random_placement(rng, module):
    paths = [name for name, _ in (*module.named_modules(), *module.named_buffers())]
    return {
        path: rng.choice(DEVICES) for path in paths if rng.random() < (0.8 if path.count(".") < 2 else 0.2)
    }


def assert_matches(loaded, eager, args, devices, calls=3):
    """Call after call, with each input on a device of its own."""
    names, eager = sorted(eager.state_dict()), copy.deepcopy(eager)
    wanted_inputs = to(args, "cpu")
    inputs = [to(arg, device) for arg, device in zip(args, devices, strict=True)]
    for _ in range(calls):
        wanted, outputs = eager(*wanted_inputs), loaded(*inputs)
        assert_same(to(outputs, "cpu"), to(wanted, "cpu"))
        assert_same(to(inputs, "cpu"), list(wanted_inputs))
        state = {name: loaded.state_dict()[name] for name in names}
        assert_same(to(state, "cpu"), {name: eager.state_dict()[name] for name in names})


@pytest.mark.parametrize("seed", range(30))
def test_outputs_and_side_effects_match_eager(seed, saved):
    rng = random.Random(seed)
    module, args = random_module(rng), (torch.randn(4, 4), torch.randn(4, 4))
    program = torch.export.export(copy.deepcopy(module), to(args, "cpu"))
    for ir in ("training", "functional")[: 1 + (seed % 4 == 0)]:
        program = in_ir(program, ir)
        path = saved(program)
        for _ in range(2):
            placement, devices = random_placement(rng, module), [rng.choice(DEVICES) for _ in args]
            for loaded in both(path, rng.choice(DEVICES), device_map=placement):
                with torch.no_grad():
                    assert_matches(loaded, module, args, devices, WARM if seed % 3 == 1 else 3)


@pytest.mark.parametrize("seed", range(10))
def test_a_program_that_had_two_devices_of_its_own_matches_eager(seed, saved):
    rng, module, args = random.Random(seed), two_device_module(seed), (torch.randn(4, 4), torch.randn(4, 4))
    path = saved(torch.export.export(module, args))
    for placement in ({"": rng.choice(DEVICES), "buffer": rng.choice(DEVICES)}, {"buffer": DEVICES[-1]}):
        for loaded in both(path, device_map=placement):
            with torch.no_grad():
                assert_matches(loaded, module, args, [rng.choice(DEVICES) for _ in args])
