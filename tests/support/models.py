"""The model families: pretrained, or as small versions with random weights."""

from typing import NamedTuple

import torch
import transformers
from torch.export import Dim

AUTO = Dim.AUTO
SMALL_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
SMALL_SEQ2SEQ = {"d_model": 32, "vocab_size": 100}


class Family(NamedTuple):
    checkpoint: str
    architecture: str
    small: dict
    inputs: str


FAMILIES = {
    "gpt2": Family(
        "openai-community/gpt2",
        "GPT2LMHeadModel",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 100},
        "text",
    ),
    "smollm2": Family(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        {**SMALL_ENCODER, "num_key_value_heads": 2, "vocab_size": 100, "tie_word_embeddings": True},
        "text",
    ),
    "bert": Family(
        "google-bert/bert-base-uncased", "BertModel", {**SMALL_ENCODER, "vocab_size": 100}, "masked"
    ),
    "vit": Family(
        "google/vit-base-patch16-224",
        "ViTForImageClassification",
        {**SMALL_ENCODER, "image_size": 32},
        "image",
    ),
    "whisper": Family(
        "openai/whisper-tiny",
        "WhisperForConditionalGeneration",
        {
            **SMALL_SEQ2SEQ,
            **{
                f"{side}_{name}": n
                for side in ("encoder", "decoder")
                for name, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
            },
            **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
            "max_source_positions": 16,
        },
        "speech",
    ),
    "resnet": Family(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        "image",
    ),
}
# Models that nothing was tuned on.
OTHERS = {
    "t5": Family("google-t5/t5-small", "T5ForConditionalGeneration", {}, "pairs"),
    "distilbert": Family("distilbert/distilbert-base-uncased", "DistilBertModel", {}, "masked"),
    "dinov2": Family("facebook/dinov2-small", "Dinov2Model", {}, "image"),
}


def build(name, pretrained=False, small=True):
    family = (FAMILIES | OTHERS)[name]
    cls = getattr(transformers, family.architecture)
    torch.manual_seed(0)
    sizes = family.small if small else {}
    model = cls.from_pretrained(family.checkpoint) if pretrained else cls(cls.config_class(**sizes))
    model.config.use_cache = False
    return model.eval()


def inputs(name, model, batch, length):
    kind, config = (FAMILIES | OTHERS)[name].inputs, model.config
    ids = torch.randint(2, 100, (batch, length))
    if kind == "image":
        side = min(getattr(config, "image_size", 64), 224)
        return {"pixel_values": torch.randn(batch, 3, side, side)}
    if kind == "speech":
        features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": features, "decoder_input_ids": ids}
    if kind == "masked":
        return {
            "input_ids": ids,
            "attention_mask": (torch.arange(length) < length - 1).long().repeat(batch, 1),
        }
    return {"input_ids": ids, **({"decoder_input_ids": ids.flip(1)} if kind == "pairs" else {})}


def halved(inputs, device):
    return {
        name: t.to(device, torch.float16 if t.is_floating_point() else t.dtype) for name, t in inputs.items()
    }


def dynamic_shapes(example):
    return {name: {0: AUTO, 1: AUTO} if tensor.dim() == 2 else {0: AUTO} for name, tensor in example.items()}


def export(model, example):
    return torch.export.export(model, (), example, dynamic_shapes=dynamic_shapes(example))


class FirstOutput(torch.nn.Module):
    """Only tensors in and out, as TorchScript and pipelining want."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def with_static_cache(model, prompt):
    """The model as a decoder with a cache of 16 tokens, and the prompt with eager's eight greedy tokens after it."""
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    expected = prompt
    with torch.no_grad():
        for _ in range(8):
            expected = torch.cat([expected, model(expected, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    model.config.use_cache = True
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 16}
    )
    return TorchExportableModuleWithStaticCache(model), expected
