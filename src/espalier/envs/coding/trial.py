"""One trial: a fresh sandbox, the agent's work, then the task's tests."""

import asyncio
import base64
import io
import json
import math
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

from espalier.base.threads import in_thread
from espalier.data.text import read_text
from espalier.envs.coding.changes import LARGEST_FILE, diff_of
from espalier.envs.coding.harness import FOLDER, INSTRUCTION, Harness, harness_variables
from espalier.envs.coding.images import Workspace, open_workspace
from espalier.envs.coding.task import Phase, Task, with_defaults
from espalier.envs.harnessed import Ending, ProxyAccess, Verdict
from espalier.sandbox.backend import RequestFailed, SandboxError
from espalier.sandbox.client import CommandResult, Tunnel
from espalier.sandbox.settings import Mount, SandboxSettings
from espalier.sandbox.waiting import Clock
from espalier.trace.notes import DIFF

Work = Callable[[Workspace], Awaitable[CommandResult]]

_REWARDS = "/logs/verifier"
_VERIFIER_SECONDS = 600
_KEPT_OUTPUT = 2**16
_KEPT_WORK = 2**22
_KEPT_ORIGINALS = 2**26
_IDLE = CommandResult("exited", 0, "")
_FRESH_HISTORY = """command -v git > /dev/null || exit 0
git init -q && git add -A && git -c user.name=task -c user.email= commit -q --allow-empty -m 'The task'"""
_GIT = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}


async def run_trial(
    task: Task,
    settings: SandboxSettings,
    work: Work,
    mounts: Sequence[Mount] = (),
    *,
    grade_late: bool = False,
) -> Verdict:
    """With `grade_late`, an agent that ran out of time is graded on what it had done.

    Once the agent has worked, only a sandbox that is lost or a fault of this machine excuses it.
    """
    notes: dict[str, Any] = {"task": task.name, "folder": str(task.folder)}
    start, has_begun = time.monotonic(), False
    clock = Clock(timeout := asyncio.timeout(settings.start_timeout))
    try:
        async with timeout, open_workspace(task, settings, mounts, clock) as workspace:
            with tempfile.TemporaryFile() as history:
                before = await _hide_history(workspace, history)
                await workspace.sandbox.remember(workspace.workdir, LARGEST_FILE, _KEPT_ORIGINALS)
                spent = time.monotonic() - start - clock.waited
                timeout.reschedule(asyncio.get_running_loop().time() + settings.deadline - spent)
                has_begun = True
                ran = await work(workspace)
                notes |= {"agent_output": _shortened(ran.output), "agent_end": ran.ending}
                notes["agent_status"] = ran.status
                late = "The agent ran out of time" if ran.ending == "seconds" else None
                if late and not grade_late:
                    return _failed("timeout", late, notes)
                notes |= await _keep_work(workspace, before, history)
            verdict = await _verify(task, workspace, notes)
    except TimeoutError:
        if has_begun:
            return _failed("timeout", "The sandbox passed env.sandbox.deadline", notes)
        cause = f". {clock.hindrance}" if clock.hindrance else ""
        return Verdict(
            "env_setup_failed", error=f"The sandbox passed env.sandbox.start_timeout{cause}", notes=notes
        )
    except (OSError, SandboxError) as error:
        if isinstance(error, RequestFailed) and "agent_end" in notes:
            return _failed("error", f"The tests could not be run on what the agent left. {error}", notes)
        return Verdict("env_setup_failed", error=str(error), notes=notes)
    own = {"killed": float(ran.ending in ("output", "processes", "memory")), "waited": clock.waited}
    ending = "timeout" if late and verdict.reward is not None else verdict.ending
    return replace(verdict, ending=ending, metrics={**verdict.metrics, **own})


def by_harness(task: Task, harness: Harness, link: ProxyAccess, seconds: float) -> Work:
    async def work(workspace: Workspace) -> CommandResult:
        await workspace.sandbox.copy({**harness.files, "instruction.md": task.instruction}, FOLDER)
        variables = {"HOME": f"{FOLDER}/home", **_GIT, **workspace.variables, **harness_variables(link)}
        await _make_home(workspace, f"{FOLDER}/home", task.file.agent)
        options: dict[str, Any] = {"user": task.file.agent.user, "tunnel": Tunnel(link.port, link.spent)}
        return await workspace.sandbox.run(
            harness.command, workspace.workdir, seconds, variables, stdin=INSTRUCTION, **options
        )

    return work


def by_solution(task: Task, seconds: float) -> Work:
    async def work(workspace: Workspace) -> CommandResult:
        ran = await _run_script(workspace, task, "solution", "solve.sh", task.file.solution, seconds)
        await workspace.sandbox.remove("/solution")
        return ran

    return work


def by_replay(notes: Mapping[str, Any]) -> Work:
    """Puts back what an earlier trial changed in the work folder. With no notes, it does nothing."""

    async def work(workspace: Workspace) -> CommandResult:
        if notes:
            await workspace.sandbox.remove(*(f"{workspace.workdir}/{name}" for name in notes["removed"]))
            await workspace.sandbox.put(io.BytesIO(base64.b64decode(notes["work"])), workspace.workdir)
        return _IDLE

    return work


async def _hide_history(workspace: Workspace, history: IO[bytes]) -> dict[str, int]:
    """The fix is often in it, so it waits outside, and the agent gets one fresh commit."""
    sandbox, workdir = workspace.sandbox, workspace.workdir
    stamps, histories = await sandbox.survey(workdir)
    if histories:
        await sandbox.take(workdir, histories, history)
        await sandbox.remove(*(f"{workdir}/{name}" for name in histories))
        ran = await sandbox.run(
            ["sh", "-c", _FRESH_HISTORY], workdir, _VERIFIER_SECONDS, _GIT | workspace.variables
        )
        if ran.status:
            raise SandboxError(f"The git history could not be replaced: {ran.output[-300:]}")
    return stamps


async def _keep_work(workspace: Workspace, before: Mapping[str, int], history: IO[bytes]) -> dict[str, Any]:
    """Returns what `by_replay` needs and the diff, unless that is too large, and puts the history back."""
    sandbox, workdir = workspace.sandbox, workspace.workdir
    after, histories = await sandbox.survey(workdir)
    changed = [
        name for name, stamp in after.items() if before.get(name) != stamp and "__pycache__" not in name
    ]
    try:
        await sandbox.take(workdir, changed, archive := io.BytesIO(), _KEPT_WORK)
        removed = sorted(before.keys() - after)
        kept: dict[str, Any] = {"work": base64.b64encode(archive.getvalue()).decode(), "removed": removed}
        originals = await sandbox.recall(sorted([*changed, *removed]), _KEPT_WORK)
        kept[DIFF] = await in_thread(diff_of, kept, originals, before)
    except RequestFailed:
        kept = {}
    if history.tell():
        await sandbox.remove(*(f"{workdir}/{name}" for name in histories))
        await sandbox.put(history, workdir)
    return kept


async def _verify(task: Task, workspace: Workspace, notes: dict[str, Any]) -> Verdict:
    sandbox, phase = workspace.sandbox, task.file.verifier
    notes["tests_output"] = ""
    await sandbox.remove("/tests", "/logs", FOLDER)
    await _make_home(workspace, _REWARDS, phase)
    ran = await _run_script(
        workspace, task, "tests", "test.sh", phase, phase.timeout_sec or _VERIFIER_SECONDS
    )
    notes["tests_output"] = _shortened(ran.output)
    if ran.ending == "seconds":
        return _failed("timeout", "The tests ran out of time", notes)
    if ran.ending != "exited":
        return _failed("error", f"The tests passed the limit of {ran.ending}", notes)
    if ran.status < 0:  # the code under test can write a reward, and kill the tests before they correct it
        return _failed("error", f"The tests were killed by signal {-ran.status}", notes)
    written = await sandbox.read(f"{_REWARDS}/reward.json"), await sandbox.read(f"{_REWARDS}/reward.txt")
    try:
        scores = _scores(*written, ran)
    except ValueError as error:
        return _failed("error", str(error), notes)
    reward = scores.pop("reward")
    return Verdict("agent_completed", reward, reward >= 1, metrics=scores, notes=notes)


def _failed(ending: Ending, why: str, notes: Mapping[str, Any]) -> Verdict:
    return Verdict(ending, success=False, error=why, notes=notes)


async def _run_script(
    workspace: Workspace, task: Task, folder: str, name: str, phase: Phase, seconds: float
) -> CommandResult:
    """With a home that the agent never had, and with the line ends that a shell needs."""
    await workspace.sandbox.copy({".": task.folder / folder}, f"/{folder}")
    if b"\r" in (raw := (path := task.folder / folder / name).read_bytes()) or not raw[:1].isascii():
        await workspace.sandbox.copy({name: read_text(path).replace("\r\n", "\n")}, f"/{folder}")
    variables = {"HOME": FOLDER, **_GIT, **workspace.variables, **with_defaults(phase.env)}
    return await workspace.sandbox.run(
        ["bash", f"/{folder}/{name}"], workspace.workdir, seconds, variables, user=phase.user
    )


async def _make_home(workspace: Workspace, folder: str, phase: Phase) -> None:
    await workspace.sandbox.run(["mkdir", "-p", folder], "/", _VERIFIER_SECONDS, user=phase.user)


def _scores(as_json: str | None, as_text: str | None, ran: CommandResult) -> dict[str, float]:
    """Raises `ValueError` for a reward that is missing or unreadable."""
    if as_json is None and as_text is None:
        last = ran.output.strip().rpartition("\n")[2][:200]
        raise ValueError(
            f"The tests wrote no reward.txt or reward.json in {_REWARDS}. They ended with: {last}"
        )
    try:
        given: Any = {"reward": as_text} if as_json is None else json.loads(as_json)
        scores = {name: float(value) for name, value in given.items()}
        scores = {"reward": scores.popitem()[1]} if len(scores) == 1 else scores
        if "reward" in scores and all(map(math.isfinite, scores.values())):
            return scores
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError):
        pass
    raise ValueError(f"The tests' reward is not a finite number: {(as_json or as_text or '')[:80]!r}")


def _shortened(text: str) -> str:
    if len(text) <= 2 * _KEPT_OUTPUT:
        return text
    return (
        f"{text[:_KEPT_OUTPUT]}\n[{len(text) - 2 * _KEPT_OUTPUT} characters left out]\n{text[-_KEPT_OUTPUT:]}"
    )
