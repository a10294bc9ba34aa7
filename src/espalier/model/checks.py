"""The models that cannot be trained correctly, each refused with its cause and a way on."""

import re
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from espalier.base.errors import InputError

GGUF = "GGUF files cannot be trained. Name the model that they were made from, which has safetensors."
_CAUSAL = "Name a causal language model, such as Qwen/Qwen3-0.6B."
_SCORER = re.compile(r"For(Sequence|Token)Classification$|ForRewardModel$")
# Gemma 3's tokenizer has an image token for which its text models have no row.
_NEVER_IN_TEXT = re.compile("image|audio|video|pad", re.IGNORECASE)


def check_readable(place: str, config: Mapping[str, Any]) -> None:
    """Of a `config.json`, before transformers interprets it. `place` is the setting that named it."""
    kind = config.get("model_type")
    if kind not in CONFIG_MAPPING:
        if config.get("auto_map"):
            raise InputError(
                f"{place} needs the code in its own repository, which Espalier does not run. Name a release "
                "of it in transformers' own format, or upgrade transformers if a newer one has it."
            )
        if kind is None:
            raise InputError(f"{place} has no model_type in its config.json. Name a transformers model.")
        raise InputError(
            f"{place} has the architecture {kind}, which transformers {transformers.__version__} does not "
            "know. Run `pip install -U transformers`, or name another model."
        )
    for part in (config, config.get("text_config") or {}):
        how = part.get("quantization_config") or part.get("quantization")
        if how and not is_mxfp4(part):
            method = how.get("quant_method") if isinstance(how, Mapping) else None
            raise InputError(
                f"{place} has quantised weights{f' ({method})' * bool(method)}, which cannot be trained. "
                "Name the model that they were made from. With model.lora=true it needs far less memory."
            )


def is_mxfp4(config: Mapping[str, Any]) -> bool:
    """gpt-oss is published in no other form, and transformers unpacks it without loss."""
    return (config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def check_causal(place: str, config: Any) -> None:
    kind, text = config.model_type, config.get_text_config()
    if config.is_encoder_decoder:
        raise InputError(f"{place} is an encoder-decoder model ({kind}), which cannot be trained. {_CAUSAL}")
    # transformers gives some encoders a causal head, and leaves their attention looking both ways.
    if (
        (kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False))
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", True) is False
    ):
        raise InputError(f"{place} is an encoder ({kind}), whose tokens see the ones after them. {_CAUSAL}")
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_multimodal(config):
        raise InputError(f"{place} has the architecture {kind}, which does not generate text. {_CAUSAL}")
    if scorers := list(filter(_SCORER.search, config.architectures or ())):
        raise InputError(f"{place} is a {scorers[0]}, which scores text and does not write it. {_CAUSAL}")


def is_multimodal(config: Any) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def check_has_vocabulary(place: str, tokenizer: Any) -> None:
    """Without its files, transformers makes a tokenizer of the special tokens alone."""
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 1:
        raise InputError(
            f"{place} has no tokenizer files. Add them with `AutoTokenizer.from_pretrained(ORIGINAL)"
            ".save_pretrained(FOLDER)`."
        )


def check_embeds(place: str, model: Any, tokenizer: Any) -> None:
    rows = len(model.get_input_embeddings().weight)
    if len(tokenizer) <= rows:
        return
    for token in tokenizer.convert_ids_to_tokens(list(range(rows, len(tokenizer)))):
        if token not in tokenizer.added_tokens_encoder or not _NEVER_IN_TEXT.search(token):
            raise InputError(
                f"{place} has {len(tokenizer)} tokens and embeddings for {rows}, so it cannot read "
                f"{token!r}. Use the model's own tokenizer, or save it again after "
                "`model.resize_token_embeddings(len(tokenizer))`."
            )


def check_loaded(place: str, report: dict[str, Any], within: str = "") -> None:
    """transformers fills a weight at random if the files lack it."""
    faults = {
        "has no weights for": report["missing_keys"],
        "has another shape than its config.json gives for": [one[0] for one in report["mismatched_keys"]],
    }
    for fault, keys in faults.items():
        if key := min((key for key in keys if key.startswith(within)), default=None):
            raise InputError(
                f"{place} {fault} {key}. Name a causal language model whose files are all from one "
                "`save_pretrained`."
            )
