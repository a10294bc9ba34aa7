"""A stored episode as the conversations that the model had."""

from collections.abc import Mapping, Sequence
from typing import Any

from espalier.base.errors import InputError
from espalier.chat.messages import Message, split_thinking
from espalier.chat.renderer import Renderer
from espalier.chat.reply_format import THINK
from espalier.envs.conversations.transcript import is_learned, read_conversation
from espalier.trace.record import Decision, Episode


def conversations_of(episode: Episode, renderers: Mapping[str, Renderer]) -> list[dict[str, Any]]:
    """One for each history that the model saw, as with several roles or an agent that starts afresh."""
    by_id = {decision.id: decision for decision in episode.decisions}
    found: dict[str | None, dict[str, Any]] = {}  # by the id of the last reply
    followed, system = set[str | None](), list[Message]()
    for decision in episode.decisions:
        if not decision.tokens:  # a fixed role or an endpoint said it
            continue
        renderer = renderers.get(decision.policy) or next(iter(renderers.values()))
        if (earlier := _follows(decision, by_id)) not in found:
            row = _opening(decision, renderer, system)
            system = [message for message in row["messages"] if message["role"] == "system"]
        else:
            history = found[earlier]["messages"]
            history = _unlearned(history) if earlier in followed else history  # a shared one is learned once
            row = found[earlier] | {"messages": [*history, *_unlearned(decision.messages)]}
            followed.add(earlier)
        reply = _reply(decision, renderer, row["tools"]) | {"weight": int(not decision.untrained)}
        found[decision.id] = row | {"messages": [*row["messages"], reply]}
    whole = [row for id, row in found.items() if id not in followed]
    return [read_conversation(row) for row in whole if any(map(is_learned, row["messages"]))]


def _unlearned(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    return [{**message, **({"weight": 0} if message["role"] == "assistant" else {})} for message in messages]


def _follows(decision: Decision, by_id: Mapping[str, Decision]) -> str | None:
    """The id of the reply whose history it goes on with."""
    if "follows" in decision.notes:
        return decision.notes["follows"] and str(decision.notes["follows"])
    if (parent := by_id.get(decision.parent or "")) is None or len(decision.context) <= len(parent.context):
        return None
    before = [*parent.context, *parent.tokens[:-1]]
    is_new = any(message["role"] == "system" for message in decision.messages[:1])
    return parent.id if not is_new and [*decision.context][: len(before)] == before else None


def _opening(decision: Decision, renderer: Renderer, system: list[Message]) -> dict[str, Any]:
    """Checked against the ids that the model saw. With `rollout.history=state` it saw the `system` too."""
    tools, seen = decision.notes.get("tools"), renderer.decode([*decision.context])
    messages = _unlearned(decision.messages)
    as_state = [*system, *(m | {"role": "user"} if m["role"] == "tool" else m for m in messages)]
    for own in (as_state, messages) if decision.parent and "follows" not in decision.notes else (messages,):
        if seen.startswith(renderer.decode(renderer.opening(own, "", tools))):
            return {"messages": own, "tools": tools}
    raise InputError("the trace does not hold all of the prompt, such as its tools.")


def _reply(decision: Decision, renderer: Renderer, tools: Any) -> Message:
    opened = renderer.opens_thinking([*decision.context]) and not decision.text.startswith(THINK)
    text = renderer.format.standard(decision.text, opened, tools)
    thinking, text = split_thinking(text) if text.lstrip().startswith(THINK) else ("", text)
    return {"role": "assistant", "content": text, "reasoning_content": thinking}
