"""Small online learners, and a policy without a model that notes what it is asked."""

import functools
import json
import string
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel, BertTokenizer

from espalier.online.config import load_online_config
from espalier.online.notifications.methods import NoModel

from support.models import tiny_model

_FOLDER = tempfile.TemporaryDirectory(prefix="espalier-encoders-")


@functools.cache
def tiny_encoder(seed=0):
    """The path of a random BERT, saved as sentence-transformers would. It reads 30 letters at a time."""
    signs = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *signs, *(f"##{sign}" for sign in signs)]
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(seed)
    model = BertModel(BertConfig(vocab_size=len(tokens), max_position_embeddings=32, **sizes), False)
    for table in (model.embeddings.position_embeddings, model.embeddings.token_type_embeddings):
        table.weight.data /= 10  # so that texts with the same letters are alike, and others are not
    model.save_pretrained(folder := Path(_FOLDER.name, f"encoder-{seed}"))
    BertTokenizer(vocab={token: id for id, token in enumerate(tokens)}).save_pretrained(folder)
    modules = [
        {"type": f"models.{kind}", "path": path} for kind, path in (("Transformer", ""), ("Pooling", "1"))
    ]
    (folder / "1").mkdir()
    (folder / "1/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    (folder / "modules.json").write_text(json.dumps(modules))
    return str(folder)


def case_task(actions=("apple", "moon", "fish"), **rule):
    return {"task": {"actions": list(actions)}, "cases": {"encoder": tiny_encoder(), **rule}}


def small_task(architecture="llama", **rule):
    return {
        "model": {"name": tiny_model(architecture), "lora": {"last_layers": 1}},
        "task": {
            "prompt": "Pick.",
            "actions": {"left": "", "right": "", "stay": "wait"},
            "hindsight": "See.",
        },
        "online-sdft": {"warmup": 2, "learning_rate": 0.02, **rule},
    }


def model_with_codes(folder):
    """A tiny model in which the codes of the docs and presets are single tokens, also after a space."""
    tokenizer, lm = (
        AutoTokenizer.from_pretrained(tiny_model()),
        AutoModelForCausalLM.from_pretrained(tiny_model()),
    )
    tokenizer.add_tokens([f" {code}" for code in ("A", "B", "C", "minutes", "hours", "months")])
    lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (tokenizer, lm):
        part.save_pretrained(folder)
    return str(folder)


def small_policy(*overrides, architecture="llama"):
    return load_online_config(small_task(architecture), overrides).load_policy()


class NotingPolicy(NoModel):
    def __init__(self, probs=(0.2, 0.5, 0.3)):
        super().__init__(load_online_config("notifications-cpu", ()).task)
        self.calls, self.prompts, self._probs = [], self, probs

    def fits(self, text, examples):
        return True

    def probs(self, text, examples=()):
        self.calls.append(("probs", text, list(examples)))
        return self._probs

    def teacher_probs(self, view):
        self.calls.append(("teacher", view))
        return 0.6, 0.3, 0.1

    def update(self, rows, weights=None):
        self.updates += 1
        self.calls.append(("update", list(rows)))

    def reinforce_update(self, rows, entropy_coef):
        self.updates += 1
        self.calls.append(("reinforce", list(rows), entropy_coef))

    def of(self, kind):
        return [call[1:] for call in self.calls if call[0] == kind]
