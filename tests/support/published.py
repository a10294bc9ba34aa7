"""The shapes of the models that the published recipes name, as folders that hold only a config.

Qwen's are those in the launch scripts of THUDM/slime, and the others those published for them.
What is not given here is transformers' default for the architecture, as is Qwen3.5's vision tower.
"""

import functools
import tempfile
from pathlib import Path

from transformers import AutoConfig

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_QWEN = {"vocab_size": 151_936, "head_dim": 128, "tie_word_embeddings": True}
_SMOL = {"vocab_size": 49_152, "tie_word_embeddings": True}
_LONG = {"max_position_embeddings": 262_144}
SHAPES = {
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", (36, 2048, 11008, 16, 2), _QWEN),
    "Qwen/Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8), _QWEN),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", (36, 2560, 9728, 32, 8), _QWEN | _LONG),
    "Qwen/Qwen3.5-4B": ("qwen3_5", (32, 2560, 9216, 16, 4), _LONG | {"tie_word_embeddings": True}),
    "Qwen/Qwen3.5-35B-A3B": ("qwen3_5_moe", (40, 2048, None, 16, 2), _LONG | {"num_experts": 256}),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", (30, 576, 1536, 9, 3), _SMOL),
    "jhu-clsp/mmBERT-base": ("modernbert", (22, 768, 1152, 12, None), {"vocab_size": 256_000}),
}
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def published_shape(name):
    kind, sizes, others = SHAPES[name]
    values = {key: size for key, size in zip(_KEYS, sizes, strict=True) if size} | others
    if kind.startswith("qwen3_5"):
        values = {"text_config": values, "tie_word_embeddings": "tie_word_embeddings" in values}
    AutoConfig.for_model(kind, **values).save_pretrained(folder := Path(_FOLDER.name, name))
    return str(folder)
