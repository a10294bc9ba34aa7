"""`episodes`: the best episodes of a run, as conversations that `sft` reads."""

import json
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import write_text, writing
from espalier.base.keys import identity
from espalier.chat.messages import Message, split_thinking
from espalier.chat.renderer import Renderer
from espalier.chat.reply_format import THINK
from espalier.config.model import load_config
from espalier.envs.conversations.transcript import is_learned, read_conversation
from espalier.rundir.directory import RunDirectory
from espalier.trace.record import Decision, Episode
from espalier.trace.store import read_trees

_log = logging.getLogger(__name__)

Rows = list[dict[str, Any]]


def write_episodes(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str], top: int = 1, min_reward: float | None = None
) -> Rows:
    """Write the `top` episodes of each problem in a run's traces to a JSONL file, and return the rows.

    An episode needs a return of `min_reward`. Without that it must be solved, or beat the run's mean return
    where no success is reported. Among equals the latest comes first.
    """
    directory, target = RunDirectory(run), Path(out).expanduser()
    directory.summary()
    if target.suffix != ".jsonl" or target.exists():
        raise InputError(f"--out {out} must be a new file whose name ends in .jsonl. Choose another.")
    if top < 1:
        raise InputError(f"--top {top} would write nothing. Set it to 1 or more.")
    if not (files := sorted(directory.trace_file(0).parent.glob("step-*.parquet"), reverse=True)):
        raise InputError(f"{run} has stored no episode. Train with run.trace_every above 0.")
    from espalier.workers.model_files import read_text_configs

    config = load_config(directory.config_file)
    renderers = {
        n: Renderer(v.tokenizer, config.chat, v.stop_ids) for n, v in read_text_configs(config).items()
    }
    best: dict[tuple[str, str], list[tuple[float, str, Rows]]] = defaultdict(list)
    returns: dict[str, list[float]] = defaultdict(list)  # each part of a mix has its own scale
    lost, unfit, with_success = Counter[str](), Counter[str](), set[str]()
    highest = -math.inf  # among whole episodes
    for episode in (one for file in files for tree in read_trees(file) for one in tree.episodes):
        if (reward := episode.reward) is None:
            continue
        part = episode.last.part
        if episode.weight:  # restarts would pull the mean towards the states that were in doubt
            returns[part].append(reward)
        with_success |= set() if episode.last.success is None else {part}
        kept = best[part, episode.last.problem]
        is_good = episode.last.success is not False if min_reward is None else reward >= min_reward
        if flaw := _flaw(episode):
            unfit[flaw] += 1
            continue
        highest = max(highest, reward)
        if not is_good or (len(kept) == top and reward <= kept[-1][0]):
            continue
        try:
            rows = _conversations(episode, renderers)
        except InputError as error:
            lost[str(error)] += 1
            continue
        if (key := identity(rows)) not in [other for _, other, _ in kept]:
            about = {"reward": reward, "success": episode.last.success, "problem": episode.last.problem}
            about |= {"part": part} if part else {}
            kept.append((reward, key, [row | about for row in rows]))
            kept[:] = sorted(kept, key=lambda one: -one[0])[:top]
    if lost:
        _log.warning("%d episodes are left out, most often as %s", lost.total(), lost.most_common(1)[0][0])
    rows = [row for kept in best.values() for _, _, own in kept for row in own]
    if min_reward is None:
        means = {part: fmean(own) + 1e-9 for part, own in returns.items() if part not in with_success}
        rows = [r for r in rows if r["success"] or r["reward"] > means.get(r.get("part", ""), math.inf)]
    if not rows:
        raise InputError(_why_none(run, highest, unfit, Counter() if any(best.values()) else lost))
    with writing(out):
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return rows


def _flaw(episode: Episode) -> str | None:
    """A reply that was cut off would teach the model to stop there."""
    if episode.last.error is not None:
        return f"failed: {episode.last.error}"
    if any(decision.truncated for decision in episode.decisions):
        return "had a reply cut off. Train with a higher rollout.max_tokens or rollout.context."
    return None


def _why_none(run: object, highest: float, unfit: Counter[str], lost: Counter[str]) -> str:
    if lost:
        return f"No good episode of {run} makes a conversation, most often as {lost.most_common(1)[0][0]}"
    flaws = "".join(f" Of its episodes, {count} {flaw}" for flaw, count in unfit.most_common(1))
    if highest > -math.inf:
        return (
            f"No whole episode of {run} is good enough, and their best return is {highest:g}. "
            f"Set --min-reward to the least return to take.{flaws}"
        )
    return f"{run} has no whole episode with a reward.{flaws}"


def _conversations(episode: Episode, renderers: Mapping[str, Renderer]) -> Rows:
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
