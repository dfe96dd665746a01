"""A language model as ``prefill`` and ``decode`` on a static cache, as the guide makes it, gives eager's tokens."""

import copy
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import loader
from tests.support.oracle import ROOT, python

transformers = pytest.importorskip("transformers")
PROMPTS = ["Once upon a time there was a", "The capital of France is"]
COUNT, LENGTH = 12, 48
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

WITHOUT_TRANSFORMERS = """
import json, sys
import tests  # for the simulated GPUs
sys.modules["transformers"] = None
import torch, loader
from tokenizers import Tokenizer

path, prompt, count, *devices = sys.argv[1:]
for device in devices:
    files, tokens = {}, []
    model = loader.load_module(path, device, extra_files=files)
    ids = Tokenizer.from_str(files["tokenizer.json"]).encode(prompt, add_special_tokens=False).ids
    with torch.inference_mode():
        logits = model.prefill(torch.tensor([ids], device=device))
        for _ in range(int(count)):
            tokens.append(logits.argmax().item())
            logits = model.decode(logits.argmax(-1, keepdim=True))
    print(json.dumps(tokens))
"""


class Eager(NamedTuple):
    model: torch.nn.Module
    tokenizer: object
    prompts: list
    replies: list


@pytest.fixture(scope="module")
def eager(request):
    if request.config.getoption("--pretrained"):
        checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    else:
        words = dict.fromkeys(f"[PAD] [UNK] [CLS] [SEP] [MASK] {' '.join(PROMPTS).lower()}".split())
        tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        # With the usual small weights, a token would hardly depend on any but the last.
        config = transformers.LlamaConfig(
            vocab_size=500, num_hidden_layers=2, initializer_range=0.3, tie_word_embeddings=True, **sizes
        )
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
    model.eval().requires_grad_(False)
    prompts = [tokenizer.encode(prompt, add_special_tokens=False) for prompt in PROMPTS]
    return Eager(model, tokenizer, prompts, [greedy(model, prompt) for prompt in prompts])


def greedy(model, prompt):
    """Without any cache."""
    text = list(prompt)
    for _ in range(COUNT):
        text.append(model(torch.tensor([text]), use_cache=False).logits[0, -1].argmax().item())
    return text[len(prompt) :]


def save(model, tokenizer, strict, path):
    wrapper = re.search(r"^class Chat.*?(?=^```)", (ROOT / "docs/generation.md").read_text(), re.M | re.S)[0]
    exec(wrapper, names := {"torch": torch, "StaticCache": transformers.StaticCache, "__name__": __name__})
    chat, ids = names["Chat"](model, LENGTH), torch.tensor([[5, 6, 7]], device=model.device)
    shapes = ({1: torch.export.Dim("prompt", max=LENGTH - 1)},)
    programs = {
        "prefill": torch.export.export(chat, (ids,), dynamic_shapes=shapes, strict=strict),
        "decode": torch.export.export(chat, (ids[:, :1].clone(),), strict=strict),
    }
    chat.cache.reset()
    loader.save(programs, path, extra_files={"tokenizer.json": tokenizer.backend_tokenizer.to_str()})
    return path


@pytest.fixture(scope="module", params=[False, True], ids=["non-strict", "strict"])
def path(request, eager, tmp_path_factory):
    return save(eager.model, eager.tokenizer, request.param, tmp_path_factory.mktemp("chat"))


@torch.inference_mode()
def generate(model, prompt):
    logits = model.prefill(torch.tensor([prompt], device=model.device))
    for _ in range(COUNT):
        yield logits.argmax().item()
        logits = model.decode(logits.argmax(-1, keepdim=True))


def held(*modules):
    """The bytes of the modules' parameters and buffers, with shared memory counted once."""
    tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def test_a_process_without_transformers_generates_eagers_tokens(path, eager):
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    printed = python(WITHOUT_TRANSFORMERS, path, PROMPTS[0], COUNT, *devices)
    assert list(map(json.loads, printed.splitlines())) == [eager.replies[0]] * len(devices)


@pytest.mark.parametrize("device", DEVICES)
def test_there_is_one_copy_of_the_weights_and_a_cache_for_each_fork(device, path, eager):
    config, weights = eager.model.config, held(eager.model)
    cache = config.num_hidden_layers * (2 * config.num_key_value_heads * LENGTH * config.head_dim * 4 + 8)
    assert sum(shard.stat().st_size for shard in path.glob("weights-*")) < 1.02 * (weights + cache)
    model = loader.load_module(path, device)
    assert held(model) == pytest.approx(weights + cache, abs=256)
    assert held(model, loader.fork(model), loader.fork(model)) == held(model) + 2 * cache


@pytest.mark.parametrize("device", DEVICES)
def test_two_forks_hold_two_conversations(device, path, eager):
    model = loader.load_module(path, device)
    turns = zip(*(generate(loader.fork(model), prompt) for prompt in eager.prompts), strict=True)
    assert list(map(list, zip(*turns, strict=True))) == eager.replies

    in_step = threading.Barrier(2, timeout=120)

    def talk(prompt):
        return [(in_step.wait(), token)[1] for token in generate(loader.fork(model), prompt)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(talk, eager.prompts)) == eager.replies
    # The model itself is still unused, and a second prompt continues the first.
    assert list(generate(model, eager.prompts[0])) == eager.replies[0]
    continued = greedy(eager.model, eager.prompts[0] + eager.replies[0] + eager.prompts[1])
    assert list(generate(model, eager.prompts[1])) == continued != eager.replies[1]


@pytest.mark.gpu
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_on_cuda_generates_there_and_on_the_cpu(strict, eager, tmp_path):
    save(copy.deepcopy(eager.model).cuda(), eager.tokenizer, strict, tmp_path)
    for device in ("cuda", "cpu"):
        assert list(generate(loader.load_module(tmp_path, device), eager.prompts[0])) == eager.replies[0]
