"""A reply that is one well-formed tool call, or JSON that fits a schema, as the tokens that may come next."""

import functools
import json
import re
from array import array
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from espalier.base.errors import InputError
from espalier.chat.call_rules import CallRules
from espalier.chat.reply_format import ReplyFormat
from espalier.chat.template import MARK
from espalier.chat.tool_calls import Schema, function_of

Ids = tuple[int, ...]
Source = tuple[Sequence[Schema], bool, bool, Schema | None]
"""The arguments of `one_call`, from which another process can make a grammar again."""


class Constraint(Protocol):
    def after(self, tokens: Sequence[int]) -> Sequence[int]:
        """The ids that may follow, in rising order. Empty once the reply is complete."""


class Grammars:
    """Those of one tokenizer."""

    def __init__(self, tokenizer: Any, format: ReplyFormat) -> None:
        from llguidance.hf import from_tokenizer

        self._vocabulary = from_tokenizer(tokenizer, eos_token=format.call_stop_id, slices=[])
        self._format = format
        self._tags = {  # those that llguidance matches by id alone
            token.content: id
            for id, token in tokenizer.added_tokens_decoder.items()
            if token.special or re.fullmatch("<.+>", token.content)
        }
        self._compiled = functools.lru_cache(maxsize=64)(self._compile)

    def one_call(
        self,
        tools: Sequence[Schema],
        with_optional: bool,
        opened: bool = False,
        or_json: Schema | None = None,
    ) -> "Grammar":
        """Its prompt may have `opened` the thinking. An answer that fits `or_json` may stand for the call."""
        return self._compiled(json.dumps([[*map(function_of, tools)], with_optional, opened, or_json]))

    def bytes_of(self, token: int) -> bytes:
        """Exact, even where the token is a part of a character."""
        return bytes(self._vocabulary.decode_bytes([token])) if token < self._vocabulary.vocab_size else b""

    def _compile(self, source: str) -> "Grammar":
        from llguidance import LLMatcher

        tools, with_optional, opened, schema = json.loads(source)
        format, stops = self._format, [self._format.call_stop_id]
        rules = CallRules(lambda call: format.one_call(call, opened), self._tags)
        ways = [rules.call(tool, with_optional) for tool in tools]
        if schema is not None:
            before, _, after = format.written(MARK, opened).partition(MARK)
            own_stop = None if format.stop_id in stops else format.stop_id
            ways.append(rules.answer(before, schema, after, own_stop))
            stops.append(format.stop_id)
        lark = rules.any_of(ways)
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            reason = " ".join(matcher.get_error().split())[:300]
            if schema is not None:
                whose = "reply's schema, or that of a tool beside it," if tools else "reply's schema"
                raise InputError(f"The {whose} cannot be enforced: {reason}. Simplify it.")
            raise InputError(
                f"The tools' schemas cannot be enforced: {reason}. Simplify them, or leave calls "
                "unconstrained."
            )
        return Grammar(matcher, lark, stops, (tools, with_optional, opened, schema))


class Grammar:
    def __init__(self, matcher: Any, lark: str, stops: Sequence[int], source: Source) -> None:
        """The first of the `stops` follows a complete match. Any other is a part of the grammar."""
        self._start, self.lark, self.stops, self.source = matcher, lark, stops, source
        self._state = functools.lru_cache(maxsize=4096)(self._reach)

    def after(self, tokens: Sequence[int]) -> Sequence[int]:
        return () if tokens and tokens[-1] in self.stops else self._state(tuple(tokens))[1]

    def _reach(self, tokens: Ids) -> tuple[Any, Sequence[int], Ids]:
        """The matcher, what it allows, and the further tokens that are forced.

        Forced text is written in its usual tokens, which need no pass of the model and have no gradient.
        """
        matcher, _, forced = self._state(tokens[:-1]) if tokens else (self._start, (), ())
        matcher = matcher.deep_copy()
        matcher.consume_tokens(list(tokens[-1:]))
        if forced := forced or tuple(matcher.compute_ff_tokens()):
            return matcher, forced[:1], forced[1:]
        return matcher, (self.stops[0],) if matcher.is_stopped() else _ids(matcher.compute_bitmask()), ()


@functools.lru_cache(maxsize=256)
def _ids(mask: bytes) -> Sequence[int]:
    """Within a string nearly every token is allowed, so equal sets are held once."""
    return array(
        "i", np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
    )
