"""A tree's decisions as turns of a conversation, in which each tool call stands beside its result."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from espalier.chat.messages import split_thinking
from espalier.chat.tool_calls import function_of, parse_tool_calls
from espalier.trace.notes import ANSWER, CALL_IDS, RESULTS
from espalier.trace.record import Decision, Tree

Entry = dict[str, Any]
"""A message, with its `role`, `thinking`, `text` and `calls`, and the `results` that answer them."""
_LABEL = 300


def turns_of(tree: Tree) -> dict[str, dict[str, Any]]:
    """By id, what each decision was `told`, what it `said`, and its `label`. Results go with their calls."""
    said = {decision.id: _reply(decision) for decision in tree.decisions}
    by_call: dict[str, Entry] = {}
    turns: dict[str, dict[str, Any]] = {}
    for decision in tree.decisions:
        earlier = said.get(decision.notes.get("follows", decision.parent) or "")
        told = _entries(decision.messages, earlier)
        for entry in told:  # a history that was rewritten is sent whole, with the ids of earlier calls
            if entry["calls"] and (asked := by_call.get(entry["calls"][0]["id"])):
                asked["results"] = asked["results"] or entry["results"]
        by_call |= {call["id"]: said[decision.id] for call in said[decision.id]["calls"] if call["id"]}
        turns[decision.id] = {"told": told, "said": said[decision.id]}
        turns[decision.id]["label"] = label_of(decision.text, decision.notes)[:_LABEL]
    for decision in tree.decisions:
        own = said[decision.id]
        own["results"] = own["results"] or _in_order(own["calls"], decision.notes.get(RESULTS, ()))
    return turns


def texts_of(messages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """What the messages say, without their roles and keys."""
    for entry in map(_entry, messages):
        yield from (entry["thinking"], entry["text"])
        for call in entry["calls"]:
            yield from (call["name"], *map(_as_text, call["arguments"].values()))


def label_of(reply: str, notes: Mapping[str, Any]) -> str:
    """On one line: each of its calls with the values of their arguments, or else its answer."""
    text, calls = parse_tool_calls(notes.get(ANSWER) or split_thinking(reply)[1] or reply, "auto")
    named = (f"{call.name}({', '.join(map(_as_text, call.arguments.values()))})" for call in calls)
    return " ".join((" ".join(named) or text).split())


def _reply(decision: Decision) -> Entry:
    thinking, answer = split_thinking(decision.text)
    text, calls = parse_tool_calls(decision.notes.get(ANSWER, answer), "auto")
    ids = [*decision.notes.get(CALL_IDS, ()), *[None] * len(calls)]
    named = [{"id": ids[n], "name": call.name, "arguments": call.arguments} for n, call in enumerate(calls)]
    return {"role": decision.role, "thinking": thinking, "text": text, "calls": named, "results": []}


def _entries(messages: Sequence[Mapping[str, Any]], earlier: Entry | None) -> list[Entry]:
    """The results among the messages go to the entry before them, which at first is the `earlier` reply."""
    entries, place = list[Entry](), 0
    while place < len(messages):
        end = next((n for n in range(place, len(messages)) if messages[n]["role"] != "tool"), len(messages))
        if end > place and (asking := entries[-1] if entries else earlier) and asking["calls"]:
            asking["results"], place = _in_order(asking["calls"], messages[place:end]), end
        else:
            entries.append(_entry(messages[place]))
            place += 1
    return entries


def _in_order(calls: Sequence[Mapping[str, Any]], results: Sequence[Mapping[str, Any]]) -> list[str | None]:
    """That of the calls, if the results name them. A call that then has none gets None."""
    named = {result.get("tool_call_id"): _content(result) for result in results}
    ids = [call["id"] for call in calls]
    if results and len(named) == len(results) and None not in named and named.keys() <= set(ids):
        return [named.get(id) for id in ids]
    return [_content(result) for result in results]


def _entry(message: Mapping[str, Any]) -> Entry:
    return {
        "role": message["role"],
        "thinking": _as_text(message.get("reasoning_content") or ""),
        "text": _content(message),
        "calls": [_call(call) for call in message.get("tool_calls") or () if isinstance(call, Mapping)],
        "results": [],
    }


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments: Any = function_of(call).get("arguments") or {}
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    arguments = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    return {"id": call.get("id"), "name": str(function_of(call).get("name")), "arguments": arguments}


def _content(message: Mapping[str, Any]) -> str:
    content = "" if message.get("content") is None else message["content"]
    if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
        return "\n".join(_as_text(part.get("text", f"[{part['type']}]")) for part in content)
    return _as_text(content)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
