"""What a model's small files say of it, read without the network."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_EXPERT_KEYS = (
    "num_experts",
    "n_routed_experts",
    "num_local_experts",
    "moe_intermediate_size",
    "num_experts_per_tok",
)


@dataclass(frozen=True)
class ModelFacts:
    """None is not known."""

    is_moe: bool | None = None
    kv_heads: int | None = None
    tool_format: str | None = None
    billions: float | None = None
    context: int | None = None


def read_facts(name: str) -> ModelFacts:
    template = _text(name, "chat_template.jinja") or str(
        _json(name, "tokenizer_config.json").get("chat_template")
    )
    tool_format = (
        "qwen3_coder" if "<function=" in template else "hermes" if "<tool_call>" in template else None
    )
    size = _json(name, "model.safetensors.index.json").get("metadata", {}).get("total_size")
    in_name = re.search(r"(?i)(\d+(?:\.\d+)?)b\b", Path(name).name)
    billions = size / 2e9 if size else float(in_name[1]) if in_name else None
    if not (config := _json(name, "config.json")):
        return ModelFacts(tool_format=tool_format, billions=billions)
    parts = [
        part
        for part in (config, config.get("text_config"), config.get("llm_config"))
        if isinstance(part, dict)
    ]
    is_moe = any(
        str(part.get("model_type")).endswith("_moe") or any(map(part.get, _EXPERT_KEYS)) for part in parts
    )

    def count(*keys: str) -> int | None:
        found = (part.get(key) for key in keys for part in reversed(parts))
        return next((one for one in found if isinstance(one, int)), None)

    heads = count("num_key_value_heads", "num_attention_heads")
    return ModelFacts(is_moe, heads, tool_format, billions, count("max_position_embeddings", "n_positions"))


def _text(name: str, file: str) -> str:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = Path(name, file) if Path(name).is_absolute() else try_to_load_from_cache(name, file)
        return Path(found).read_text(encoding="utf-8-sig") if isinstance(found, str | Path) else ""
    except (OSError, ValueError):
        return ""


def _json(name: str, file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_text(name, file)))
    except (TypeError, ValueError):
        return {}
