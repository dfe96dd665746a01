"""The six model families over several devices: small versions by default, the real checkpoints with --pretrained."""

import gc
from collections import Counter

import pytest
import torch
import transformers

import loader
from tests.support import models
from tests.support.oracle import SECOND, SIMULATED, T4, assert_same, both

GPUS = (SECOND, T4) if SIMULATED else (SECOND,)
DEVICES = (*GPUS, "cpu")
CLOSE = {"atol": 2e-3, "rtol": 2e-3}


def by_hand(model):
    """Each numbered block, and each module beside them, goes to the next device in turn."""
    blocks = [name for name, _ in model.named_modules() if name.rpartition(".")[2].isdigit()]
    owners = (name.rpartition(".")[0] for name, _ in model.named_parameters(remove_duplicate=False))
    others = [name for name in owners if not any(part.isdigit() for part in name.split("."))]
    return {path: DEVICES[index % len(DEVICES)] for index, path in enumerate(dict.fromkeys(blocks + others))}


def held(module):
    """Bytes by device, of the weights' memory itself."""
    tensors = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    sizes = Counter()
    for tensor in tensors.values():
        sizes[str(tensor.device)] += tensor.nbytes
    return sizes


def allocated():
    gc.collect()
    stats = {gpu: torch.cuda.memory_stats(gpu) for gpu in GPUS if gpu.startswith("cuda")}
    return Counter({gpu: found.get("requested_bytes.all.current", 0) for gpu, found in stats.items()})


@pytest.mark.parametrize("name", models.FAMILIES)
def test_a_family_matches_eager_by_hand_and_by_auto(name, request, saved):
    model = models.build(name, request.config.getoption("--pretrained")).float()
    path, inputs = (
        saved(models.export(model, models.inputs(name, model, 2, 6))),
        models.inputs(name, model, 3, 9),
    )
    limits = dict.fromkeys(GPUS, sum(held(model).values()) // 3)
    before = allocated()
    fitted = loader.load_module(path, device_map="auto", max_memory=limits)
    for sizes in (held(fitted), allocated() - before):
        assert all(sizes[gpu] <= limits[gpu] for gpu in GPUS)
    with torch.no_grad():
        expected = model(**inputs)
        for loaded in (fitted, *both(path, device_map=by_hand(model))):
            assert set(held(loaded)) == set(DEVICES)
            output = loaded(**inputs)
            assert type(output) is type(expected)
            assert_same(output, expected, **CLOSE)


def test_a_decoder_generates_with_its_cache_split(request, saved):

    small = transformers.LlamaConfig(**{**models.FAMILIES["smollm2"].small, "num_hidden_layers": 4})
    pretrained = request.config.getoption("--pretrained")
    model = models.build("smollm2", True) if pretrained else transformers.LlamaForCausalLM(small).eval()
    model, prompt = model.float(), torch.tensor([[5, 9, 31, 7, 22]])
    decoder, expected = models.with_static_cache(model, prompt)
    call = lambda ids, start: {
        "input_ids": ids[:, start:],
        "cache_position": torch.arange(start, ids.shape[1]),
    }
    with torch.no_grad():
        calls = {"prefill": call(prompt, 0), "decode": call(prompt[:, :1], 0)}
        path = saved({name: torch.export.export(decoder, (), kwargs) for name, kwargs in calls.items()})
    layers = range(model.config.num_hidden_layers)
    manual = {f"model.model.layers.{index}": DEVICES[index * len(DEVICES) // len(layers)] for index in layers}
    limits = dict.fromkeys(GPUS, sum(held(model).values()) // 3)
    for options in ({"device_map": manual}, {"device_map": "auto", "max_memory": limits}):
        loaded = loader.load_module(path, **options)
        caches = [tensor for name, tensor in loaded.named_buffers() if "key_cache" in name]
        assert len(caches) == len(layers) and {str(cache.device) for cache in caches} == set(DEVICES)
        tokens, step, start = prompt, loaded.prefill, 0
        with torch.no_grad():
            for _ in range(8):
                logits, step, start = step(**call(tokens, start)), loaded.decode, tokens.shape[1]
                tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        assert torch.equal(tokens, expected)
