"""What vLLM is asked for a reply, and how its answer goes into the row."""

import base64
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from espalier.base.errors import EspalierError, NonFiniteError
from espalier.base.keys import derive_seed
from espalier.chat.grammar import Grammar
from espalier.sample.row import Row

_MOST_ALLOWED = 1024
_CERTAIN = -1e-4


def grammar_of(row: Row) -> Grammar | None:
    """vLLM can follow one only from its start, so such a reply is drawn whole."""
    return row.request.constraint if isinstance(row.request.constraint, Grammar) else None


def completion_request(row: Row, replays_routing: bool) -> dict[str, Any]:
    """A reply from choices goes a token at a time, so that each has its log-prob among those allowed."""
    request, known = row.request, len(row.ids)
    body = {
        "prompt": row.ids,
        "max_tokens": row.longest - known,
        "seed": derive_seed(request.seed, known),
        "temperature": request.decoding.temperature,
        "top_p": request.decoding.top_p,
        "top_k": request.decoding.top_k or -1,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "routed_experts_prompt_start": row.routed_until if replays_routing else 0,
    }
    if grammar := grammar_of(row):
        return body | {
            "prompt": list(request.context),
            "max_tokens": request.max_tokens,
            "structured_outputs": {"grammar": grammar.lark},
            "stop_token_ids": list(grammar.stops),
            "ignore_eos": False,  # it ends a match with its tokenizer's own, where the row has ours already
        }
    if row.allowed is None:
        return body
    if len(row.allowed) > _MOST_ALLOWED:
        raise EspalierError(f"vLLM chooses among at most {_MOST_ALLOWED} tokens. Offer fewer choices.")
    return body | {"max_tokens": 1, "allowed_token_ids": list(row.allowed)}


def add_completion(row: Row, choice: Mapping[str, Any], version: int) -> int:
    """Returns the number of tokens that vLLM drew."""
    tokens, grammar = choice["token_ids"] or (), grammar_of(row)
    logprobs = choice["logprobs"]["token_logprobs"] if tokens else ()
    start = len(row.request.context if grammar else row.ids)
    for place, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True), start):
        if logprob is None or not math.isfinite(logprob):
            raise NonFiniteError("The model's probabilities are not finite.")
        if row.finished:
            break
        if place < len(row.ids):  # the row has written it by itself, and the learner will take it as certain
            if token != row.ids[place] or logprob < _CERTAIN:
                raise _strayed(row, place, f"had a choice where the token {row.ids[place]} is forced")
        elif grammar and token not in (row.allowed or ()):
            raise _strayed(row, place, f"drew the token {token}, which is not allowed")
        else:  # the mean of the surprise over draws is the entropy
            row.append(token, logprob * (row.request.decoding.temperature > 0), -logprob, version)
    if grammar and not row.finished:
        raise _strayed(row, len(row.ids), "stopped before the end")
    if tokens and choice["routed_experts"]:
        routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
        row.add_routes(routes.astype(np.int16))
    return len(tokens)


def _strayed(row: Row, place: int, how: str) -> EspalierError:
    return EspalierError(
        f"vLLM does not follow a schema as the learner does. After {place - len(row.request.context)} tokens "
        f"of a reply it {how}. Set sampler.name=builtin."
    )
