"""1 if a reply's final answer is the expected one, and 0 if it is not."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from espalier.base.errors import InputError
from espalier.chat.messages import split_thinking
from espalier.data.table import shorten
from espalier.envs.grade import Grade, first_of
from espalier.envs.math import algebra
from espalier.envs.math.extract import LONGEST_ANSWER, extract_answer, marked_answer
from espalier.envs.math.normal import as_fraction, as_string, clean

SECONDS = 5.0
_LONGEST_REPLY = 1_000_000
_SHORT_REPLY_WORDS = 8
_NAMED = re.compile(r"(\\?[A-Za-z]+(?:_\w+|_\{\w+\})?)\s*(?:=|\\in\b)(.*)", re.DOTALL)
_BASE = re.compile(r"(?<=\d)_(\d+)")


def grade_math(response: str, answer: str | float, *, seconds: float = SECONDS) -> Grade:
    """`answer` is bare, or a worked solution with `####` or a box. The limit holds in any thread."""
    gold = clean(expected_answer(answer))
    found = extract_answer(split_thinking(response)[1][-_LONGEST_REPLY:])
    if found is None or not gold:
        return Grade(0.0, "no answer" if gold else "no expected answer")
    if len(found.text) > LONGEST_ANSWER:
        return Grade(0.0, "too long to be an answer", found.text[:LONGEST_ANSWER], found.found_by)
    try:
        verdict = _compare(gold, clean(found.text), seconds)
    except algebra.CheckerFault as fault:
        return Grade(None, str(fault), *found)
    return Grade(float(verdict == "same"), verdict, *found)


def expected_answer(answer: str | float) -> str:
    text = format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)
    marked = marked_answer(text)
    return (marked.text if marked else text.strip())[: LONGEST_ANSWER + 1]


def read_answer(values: Mapping[str, Any]) -> str:
    """The expected answer in a row of a file."""
    answer = first_of(values, ("answer", "final_answer", "solution"))
    if isinstance(answer, list) and all(isinstance(part, str | int | float) for part in answer):
        answer = ", ".join(map(expected_answer, answer))
    if isinstance(answer, dict | list):
        raise InputError(f"the answer is {shorten(answer)}. Give text or a number.")
    if str(answer).strip().lower() in ("nan", "n/a", "null") or re.fullmatch(r"#[A-Z/0]+[!?]?", str(answer)):
        raise InputError(
            f"the answer is {answer}, which marks a missing value. Fill it in or remove the row."
        )
    if re.fullmatch(r"-?0,\d+", str(answer)):
        raise InputError(f"the answer {answer} seems to have a decimal comma. Write decimals with a point.")
    if len(expected := expected_answer(answer)) > LONGEST_ANSWER:
        raise InputError(
            f"the answer is longer than {LONGEST_ANSWER} characters. Give the final answer alone, or box it."
        )
    return expected


def answer_symbol(output: str) -> str | None:
    """What a message answers, or None. The last line of a long one is prose, which would never repeat."""
    text = split_thinking(output)[1]
    found = extract_answer(text)
    if found is None or (found.found_by == "last_line" and len(text.split()) > _SHORT_REPLY_WORDS):
        return None
    cleaned = clean(found.text[:200])
    return as_string(cleaned) if (number := as_fraction(cleaned)) is None else str(number)


def _compare(gold: str, given: str, seconds: float) -> str:
    if as_string(gold) == as_string(given):
        return "same"
    if _name_other_things(gold, given):
        return "different"
    expected, value = as_fraction(gold), as_fraction(given)
    if expected is not None and value is not None:
        return "same" if expected == value else "different"
    if _BASE.search(gold) or _BASE.search(given):  # algebra would drop the base of 52_8
        return "same" if as_string(_BASE.sub("", gold)) == as_string(given) else "different"
    is_prose = any(re.search(r"(?<![\\{A-Za-z])[A-Za-z]{4,}|[A-Z]{3}", text) for text in (gold, given))
    if not given or is_prose:  # as a product of its letters, a word would equal its anagrams
        return "different"
    return algebra.compare(gold, given, seconds)


def _name_other_things(gold: str, given: str) -> bool:
    """As `a = 3` and `b = 3` do. `x = 2y` and `y = x/2` do not."""
    first, second = _NAMED.fullmatch(gold), _NAMED.fullmatch(given)
    if first is None or second is None:
        return False
    name = re.sub("[{}]", "", first[1]).lower()
    rest = re.sub(r"[{}]|\\(?:frac|sqrt|text)", "", second[2])
    return name != re.sub("[{}]", "", second[1]).lower() and name not in rest.lower()
