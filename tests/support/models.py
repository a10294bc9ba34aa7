"""Tiny random models of real architectures, with a real byte-level tokenizer."""

import asyncio
import copy
import functools
import importlib.util
import json
import re
import tempfile
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from espalier.model.load import load_policy
from espalier.model.settings import ModelSettings
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.settings import SamplerSettings

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,  # the least that FlexAttention takes
    "initializer_range": 0.15,
}
_WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.08}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {
    **_WINDOWS,
    "num_hidden_layers": 4,
    "layer_types": _WINDOWS["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 512,
    "final_logit_softcapping": 30.0,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 4,
}
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "sliding": ("mistral", {"sliding_window": 5}),
    "mixed-windows": (
        "gemma3_text",
        {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "scaled-logits": ("granite", {"logits_scaling": 3.0}),
    "experts": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    # vLLM's kernels for the CPU need wider heads.
    "wide": ("llama", _WIDE),
    "wide-experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, **_WIDE},
    ),
    "capped-attention": ("gemma2", {"attn_logit_softcapping": 5.0}),
    "recurrent": ("mamba", {"state_size": 4}),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "gated-delta": ("qwen3_5_text", _DELTA | _MROPE),
    "gated-delta-experts": ("qwen3_5_moe_text", _DELTA | _MROPE | _SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED_EXPERT),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWS}),
    "long-rope": (
        "phi3",
        {
            "num_attention_heads": 2,
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "longrope",
                "factor": 64.0,
                "rope_theta": 10000.0,
                "short_factor": [1.0] * 8,
                "long_factor": [2.0 + n for n in range(8)],
            },
        },
    ),
    "mamba2-hybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 48,
            "mamba_n_heads": 4,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
        },
    ),
    # Checkpoints with a vision tower beside the language model.
    "gated-delta-vision": ("qwen3_5", {"vision_config": _QWEN_VISION, **_DELTA, **_MROPE}),
    "gated-delta-experts-vision": (
        "qwen3_5_moe",
        {"vision_config": _QWEN_VISION, **_DELTA, **_MROPE, **_SHARED_EXPERT},
    ),
    "wide-gated-delta-vision": (
        "qwen3_5",
        {
            "vision_config": _QWEN_VISION | {"hidden_size": 64, "out_hidden_size": 128},
            **_DELTA | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            "rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [4, 2, 2]},
            **_WIDE,
        },
    ),
    "gemma3-vision": ("gemma3", {"vision_config": _VISION | {"image_size": 64}, **_WINDOWS}),
    "gemma4-vision": ("gemma4", {"vision_config": _VISION | {"position_embedding_size": 16}, **_GEMMA4}),
}
_END_TOKENS = {
    # By the start of a template's name: the tokenizer's BOS and EOS, then the other ends of generation.
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"),
    ("gemma4", "diffusion_gemma"): ("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>"),
    "glm": (None, "<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|startoftext|>", "<|return|>", "<|endoftext|>", "<|call|>"),
    ("idefics", "smolvlm"): ("<s>", "<end_of_utterance>"),
    "inkling": (None, "<|content_model_end_sampling|>"),
    "laguna": ("<s>", "</s>", "</assistant>"),
    "lfm2": ("<|startoftext|>", "<|im_end|>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ("mistral", "llava"): ("<s>", "</s>"),
    "muse": ("<|begin_of_text|>", "<|eot|>"),
    "olmo3": (None, "<|endoftext|>", "<|im_end|>"),
    ("phi3", "phi4_mini"): ("<s>", "<|endoftext|>", "<|end|>"),
    "": (None, "<|im_end|>", "<|endoftext|>"),
}
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<(?:start|end)_of_\w+>|<sop>|\[gMASK]|\[/?[A-Z_]{4,}]")
_WHOLE = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_FOLDER = tempfile.TemporaryDirectory()


def make_tokenizer(template=CHATML):
    """Every byte is a token, and so is `up`."""
    backend = _bytes()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def family_tokenizer(name, corpus=()):
    """With TRL's template `name`, whose markers are tokens. `<think>` is one too, but not special."""
    template, backend, (bos, *ends) = trl_template(name), _bytes(corpus), _end_tokens(name)
    backend.add_special_tokens(sorted({*_SPECIAL.findall(template), *ends, *filter(None, [bos])}))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted({*_WHOLE.findall(template)})])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=ends[0], pad_token=ends[0], chat_template=template
    )


def family_stop_ids(name, tokenizer):
    """What the family's `generation_config.json` lists."""
    return tokenizer.convert_tokens_to_ids(list(_end_tokens(name)[1:]))


def _end_tokens(name):
    return next(tokens for start, tokens in _END_TOKENS.items() if name.startswith(start))


def _bytes(corpus=()):
    """Trained on the files in `corpus`, it makes a long prompt of their words far shorter."""
    vocabulary = {
        symbol: index for index, symbol in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "up"])
    }
    backend = Tokenizer(models.BPE(vocabulary, [("u", "p")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if corpus:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
        backend.train(list(map(str, corpus)), trainer)
    return backend


def trl_template(name):
    return (_trl_templates() / f"{name}.jinja").read_text()


def trl_template_names():
    """Those of real models, without TRL's own variants for training."""
    return sorted(p.stem for p in _trl_templates().glob("*.jinja") if not p.stem.endswith("_training"))


def _trl_templates():
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


@functools.cache
def tiny_model(architecture="llama", seed=0, context=4096, template=None, corpus=()):
    """The path of a saved model. `template` is one of `trl_template_names()`, or else ChatML."""
    kind, extra = ARCHITECTURES[architecture]
    folder = Path(_FOLDER.name) / "-".join(
        filter(None, [f"{architecture}-{seed}-{context}", template, corpus and "words"])
    )
    tokenizer = family_tokenizer(template, corpus) if template else make_tokenizer()
    text = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": context,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.eos_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        **_SIZES,
        **copy.deepcopy(extra),
    }
    torch.manual_seed(seed)
    if vision := text.pop("vision_config", None):
        config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text))
    if template:
        model.generation_config = GenerationConfig(eos_token_id=family_stop_ids(template, tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if vision:
        (folder / "preprocessor_config.json").write_text(json.dumps({"patch_size": vision["patch_size"]}))
    return str(folder)


def tiny_policy(architecture="llama", seed=0, **settings):
    settings = {"precision": "fp32", "device": "cpu", **settings}
    return load_policy(ModelSettings(name=tiny_model(architecture, seed), **settings), trainable=True)


def sample_all(policy, requests, sampler=None, **settings):
    sampler = sampler or BuiltinSampler(policy, SamplerSettings(**settings))

    async def gather():
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(gather())
