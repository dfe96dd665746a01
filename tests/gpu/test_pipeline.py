"""Weights on their way to and from a GPU, real or simulated."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import loader
from tests.support.oracle import Function, assert_same, export, needs_simulator, python

pytestmark = pytest.mark.gpu


def tables(count, size):
    module = Function(
        lambda s, x: x + s.tables[0][0], tables=nn.ParameterList(torch.rand(size) for _ in range(count))
    )
    return module, torch.export.export(module, (torch.ones(1),))


def load_beside_other_work(path, nbytes):
    with torch.cuda.stream(torch.cuda.Stream()):
        # Freed memory that a queued kernel has yet to write.
        busy = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(200_000_000)
        busy.fill_(7)
        del busy
        state = loader.load_module(path, "cuda").state_dict()
        torch.cuda.current_stream().synchronize()
        return state


@pytest.mark.parametrize(("count", "size"), [(3, 10_000_001), (2000, 3001)])
def test_weights_arrive_whole_beside_other_work(count, size, saved):
    module, program = tables(count, size)
    with ThreadPoolExecutor(3) as pool:
        for state in pool.map(load_beside_other_work, [saved(program)] * 3, [count * size * 4 + 2**23] * 3):
            assert_same(state, module.state_dict(), exact=True, device="cuda")


def test_strided_weights_arrive_whole_on_two_devices(saved):
    weights = {"buffer_a": torch.rand(1500, 2000).t(), "buffer_b": torch.rand(4000, 1000)[:, ::2].cuda()}
    module = Function(lambda s, x: (s.buffer_a + x, s.buffer_b + 1), **weights)
    path, last = saved(torch.export.export(module, (torch.ones(1),))), f"cuda:{torch.cuda.device_count() - 1}"
    for devices in ({"cpu": "cuda:0", "cuda": "cpu"}, {"cpu": last, "cuda": "cuda:0"}):
        assert_same(
            loader.load_module(path, devices).state_dict(), module.state_dict(), exact=True, device=devices
        )


@needs_simulator
@pytest.mark.parametrize(
    "wait", ["Stream.wait_stream", "Stream.synchronize", "Event.synchronize", "Event.record"]
)
def test_each_wait_is_needed(wait, saved, monkeypatch):
    """So the test above fails if one is removed."""
    owner, name = getattr(torch.cuda, wait.split(".")[0]), wait.split(".")[1]
    original = getattr(owner, name)

    def unless_ours(*args):
        if not sys._getframe(1).f_globals["__name__"].startswith("loader.weights"):
            return original(*args)

    module, program = tables(3, 10_000_001)
    path = saved(program)
    torch.cuda.empty_cache()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, unless_ours)
        state = load_beside_other_work(path, 2**27)
        is_whole = all(torch.equal(state[key].cpu(), value) for key, value in module.state_dict().items())
    torch.cuda.synchronize()
    assert not is_whole


def test_a_save_sees_the_work_queued_on_the_callers_stream(saved):
    program = loader.move(tables(2, 10_000_000)[1], "cuda")
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(1_000_000_000)
        for table in program.parameters():
            table.fill_(7)
        path = saved(program)
    assert all((table == 7).all() for table in loader.load(path, "cpu").parameters())


def test_a_model_that_does_not_fit_leaves_nothing_behind(saved):
    code = """
import sys, torch, loader
torch.cuda.set_per_process_memory_fraction(2**27 / torch.cuda.mem_get_info()[1])
try: loader.load_module(sys.argv[1], "cuda")
except loader.DeviceUnavailableError as error: print(error)
print(torch.cuda.memory_allocated())
"""
    *lines, left = python(code, saved(tables(8, 2**23)[1])).splitlines()
    assert "cuda:0 has no room" in lines[0] and 'device_map="auto"' in lines[1] and left == "0"


def test_move_frees_the_gpu():
    gc.collect()
    before = torch.cuda.memory_allocated()
    ids = torch.zeros(512, 512, dtype=torch.long)
    program = loader.move(
        export(lambda s, x: s.table(x), ids.cuda(), table=nn.Embedding(4096, 1024).cuda()), "cpu"
    )
    gc.collect()
    assert torch.cuda.memory_allocated() == before
    assert program.state_dict["table.weight"].is_cpu
