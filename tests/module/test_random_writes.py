"""Random programs of views and writes against the eager model, in each IR and through both loaders."""

import copy
import random

import pytest
import torch

from tests.support.calls import WARM
from tests.support.oracle import IRS, Function, assert_same, both, in_ir

R = torch.randn
VIEWS = [
    lambda a, b: a.t(),
    lambda a, b: a[:, :].view_as(a),
    lambda a, b: a.reshape(2, 8).reshape(4, 4),
    lambda a, b: a.contiguous(),
    lambda a, b: a.to(torch.float32),
    lambda a, b: a.detach(),
    lambda a, b: a[None].unbind()[0],
]
NEW = [
    lambda a, b: a.clone(),
    lambda a, b: a + b,
    lambda a, b: (a @ b.t()).tanh(),
    lambda a, b: torch.cat([a, b])[2:6],
]
WRITES = [
    lambda a, b: a.add_(1),
    lambda a, b: a.copy_(b * 1),
    lambda a, b: a[1].copy_(b[2] + 1),
    lambda a, b: a[1:, 2][:2].mul_(2),
    lambda a, b: a.diagonal().zero_(),
    lambda a, b: a.split(2)[1].sub_(1),
    lambda a, b: a.index_copy_(0, torch.arange(2), b[2:].sin()),
]


def random_model(seed, rebinds):
    def function(self, x, y):
        chance, values = random.Random(seed), [x, y, self.buffer, self.buffer_old, self.buffer_cache[1]]
        for _ in range(10):
            steps = chance.choice([VIEWS, NEW, WRITES])
            value = chance.choice(steps)(chance.choice(values[-6:]), chance.choice(values))
            if steps is not WRITES:
                values.append(value)
        if rebinds:
            self.buffer, self.buffer_old = chance.choice(values).sin(), self.buffer.view(4, 4)
        return values[-1], *chance.sample(values, 2)

    return Function(function, buffer=R(4, 4), buffer_old=R(4, 4), buffer_cache=R(2, 4, 4))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(100 if metafunc.config.getoption("--full") else 4))


@pytest.mark.parametrize("ir", IRS)
@torch.no_grad()
def test_outputs_inputs_and_buffers_are_eagers(seed, ir, saved):
    # A decomposition gives the users of an unbound tensor the new value.
    eager = random_model(seed, rebinds=ir == "training" and seed % 2)
    program = in_ir(torch.export.export(copy.deepcopy(eager), (R(4, 4), R(4, 4).t())), ir)
    for loaded in both(saved(program)):
        twin = copy.deepcopy(eager)
        for _ in range(WARM + 1):
            args = R(4, 4), R(4, 4).t()
            twin_args = copy.deepcopy(args)
            assert_same((loaded(*args), args), (twin(*twin_args), twin_args))
            assert_same(dict(loaded.state_dict()), dict(twin.state_dict()))
