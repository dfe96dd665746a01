"""A loaded module goes to a worker process as an eager one does."""

import copy
import multiprocessing

import pytest
import torch
from torch import nn

import loader
from tests.support.oracle import Function, assert_same

X = torch.arange(4.0)


def function(self, x):
    self.buffer_view.add_(1)
    return self.second(self.first(x)) + self.buffer


def describe(module):
    """What a worker sees. Lists, because a tensor does not outlive the process that sent it."""
    return module(X).tolist(), module.first.weight is module.second.weight


def from_argument(module, results):
    results.put(describe(module))


def from_queue(queue, results):
    results.put(describe(queue.get()))


class Described(torch.utils.data.Dataset):
    def __init__(self, module):
        self.module = module

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return describe(self.module)


def in_worker(module, context, way):
    if way == "pool":
        with context.Pool(1) as pool:
            return pool.apply_async(describe, (module,)).get(60)
    if way == "data loader":
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": context, "timeout": 60}
        (result,) = torch.utils.data.DataLoader(Described(module), **options)
        return result
    queue, results = context.Queue(), context.Queue()
    if way == "queue":
        queue.put(module)
        process = context.Process(target=from_queue, args=(queue, results))
    else:
        process = context.Process(target=from_argument, args=(module, results))
    process.start()
    process.join(60)
    assert process.exitcode == 0
    return results.get(timeout=10)


@pytest.mark.parametrize(
    ("library", "method", "way", "mmap"),
    [
        (multiprocessing, "spawn", "argument", False),
        (torch.multiprocessing, "forkserver", "argument", True),
        (multiprocessing, "forkserver", "pool", False),
        (torch.multiprocessing, "spawn", "queue", False),
        (torch.multiprocessing, "spawn", "data loader", False),
    ],
)
def test_a_worker_gets_tied_weights_and_views(library, method, way, mmap, saved):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    base = torch.zeros(4)
    eager = Function(
        function, first=nn.Linear(4, 4), second=nn.Linear(4, 4), buffer=base, buffer_view=base[1:3]
    )
    eager.second.weight = eager.first.weight
    expected = copy.deepcopy(eager)(X).detach()
    module = loader.load_module(saved(torch.export.export(eager, (X,))), mmap=mmap)
    output, tied = in_worker(module, library.get_context(method), way)
    assert_same(torch.tensor(output), expected)
    assert tied
