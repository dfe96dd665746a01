"""Folders that transformers' DynamoExporter writes, and its caches as inputs."""

import contextlib
import json
import shutil
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

import loader
from loader.cli.commands import app
from tests.support.editing import members, write_zip
from tests.support.oracle import SECOND, Function, assert_same, both
from tests.support.servers import serve_hub, serve_store

transformers = pytest.importorskip("transformers")
dynamo = pytest.importorskip("transformers.exporters.exporter_dynamo")
DynamicCache = transformers.DynamicCache
PROMPT = torch.tensor([[5, 9, 2, 7, 30, 4], [8, 1, 3, 3, 21, 6], [2, 2, 9, 40, 11, 7]])


@contextlib.contextmanager
def registered(how):
    """The caches as pytrees in one of the ways of transformers, or in none. Afterwards they are as before."""
    from torch.fx import _pytree as fx_pytree
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    def forget():
        for cls in [cls for cls in pytree.SUPPORTED_NODES if "Cache" in getattr(cls, "__name__", "")]:
            if cls.__module__.startswith("transformers"):
                with contextlib.suppress(KeyError):
                    pytree._deregister_pytree_node(cls)
                pytree.SUPPORTED_NODES.pop(cls, None)
                fx_pytree.SUPPORTED_NODES.pop(cls, None)

    forget()
    if how == "exporter":
        dynamo.register_pytree_node(DynamicCache)
    elif how == "executorch":
        register_dynamic_cache_export_support()
    try:
        yield
    finally:
        forget()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path, ids = tmp_path_factory.mktemp("exported"), PROMPT[:2, :4]
    with registered(None):
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        exported = dynamo.DynamoExporter().export_for_generation(
            model, inputs, dynamo.DynamoConfig(dynamic=True)
        )
        exported.save_pretrained(path)
    (path / "tokenizer.json").write_text("{}")
    (path / "notes.txt").write_text("not a part of the export")
    return path


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def positions(start, stop, device="cpu"):
    return torch.arange(start, stop).repeat(len(PROMPT), 1).to(device)


def assert_generates(prefill, decode, model, cache=None, device="cpu"):
    text = PROMPT
    output = prefill(input_ids=text.to(device), position_ids=positions(0, 6, device), cache=cache)
    for length in range(6, 9):
        logits = model(text, use_cache=False).logits[:, -1:]
        assert_same(output.logits[:, -1:], logits, device=device)
        text = torch.cat([text, logits.argmax(-1)], 1)
        step = {"input_ids": text[:, -1:].to(device), "position_ids": positions(length, length + 1, device)}
        output = decode(**step, cache=output.cache)
    return output.cache


def pairs(source, *args, **options):
    return zip(*(both(source, *args, name=name, **options) for name in ("prefill", "decode")), strict=True)


@pytest.mark.parametrize("how", [None, "exporter", "executorch"])
def test_a_real_cache_goes_in_and_what_comes_back_goes_in_again(how, folder, model):
    filled = model(PROMPT[:, :-1]).cache
    grown = model(PROMPT[:, :-1], cache=DynamicCache()).cache
    with registered(how):
        for prefill, decode in pairs(folder):
            for empty in (None, DynamicCache(), DynamicCache(config=model.config)):
                cache = assert_generates(prefill, decode, model, empty)
            assert isinstance(cache, DynamicCache) == (how == "exporter")
            assert cache.layers[0].keys.shape == (3, 2, 9, 8)
            for cache in (filled, grown):
                output = decode(input_ids=PROMPT[:, -1:], position_ids=positions(5, 6), cache=cache)
                assert_same(output.logits, model(PROMPT).logits[:, -1:])


@pytest.mark.parametrize("how", [None, "exporter"])
def test_a_cache_follows_the_program_to_another_device(how, folder, model):
    with registered(how):
        for prefill, decode in pairs(folder, SECOND):
            cache = assert_generates(prefill, decode, model, DynamicCache(), SECOND)
            assert cache.layers[0].keys.device == torch.device(SECOND)


def test_a_cache_unlike_the_example_is_refused(folder, model):
    filled, offloading = model(PROMPT).cache, model(PROMPT).cache
    offloading.offloading = True
    step = {"input_ids": PROMPT[:, :1], "position_ids": positions(6, 7)}
    for prefill, decode in pairs(folder):
        with pytest.raises(
            loader.InputError, match=r"cache.layers\[0\].keys was fixed at export and must be None"
        ):
            prefill(input_ids=PROMPT, position_ids=positions(0, 6), cache=filled)
        for cache, problem in [
            (DynamicCache(), "cache.layers must have 1 items"),
            (DynamicCache(config=model.config), "keys must hold a tensor"),
            (offloading, "cache.offloading was fixed at export"),
            (transformers.StaticCache(config=model.config, max_cache_len=8), "is a .*:StaticCache"),
            (None, "must be a .*:DynamicCache"),
        ]:
            with pytest.raises(loader.InputError, match=problem):
                decode(**step, cache=cache)


def test_an_encoder_decoder_cache_starts_without_layers(saved):
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    inputs = {"input_ids": PROMPT, "decoder_input_ids": PROMPT[:, :2].clone()}
    with registered(None):
        cache = transformers.EncoderDecoderCache(DynamicCache(config=config), DynamicCache(config=config))
        path = saved(
            dynamo.DynamoExporter().export(model, inputs | {"cache": cache}, {}).program, examples=False
        )
    for loaded in both(path):
        output = loaded(**inputs, cache=transformers.EncoderDecoderCache(DynamicCache(), DynamicCache()))
        assert_same(output.logits, model(**inputs).logits)
        assert output.cache.is_updated == {0: True}


def test_a_cache_that_was_flattened_to_keys_and_values(model, saved):
    def step(module, ids, cache):
        output = module.model(ids, cache=cache)
        return output.logits, output.cache

    length = {2: torch.export.Dim.DYNAMIC}
    with registered("executorch"):
        example = PROMPT[:, :1].clone(), model(PROMPT).cache
        shapes = ((None, [[length], [length]]),)
        path = saved(torch.export.export(Function(step, model=model), example, dynamic_shapes=shapes))
    for how in (None, "exporter", "executorch"):
        with registered(how):
            for loaded in both(path):
                cache = model(PROMPT[:, :3]).cache
                for index in (3, 4):
                    logits, cache = loaded(PROMPT[:, index : index + 1], cache)
                    assert_same(logits, model(PROMPT).logits[:, index : index + 1])
                assert isinstance(cache, DynamicCache) == (how == "executorch")


def rewrite(path, suffix, change):
    files = members(path)
    [name] = [name for name in files if name.endswith(suffix)]
    write_zip(path, files | {name: change(files[name])})


def test_a_file_cannot_make_transformers_import_what_it_names(copied, model, tmp_path, monkeypatch):
    (tmp_path / "not_to_be_imported.py").write_text("class DynamicLayer: pass")
    monkeypatch.syspath_prepend(tmp_path)
    names = b"transformers.cache_utils:DynamicLayer", b"not_to_be_imported:DynamicLayer"
    rewrite(copied / "prefill.pt2", "model.json", lambda data: data.replace(*names))
    with registered("exporter"):
        for prefill in both(copied, name="prefill"):
            output = prefill(input_ids=PROMPT, position_ids=positions(0, 6), cache=None)
            assert_same(output.cache.layers[0].keys, model(PROMPT).cache.layers[0].keys)
    assert "not_to_be_imported" not in sys.modules


def test_repeated_weights_are_one_tensor(folder, model):
    prefill, decode = loader.load_all(folder).values()
    assert_same(dict(prefill.state_dict), dict(model.state_dict()), exact=True)
    assert all(decode.state_dict[name] is tensor for name, tensor in prefill.state_dict.items())
    [weights] = loader.inspect(folder).weights
    assert weights.bytes == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def test_the_components_are_methods_on_one_set_of_weights(folder, model):
    module = loader.load_module(folder)
    assert list(module.state_dict()) == list(model.state_dict())
    assert_generates(module.prefill, module.decode, model)


def test_weights_stay_apart_if_the_components_are_not_one_model(copied):
    rewrite(copied / "decode.pt2", "weight_1", lambda data: bytes(len(data)))
    prefill, decode = loader.load_all(copied).values()
    assert not any(decode.state_dict[name] is tensor for name, tensor in prefill.state_dict.items())
    assert sum(not torch.equal(decode.state_dict[name], t) for name, t in prefill.state_dict.items()) == 1


def test_a_component_that_is_a_submodule_shares_its_weights(tmp_path):
    towers = {"text": torch.nn.Linear(4, 4), "a": torch.nn.LayerNorm(4), "b": torch.nn.LayerNorm(4)}
    whole = Function(lambda s, x: s.text(s.a(x) + s.b(x)), **towers)
    components = {"text": whole.text, "b": whole.b, "whole": whole}
    for name, module in components.items():
        torch.export.save(torch.export.export(module, (torch.ones(2, 4),)), tmp_path / f"{name}.pt2")
    listing = {
        "export_format": "dynamo",
        "components": {name: {"file": f"{name}.pt2"} for name in components},
    }
    (tmp_path / "export.json").write_text(json.dumps(listing))
    text, b, whole = (program.state_dict for program in loader.load_all(tmp_path).values())
    assert text["weight"] is whole["text.weight"] and text["bias"] is whole["text.bias"]
    # Two submodules look like this one.
    assert b["weight"] is not whole["a.weight"] and b["weight"] is not whole["b.weight"]


def test_convert_stores_the_weights_once_and_keeps_the_configuration(folder, model, tmp_path):
    from typer.testing import CliRunner

    target, files = tmp_path / "artifact", {}
    assert CliRunner().invoke(app, ["convert", str(folder), str(target)]).exit_code == 0
    [shard] = target.glob("weights-*")
    assert shard.stat().st_size < 1.1 * sum(tensor.nbytes for tensor in model.parameters())
    prefill, decode = loader.load_all(target, extra_files=files).values()
    assert files == {
        name: (folder / name).read_text() for name in ("export.json", "config.json", "tokenizer.json")
    }
    assert all(decode.state_dict[name] is tensor for name, tensor in prefill.state_dict.items())
    assert_generates(prefill.module(), decode.module(), model, DynamicCache())


def test_verify_reads_the_copies_that_a_load_does_not(copied, model):
    assert list(loader.verify(copied).programs) == ["prefill", "decode"]
    data = (copied / "decode.pt2").read_bytes()
    weight = model.lm_head.weight.numpy().tobytes()
    (copied / "decode.pt2").write_bytes(data.replace(weight, bytes(len(weight))))
    with pytest.raises(loader.FormatError, match="decode.pt2.* fails its checksum"):
        loader.verify(copied)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"export_format": "onnx"}, loader.UnsupportedError, "'onnx'.*DynamoExporter"),
        ({"components": {}}, loader.FormatError, "a .pt2 of its own"),
        ({"components": {"a": {"file": "../decode.pt2"}}}, loader.FormatError, "in the same folder"),
        ({"components": {"a": {"file": "absent.pt2"}}}, loader.NotFoundError, "A component is missing"),
        ({"components": 3}, loader.FormatError, "export.json is not valid"),
    ],
)
def test_a_wrong_listing_is_named(change, error, message, copied):
    listing = copied / "export.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | change))
    with pytest.raises(error, match=message):
        loader.inspect(copied)


@pytest.mark.servers
def test_from_the_hub_and_then_offline(folder, model, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with serve_hub() as hub:
        hub.commits["0" * 40] = {f"onward/{path.name}": path.read_bytes() for path in folder.iterdir()}
        options = {"storage_options": {"endpoint": hub.url, "cache_dir": tmp_path, "token": "test"}}
        for offline in (False, True):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
            hub.log.clear()
            files = {}
            prefill, decode = loader.load_all("hf://org/repo/onward", extra_files=files, **options).values()
            assert_generates(prefill.module(), decode.module(), model)
            assert list(files) == ["export.json", "config.json", "tokenizer.json"]
            assert bool(hub.log) != offline and not any("notes" in path for _, path in hub.log)


@pytest.mark.servers
def test_from_a_server_the_weights_come_once(folder, model):
    with serve_store(folder.parent) as server:
        url = f"{server.url}/{folder.name}"
        assert loader.inspect(url).extra_files == ["export.json", "config.json", "tokenizer.json"]
        prefill, decode = loader.load_all(url).values()
        assert_generates(prefill.module(), decode.module(), model)
        assert server.sent[f"{folder.name}/decode.pt2"] < (folder / "decode.pt2").stat().st_size - 20_000


@pytest.mark.servers
def test_a_folder_is_published_as_an_artifact(folder):
    pytest.importorskip("huggingface_hub")
    with serve_hub() as hub:
        loader.push_to_hub(
            folder, "org/repo", examples=True, storage_options={"endpoint": hub.url, "token": "test"}
        )
        assert "graph.zip" in hub.commits[hub.refs["main"]]
