"""Two rewards with TRL's signature. Each gets one list per argument, with an item for each reply."""

import re


def correct(completions, answer, **kwargs):
    """1 if the reply holds the word in the `answer` column."""
    return [float(word.lower() in _words(reply)) for reply, word in zip(completions, answer, strict=True)]


def brief(completions, **kwargs):
    """1 for one word, and less for each further word. An empty reply earns nothing."""
    counts = [len(_words(reply)) for reply in completions]
    return [max(0.0, 1 - (count - 1) / 16) if count else 0.0 for count in counts]


def _words(text):
    return re.findall(r"\w+", text.lower())
