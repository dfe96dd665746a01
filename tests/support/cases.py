"""Small programs, one for each thing that export can produce."""

import collections
import dataclasses
import enum
import math
from typing import NamedTuple

import torch
from torch import nn
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import loader
from tests.support.oracle import Function

AUTO = Dim.AUTO
Pair = collections.namedtuple("Pair", "left right")
Color = enum.Enum("Color", "RED GREEN")


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor | None = None


torch.export.register_dataclass(Batch, serialized_type_name="tests.support.cases.Batch")


class Case(NamedTuple):
    """``inputs(n)`` gives arguments and keywords. A dynamic case is exported with 8 and called with 12."""

    module: nn.Module
    inputs: object
    dynamic: tuple | None

    def export(self, strict=False):
        args, kwargs = self.inputs(8)
        return torch.export.export(
            self.module, args, kwargs, dynamic_shapes=self.dynamic and (self.dynamic,), strict=strict
        )

    def call(self):
        return self.inputs(12 if self.dynamic else 8)


def matrix(n):
    return (torch.randn(n, 4),), {}


def case(function, inputs=matrix, dynamic=None, **attributes):
    def make():
        torch.manual_seed(0)
        return Case(Function(function, **{k: v() for k, v in attributes.items()}).eval(), inputs, dynamic)

    return make


def ramp(x):
    return torch.arange(4, device=x.device)


def mutate(self, x):
    self.buffer.add_(x.sum(0))
    x[0].mul_(2)
    return x + self.buffer


def data_dependent(self, x):
    picked = x[x > 0]
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    return picked * 2, torch.ones(count, device=x.device), x.nonzero()[:, 1]


def regions(self, x):
    with torch.no_grad():
        y = x + ramp(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        z = self.linear(y)
        with torch.autocast(x.device.type, enabled=False):
            w = self.linear(z.float()) + ramp(x)
    return z, w


def loop(self, x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2 + ramp(y)), (start, x))


def nested_cond(self, x):
    def outer(x):
        return torch.cond(x.mean() > 0, lambda x: x + ramp(x), lambda x: x - ramp(x), (x,))

    return torch.cond(x.abs().sum() > 0, outer, lambda x: x.cos(), (x,))


def arithmetic(self, x):
    n = x.shape[0]
    sizes = math.ceil(n / 3), math.floor(n / 3), round(n / 3), abs(n - 10), torch.sym_sum([n, n, 1])
    return [x.new_ones(size) for size in sizes], x * torch.sym_max(n, 9), x * n**0.5, n % 5


def containers(n):
    nested = {"a": [torch.randn(n), (torch.randn(2), 3)], 7: torch.randn(1)}
    keywords = {"scale": 2.5, "mode": "fast", "mask": None}
    return (nested, collections.OrderedDict(z=torch.randn(1))), keywords


def attention(self, x):
    q = self.linear(x).view(1, -1, 2, 2).transpose(1, 2)
    out = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    return out.transpose(1, 2).contiguous().view(-1, 4)


def attention_block():
    """With heads of a size that each fused kernel takes."""

    def function(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4).unbind(0)
        out = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(out.transpose(1, 2).contiguous().view(x.shape))

    return Function(function, qkv=nn.Linear(128, 384), out=nn.Linear(128, 128))


def pooling(self, x):
    padded = nn.functional.pad(x, (0, x.shape[3] % 2))
    return nn.functional.max_pool2d(padded, 3, 2, ceil_mode=True)[..., 1:-1:2]


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.ReLU(), second)


linear = lambda: nn.Linear(4, 4)
rows = ({0: Dim("rows", max=64)},)
# The tolerances of cases whose rounding differs between devices.
LOOSE = {"regions": {"atol": 2e-2, "rtol": 2e-2}}
CASES = {
    "tied": case(lambda s, x: s.net(x), dynamic=rows, net=tied),
    "constant": case(
        lambda s, x: x + s.table + torch.tensor([1.0, 2, 3, 4], device=x.device), table=lambda: torch.rand(4)
    ),
    "mutation": case(mutate, buffer=lambda: torch.zeros(4)),
    "derived": case(
        lambda s, x, y: x + y[1::2],
        lambda n: ((torch.randn(n), torch.randn(2 * n + 1)), {}),
        ({0: (n := Dim("n", min=3, max=50))}, {0: 2 * n + 1}),
    ),
    "guarded": case(lambda s, x: x.view(-1, 16) + 1, dynamic=({0: AUTO},)),
    "dynamic-int": case(lambda s, x, k: x * k, lambda n: ((torch.randn(3), n), {}), (None, Dim.DYNAMIC)),
    "data-dependent": case(data_dependent, dynamic=rows),
    "arithmetic": case(arithmetic, dynamic=({0: AUTO},)),
    "regions": case(regions, linear=linear),
    "cond": case(nested_cond, dynamic=rows),
    "while": case(loop, dynamic=rows),
    "while-int": case(lambda s, x: while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + 1), (0, x))[1]),
    "map": case(lambda s, x: map_op(lambda row, b: row * b + ramp(row), x, x[0] + 1), dynamic=rows),
    "scan": case(lambda s, x: scan(lambda c, row: (c + row + ramp(row), c * row), x.new_zeros(4), x)),
    "containers": case(
        lambda s, a, b, *, scale, mode, mask: {
            "sum": a["a"][0] * scale + a[7] + b["z"],
            "rest": (a["a"][1], [mode], None),
        },
        containers,
    ),
    "classes": case(
        lambda s, batch, pair: (Batch(batch.ids + pair.left), Pair(pair.right * 2, 1), batch.ids.max(0)),
        lambda n: ((Batch(torch.randn(n)), Pair(torch.randn(1), torch.randn(2))), {}),
    ),
    "keys": case(
        lambda s, x: {(1, "a"): x + 1, Color.RED: x + 2, None: collections.defaultdict(list, q=x * 2)}
    ),
    "scalars": case(
        lambda s, x: (x.shape[0] > 9, x.shape[0] / 2, "text", 1.5, x.sum().item(), ()), dynamic=({0: AUTO},)
    ),
    "literals": case(
        lambda s, x: (
            x.masked_fill(x > 0, -math.inf).clamp(min=-0.0),
            (x * 1j).real + 2**40,
            nn.functional.pad(x, [1, 0], value=math.nan),
            nn.functional.interpolate(x[None, None], scale_factor=[2, 1.5]),
            x.clone().uniform_(3, 3),
            torch.einsum("ij,kj->ik", x, x),
        )
    ),
    "lists": case(
        lambda s, x: (x.split([1, 3], 1)[1] + 1, x[[0, 2], 1:].sort(), x.unbind(1)[2] * 2), dynamic=rows
    ),
    "attention": case(attention, dynamic=rows, linear=linear),
    "convolution": case(
        lambda s, x: s.net(x).view(x.shape[0], -1),
        lambda n: ((torch.randn(n, 2, 5, 5),), {}),
        rows,
        net=lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()),
    ),
    "pooling": case(
        pooling,
        lambda n: ((torch.randn(1, 2, n + 4, n + 5),), {}),
        ({2: AUTO, 3: AUTO},),
    ),
    "vmap": case(lambda s, x: torch.vmap(lambda row: row.dot(row))(x)),
    "no-outputs": case(lambda s, x: (x.add_(1), None)[1]),
    "no-inputs": case(lambda s: s.buffer * 2, lambda n: ((), {}), buffer=lambda: torch.rand(3)),
}


def load(name, saved, map_location=None):
    """A case, and the module that loading its export gives."""
    made = CASES[name]()
    return made, loader.load_module(saved(made.export()), map_location)
