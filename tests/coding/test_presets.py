"""Each real agent, unmodified, solves a task with a tool. A script writes the model's replies."""

import json

import pytest
from matplotlib.image import imsave

from espalier.chat import ToolCall, render_tool_call

from support.coding import Scripted, make_task, peer, play
from support.teams import needs_sandbox

pytestmark = needs_sandbox

WRITE = "echo done > answer.txt; echo marked-$((6 * 7))"
STEPS = {
    "mini-swe-agent": [
        ToolCall("bash", {"command": WRITE}),
        ToolCall("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}),
    ],
    "openhands": [
        ToolCall("terminal", {"command": WRITE, "security_risk": "LOW"}),
        ToolCall("finish", {"message": "Done."}),
    ],
    "claude-code": [ToolCall("Bash", {"command": WRITE}), None],
    "opencode": [ToolCall("bash", {"command": WRITE, "description": "Write it"}), None],
}


@pytest.mark.parametrize("name", STEPS)
def test_a_preset_completes_a_trial_with_a_tool(name, tmp_path):
    def reply(prompt):
        call = STEPS[name]["marked-42" in prompt]
        return render_tool_call(call) if call and "You have these tools" in prompt else "Done."

    settings = {"harness_home": str(peer(name)), "agent_timeout": 240}
    rollout = {"context": 400_000, "max_tokens": 4096, "max_turns": 6}
    (episode,) = play(make_task(tmp_path / "task"), name, Scripted(reply), rollout, **settings)
    last = episode.last
    assert (last.ending, episode.reward) == ("agent_completed", 1), (last.error, last.notes)
    assert last.notes["agent_status"] == 0
    first, second = (decision for decision in episode.decisions if decision.untrained is None)
    assert second.notes["follows"] == first.id
    assert list(second.context)[: len(first.context) + len(first.tokens)] == [*first.context, *first.tokens]


def test_claude_code_knows_the_context_and_outlives_an_image(tmp_path):
    def reply(prompt):
        is_due = "You have these tools" in prompt and "[An image was left out" not in prompt
        return render_tool_call(ToolCall("Read", {"file_path": "/app/a.png"})) if is_due else "Done."

    task = make_task(tmp_path / "task", environment__Dockerfile="FROM python:3.11\nCOPY a.png /app/\n")
    imsave(task / "environment/a.png", [[0, 1]])
    settings = {"harness_home": str(peer("claude-code")), "harness_args": "--output-format json"}
    rollout = {"context": 300_000, "max_tokens": 4096, "max_turns": 6}
    (episode,) = play(task, "claude-code", Scripted(reply), rollout, **settings)
    report = json.loads(episode.last.notes["agent_output"].splitlines()[-1])
    assert (report["result"], report["num_turns"]) == ("Done.", 2)
    assert report["modelUsage"]["policy"]["contextWindow"] == 300_000
