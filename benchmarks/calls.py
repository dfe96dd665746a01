"""Time a call of a loaded module beside eager and TorchScript: python -m benchmarks.calls [MODEL ...]

The contenders take turns in one process, under no_grad, and each figure is a median. The rows for programs that
are relocated from CUDA need a GPU, or SIMCUDA_SM=90 to simulate one for the export. With --device cuda, the
models are exported on the CPU and loaded on the GPU.
"""

import argparse
import copy
import io
import statistics
import time
import warnings

import tests  # noqa: F401 (on a CUDA build without a driver, it must come before torch)

# isort: split
import torch
import transformers
from torch import nn

import loader
from benchmarks import torchscript
from tests.support import models
from tests.support.models import FirstOutput
from tests.support.oracle import IRS, all_weights, export_on_fake, in_ir, to

NARROW = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64, "vocab_size": 100}
WARM_UP = 10


class CachedDecoder(nn.Module):
    """A Llama that takes one token and its position, and keeps keys and values in buffers."""

    def __init__(self, model, length):
        super().__init__()
        self.model, config = model, model.config
        shape = 1, config.num_key_value_heads, length, config.head_dim
        for layer in range(config.num_hidden_layers):
            self.register_buffer(f"keys{layer}", torch.zeros(shape))
            self.register_buffer(f"values{layer}", torch.zeros(shape))
        self.length = length

    def forward(self, token, position):
        class Cache:
            @staticmethod
            def update(keys, values, layer, *_, **__):
                return (
                    getattr(self, f"keys{layer}").index_copy_(2, position, keys),
                    getattr(self, f"values{layer}").index_copy_(2, position, values),
                )

        mask = (torch.arange(self.length, device=position.device) <= position).view(1, 1, 1, -1)
        inputs = {"attention_mask": mask, "position_ids": position[None], "past_key_values": Cache}
        return self.model(token, **inputs, use_cache=False).logits


def llama(layers):
    config = transformers.LlamaConfig(
        **NARROW, num_hidden_layers=layers, num_key_value_heads=2, use_cache=False
    )
    return transformers.LlamaForCausalLM(config)


def decoder(layers):
    return FirstOutput(llama(layers), ["input_ids"]), (torch.randint(100, (1, 4)),)


def encoder(layers):
    model = transformers.BertModel(transformers.BertConfig(**NARROW, num_hidden_layers=layers))
    ids = torch.randint(100, (1, 8))
    return FirstOutput(model, ["input_ids", "attention_mask"]), (ids, (torch.arange(8) < 7).long()[None])


def convolutional(layers):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[layers // 2] * 2)
    model = transformers.ResNetForImageClassification(config)
    return FirstOutput(model, ["pixel_values"]), (torch.randn(1, 3, 16, 16),)


def cached(layers):
    return CachedDecoder(llama(layers), 128), (torch.tensor([[7]]), torch.tensor([5]))


def gpt2(batch):
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=4, use_cache=False))
    return FirstOutput(model, ["input_ids"]), (torch.randint(100, (batch, 128)),)


def resnet(batch):
    model = models.build("resnet", small=False)
    return FirstOutput(model, ["pixel_values"]), (torch.randn(batch, 3, 224, 224),)


HOST_BOUND = {"decoder": decoder, "encoder": encoder, "convolutional": convolutional, "static cache": cached}
COMPUTE_BOUND = {"gpt2": gpt2, "resnet": resnet}


def loaded(program, device, **options):
    stream = io.BytesIO()
    loader.save(program, stream, **options)
    return loader.load_module(io.BytesIO(stream.getvalue()), device)


def medians(contenders, args, rounds, calls):
    """Seconds for a call of each. All must agree with the first."""
    samples = {name: [] for name in contenders}
    wait = torch.cuda.synchronize if args[0].is_cuda else lambda: None
    with torch.no_grad():
        expected = next(iter(contenders.values()))(*args)
        for function in contenders.values():
            for _ in range(WARM_UP):
                torch.testing.assert_close(function(*args), expected, atol=1e-3, rtol=1e-3)
        for _ in range(rounds):
            for name, function in contenders.items():
                wait()
                start = time.perf_counter()
                for _ in range(calls):
                    function(*args)
                wait()
                samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(function, args):
    """The most that a call holds at once in tensors of its own."""
    if args[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.no_grad():
            function(*args)
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.no_grad(), torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function(*args)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def host_bound(names, layers, device):
    print(
        "| model | IR | eager, ms | TorchScript, ms | `load_module`, ms | against eager | against TorchScript |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in names:
        module, args = HOST_BOUND[name](layers)
        program = torch.export.export(module.eval(), args)
        ours = {ir: loaded(in_ir(program, ir), device) for ir in IRS}
        module, args = module.to(device), to(args, device)
        trace = torchscript.trace(copy.deepcopy(module), args)
        times = medians({"eager": module, "trace": trace, **ours}, args, rounds=60, calls=5)
        for ir in IRS:
            figures = [f"{times[key] * 1e3:.2f}" for key in ("eager", "trace", ir)]
            ratios = [f"{times[key] / times[ir]:.2f}x" for key in ("eager", "trace")]
            print("| " + " | ".join([name, ir, *figures, *ratios]) + " |", flush=True)


def compute_bound(names, device):
    print(
        "| model | traced on | eager, ms | `load_module`, ms | against eager | eager, MiB | `load_module`, MiB |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in names:
        # It takes a large batch to keep a GPU busy.
        module, args = COMPUTE_BOUND[name](1 if device == "cpu" else 64)
        ours = {"the CPU": loaded(torch.export.export(module.eval(), args), device)}
        module, args = module.to(device), to(args, device)
        if device != "cpu":
            ours["the GPU"] = loaded(torch.export.export(module, args), device)
        elif torch.cuda.is_available():
            ours["fake CUDA tensors"] = loaded(
                export_on_fake(module, args), device, weights=all_weights(module)
            )
        times = medians({"eager": module, **ours}, args, rounds=21, calls=1)
        for place, function in ours.items():
            figures = [f"{times[key] * 1e3:.1f}" for key in ("eager", place)]
            peaks = [f"{peak_bytes(contender, args) / 2**20:.1f}" for contender in (module, function)]
            ratio = f"{times['eager'] / times[place]:.2f}x"
            print("| " + " | ".join([name, place, *figures, ratio, *peaks]) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join([*HOST_BOUND, *COMPUTE_BOUND]))
    parser.add_argument("--layers", type=int, default=16, help="of the host-bound models")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    names = options.models or [*HOST_BOUND, *COMPUTE_BOUND]
    if unknown := set(names) - {*HOST_BOUND, *COMPUTE_BOUND}:
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    if chosen := [name for name in names if name in HOST_BOUND]:
        host_bound(chosen, options.layers, options.device)
        print()
    if chosen := [name for name in names if name in COMPUTE_BOUND]:
        compute_bound(chosen, options.device)


if __name__ == "__main__":
    main()
