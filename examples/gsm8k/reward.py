"""Rewards for GSM8K, whose `answer` column ends with a line such as `#### 1,200`.

`final_answers` holds each reply without its thinking, so a number there earns nothing.
"""

import re
from decimal import Decimal

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


def correct(final_answers, answer, **kwargs):
    """1 if the last number of the reply is the last number of the solution."""
    pairs = zip(final_answers, answer, strict=True)
    return [float(_last_number(reply) == _last_number(solution)) for reply, solution in pairs]


def well_formed(final_answers, **kwargs):
    """1 if the reply ends with `####` and a number."""
    return [float(bool(re.search(rf"####\s*{NUMBER}\Z", reply))) for reply in final_answers]


def _last_number(text):
    numbers = re.findall(rf"(?<!\d){NUMBER}", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
