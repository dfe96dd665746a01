"""Random programs of transfers, views, in-place operators and factories over two devices."""

import random

import pytest
import torch

from tests.support.oracle import SECOND, SECOND_TYPE, Function, assert_behaves, both, in_ir

DEVICES = ("cpu", SECOND)
MAPS = [
    {"cpu": "cpu", SECOND_TYPE: "cpu"},
    {"cpu": SECOND, SECOND_TYPE: SECOND},
    {"cpu": "cpu", SECOND_TYPE: SECOND},
    {"cpu": SECOND, SECOND_TYPE: "cpu"},
]
# Each step takes two earlier tensors and a device. All tensors are 4 by 4.
STEPS = [
    *[lambda a, b, d: a.to(d)] * 4,
    lambda a, b, d: a.type_as(b),
    lambda a, b, d: a.to(d, copy=True),
    lambda a, b, d: a.t(),
    lambda a, b, d: a[None].unbind(0)[0],
    lambda a, b, d: a.reshape(2, 8).reshape(4, 4),
    lambda a, b, d: a.contiguous(),
    lambda a, b, d: a.add_(1),
    lambda a, b, d: (a[1:3, ::2].mul_(-1), a)[1],
    lambda a, b, d: a.copy_(b + 1),
    lambda a, b, d: a + b.to(a.device),
    lambda a, b, d: torch.full((4, 4), 2.0, device=d),
    lambda a, b, d: a + torch.arange(4, device=a.device),
    lambda a, b, d: torch.conv2d(a.expand(1, 2, 4, 4), torch.ones(2, 2, 1, 1, device=a.device))[0, 1],
]


def random_module(seed):
    rng = random.Random(seed)
    # Recent tensors are likelier picks, which makes chains.
    pick = lambda count: max(rng.randrange(count), rng.randrange(count))
    steps = [
        (rng.choice(STEPS), pick(4 + i), pick(4 + i), rng.choice(DEVICES)) for i in range(rng.randint(3, 10))
    ]
    outputs = [pick(4 + len(steps)) for _ in range(rng.randint(1, 3))]

    def function(self, x, y):
        tensors = [x, y, self.buffer, self.table + 0]
        for step, a, b, device in steps:
            tensors.append(step(tensors[a], tensors[b], device))
        return [tensors[index] for index in outputs]

    return Function(function, buffer=torch.randn(4, 4), table=torch.randn(4, 4))


@pytest.mark.parametrize("seed", range(60))
def test_merged_split_and_swapped_match_eager(seed, saved):
    module, args = random_module(seed), (torch.randn(4, 4), torch.randn(4, 4))
    program = torch.export.export(module, args)
    for ir in ("training", "functional")[: 1 + (seed % 3 == 0)]:
        program = in_ir(program, ir)
        path = saved(program)
        # Functionalization changes which outputs alias, and loses a write through type_as.
        oracle = module if ir == "training" else program.module()
        for devices in MAPS:
            for loaded in both(path, devices):
                assert_behaves(loaded, oracle, args, device=devices, scribble=ir == "training")
