"""Example inputs whose values are left out."""

import pytest
import torch

import loader
from loader.pipeline import Request
from loader.running import load_harness
from tests.support.oracle import assert_same, both, export

SECRET = torch.tensor(list(b"SECRET!!" * 6), dtype=torch.uint8).view(6, 8)


def stored_bytes(path):
    return b"".join(file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path]))


@pytest.mark.parametrize("how", ["save", "convert", "from pt2", "to pt2"])
def test_no_byte_of_the_examples_is_stored_and_zeros_take_their_place(how, saved, tmp_path):
    def function(s, x, y, z):
        return x + s.buffer, z * 2

    buffer, turned = torch.ones(8), torch.rand(2, 3).t()
    program = export(function, SECRET, SECRET, turned, buffer=buffer)
    source, path = saved(program), tmp_path / ("out.pt2" if how == "to pt2" else "out")
    if how == "from pt2":
        torch.export.save(program, source := tmp_path / "model.pt2")
    assert b"SECRET" in stored_bytes(source)
    if how == "save":
        loader.save(program, path, examples=False)
    else:
        loader.convert(source, path, examples=False)
    assert b"SECRET" not in stored_bytes(path)
    for loaded in both(path):
        assert_same(loaded(SECRET, SECRET, turned), (SECRET + 1.0, turned * 2))
    x, y, z = loader.load(path).example_inputs[0]
    assert x is y and z.stride() == turned.stride()
    assert_same((x, z), (torch.zeros_like(SECRET), torch.zeros(3, 2)), exact=True)
    run = load_harness(path, Request(), with_examples=True)
    assert_same(list(run(None).values()), [torch.ones(6, 8), torch.zeros(3, 2)])
