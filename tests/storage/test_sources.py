"""file:// addresses, and zips that other tools have compressed."""

import zipfile

import pytest
import torch

import loader
from tests.support.editing import members, write_zip
from tests.support.oracle import assert_same, both, export

X = torch.randn(3, 4)
ZEROS = 80 << 20


@pytest.mark.parametrize("prefix", ["file://", "file://localhost", "FILE://LocalHost", "file:"])
def test_a_file_address(prefix, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = prefix + (tmp_path / "a b").as_uri().removeprefix("file://")
    loader.save(small, address)
    assert [path.name for path in tmp_path.iterdir()] == ["a b"]
    assert_same(loader.load_module(address)(X), small.module()(X))


def test_a_file_address_with_a_host_is_not_taken_for_a_folder(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(loader.UsageError, match="host 'models'"):
        loader.save(small, "file://models/a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "large"),
    [
        ("a.zip", "weight"),
        ("a.zip", "example"),
        ("a.zip", "extra"),
        ("a.pt2", "weight"),
        ("a.pt2", "example"),
    ],
)
def test_a_compressed_zip_of_zeros_opens(name, large, tmp_path):
    x, weight = (torch.zeros(ZEROS // 4 if large == part else 1) for part in ("example", "weight"))
    program, path = export(lambda s, x: x.sum() + s.buffer.sum() + 1, x, buffer=weight), tmp_path / name
    extras = {"blank": "\0" * (ZEROS if large == "extra" else 1)}
    (torch.export.save if name.endswith("pt2") else loader.save)(program, path, extra_files=extras)
    write_zip(path, members(path), zipfile.ZIP_DEFLATED)
    assert path.stat().st_size < ZEROS / 500
    loader.verify(path)
    assert_same(loader.load(path).example_inputs[0][0], x)
    assert [loaded(x) for loaded in both(path)] == [1, 1]


@pytest.mark.parametrize("member", ["weights-", "graph.zip"])
def test_a_member_far_larger_than_its_manifest_says_is_refused_unread(member, small, saved):
    path = saved(small, "model.zip")
    padded = {name: data + bytes(ZEROS * name.startswith(member)) for name, data in members(path).items()}
    write_zip(path, padded, zipfile.ZIP_DEFLATED)
    with pytest.raises(loader.FormatError, match="inflates past the limit"):
        loader.load(path)
