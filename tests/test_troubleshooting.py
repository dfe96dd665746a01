"""Each message that docs/troubleshooting.md quotes is one that a user gets."""

import re
import zipfile

import pytest
import torch

import loader
from tests.support.oracle import ROOT, export

X = torch.ones(3, 4)


@torch.library.custom_op("mylib::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def saved(program, name):
    loader.save(program, name)
    return name


def provoke(folder):
    """Calls that fail, in the order of the page. Each has run by the time that the next is prepared."""
    linear = torch.nn.Linear(4, 2)
    batch = torch.export.Dim("batch", max=64)
    program = torch.export.export(linear, (X,), dynamic_shapes=({0: batch},))
    module = loader.load_module(saved(program, "model"))

    loader.convert("model", "from-gpu", "cuda:0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        yield lambda: loader.load("from-gpu")
    yield lambda: loader.convert(saved(export(lambda s, x: x + 1, X.double()), "double"), "apple", "mps")

    yield lambda: module(torch.ones(3, 5))
    yield lambda: module(torch.ones(65, 4))
    yield lambda: module(X.double())
    yield lambda: module(X.to("meta"))
    yield lambda: loader.load_module(saved(torch.export.export(linear, (), {"input": X}), "keyword"))(X)
    yield lambda: loader.load_module(saved(export(lambda s, a, b: a + b, X, X), "twins"))(X, X + 1)
    yield lambda: loader.load_module(saved(torch.export.export(torch.nn.Dropout(), (X,)), "dropout")).eval()
    mixing = export(lambda s, a, b: s.mix(a, b), X, X + 1, mix=torch.nn.CosineSimilarity())
    yield lambda: loader.load_module(saved(mixing, "mixing")).mix.register_forward_hook(print)

    yield lambda: loader.load("model", weights={"weight": torch.ones(3, 4), "scale": X})
    empty = torch.export.export(torch.nn.Linear(4, 2, device="meta"), (X.to("meta"),))
    yield lambda: loader.load(saved(empty, "empty"), "cpu")

    yield lambda: loader.load(saved(export(lambda s, x: twice(x), X), "custom"))
    with torch.library._scoped_library("otherlib", "FRAGMENT") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", torch.clone, "CompositeExplicitAutograd")
        saved(export(lambda s, x: torch.ops.otherlib.same(x), X), "absent")
    yield lambda: loader.load("absent", trusted=["otherlib"])

    if hasattr(torch.jit, "save"):
        torch.jit.save(torch.jit.trace(linear, X), "legacy.pt")
    else:
        with zipfile.ZipFile("legacy.pt", "w") as archive:
            archive.writestr("legacy/constants.pkl", b"")
    yield lambda: loader.load("legacy.pt")
    torch.save(linear.state_dict(), "checkpoint.pt")
    yield lambda: loader.load("checkpoint.pt")
    [shard] = (folder / "model").glob("*.safetensors")
    yield lambda: loader.load(shard)
    content = shard.read_bytes()
    shard.unlink()
    yield lambda: loader.load("model")
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    yield lambda: loader.load("model")
    shard.write_bytes(content[:-4] + b"oops")
    yield lambda: loader.load("model")
    loader.save({"encode": program, "decode": program}, "pair")
    yield lambda: loader.load("pair")

    yield lambda: loader.save(linear, "module")
    yield lambda: loader.save(program, "model.pt2")
    (folder / "notes.zip").write_text("mine")
    yield lambda: loader.save(program, "notes.zip")


def quotations():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    found = re.findall(r"^```text\n(.*?)\n```|^\| `(.*?)` \|", page, re.MULTILINE | re.DOTALL)
    return [block or cell for block, cell in found]


def test_the_page_quotes_real_messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    messages = []
    for call in provoke(tmp_path):
        with pytest.raises(loader.LoaderError) as caught:
            call()
        messages.append(f"{caught.typename}: {caught.value}")
    for quotation, message in zip(quotations(), messages, strict=True):
        assert re.search(".*".join(map(re.escape, quotation.split("..."))), message)
