"""A frozen sentence encoder in the format of sentence-transformers, and the cases that it makes of texts."""

import json
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

from espalier.base.errors import InputError, NonFiniteError
from espalier.model.source_errors import explained, without_report
from espalier.online.cases.features import Arrays, case_of, digest, embedding
from espalier.online.prompts import MOST_CHARACTERS_IN_A_TOKEN

_log = logging.getLogger(__name__)

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_KEY = "cases.encoder"
_CACHED_TEXTS = 8192
_POOLINGS = {
    "mean": lambda hidden: hidden.mean(0),
    "cls": lambda hidden: hidden[0],
    "lasttoken": lambda hidden: hidden[-1],
}


class Encoder:
    """Texts are encoded one at a time on the CPU, so a text's vector never depends on what came with it."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        with explained(name, _KEY), without_report():
            self.model, report = AutoModel.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
            self._pool = _POOLINGS.get(self._pooling())
            length = self._json("sentence_bert_config.json").get("max_seq_length")
            self.tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        if self._pool is None or any(not key.startswith("pooler.") for key in report["missing_keys"]):
            raise InputError(
                f"{_KEY}={name} is no sentence encoder that this rule can run. Name a whole "
                "sentence-transformers model that pools by the mean, the first or the last token, and has no "
                f"dense layer, such as {MULTILINGUAL}."
            )
        self.model.eval().requires_grad_(False)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True
        sample = self.tokenizer.encode("a")
        own = np.flatnonzero(np.equal(sample.special_tokens_mask, 0))
        self.frame = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
        length = length or min(tokenizer.model_max_length, self.model.config.max_position_embeddings)
        self.window: int = length - sum(map(len, self.frame))
        self._unknown, self._has_warned = tokenizer.unk_token_id, False
        self._cases: LRUCache[int, Arrays] = LRUCache(_CACHED_TEXTS)
        self._lock = threading.Lock()

    def ids(self, text: str, limit: int) -> list[int]:
        size = f"{len(text):,} characters"
        if len(text) <= limit * MOST_CHARACTERS_IN_A_TOKEN:
            ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
            if len(ids) <= limit:
                return ids
            size = f"{len(ids):,} tokens"
        raise InputError(
            f"The text has {size}, and task.max_tokens is {limit}. Shorten the text, or raise that limit."
        )

    def case(self, text: str, ids: Sequence[int]) -> Arrays:
        """A lesson finds the case that its decision made, unless thousands of texts came between."""
        with self._lock:
            if (found := self._cases.get(digest(text))) is not None:
                return found
        if not self._has_warned and 2 * ids.count(self._unknown) > max(len(ids), 4):
            self._has_warned = True
            _log.warning(
                "%s=%s cannot read most of a text, and cannot learn from such texts. If they are in another "
                "language, set %s=%s and rebuild.",
                *(_KEY, self.name, _KEY, MULTILINGUAL),
            )
        with torch.no_grad():
            vector = embedding(ids, self.window, lambda part: self.pooled(self.framed(part)))
        if not np.isfinite(vector).all():
            raise NonFiniteError("The encoder's output is not finite.")
        with self._lock:
            return self._cases.setdefault(digest(text), case_of(text, ids, vector))

    def framed(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor([*self.frame[0], *ids, *self.frame[1]])

    def pooled(self, ids: Tensor) -> Tensor:
        assert self._pool is not None
        return self._pool(self.model(input_ids=ids[None]).last_hidden_state[0])  # type: ignore[no-any-return]

    def _pooling(self) -> str:
        """Empty if the model has a module that is not run here."""
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in self._json("modules.json")}
        if folders.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
            return ""
        config = self._json(f"{folders['Pooling']}/config.json")
        switches = [key.split("_")[2] for key, on in config.items() if key.startswith("pooling_mode_") and on]
        return str(config.get("pooling_mode") or "+".join(switches))

    def _json(self, file: str) -> Any:
        path = cached_file(
            self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return json.loads(Path(path).read_bytes()) if path else {}
