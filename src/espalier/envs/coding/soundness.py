"""Tells a task that nobody could solve here from one that an agent failed, by trying its own solution."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakValueDictionary

from espalier.base.calls import loop_set_aside
from espalier.base.keys import identity
from espalier.base.progress import progress
from espalier.envs.coding.images import UNBUILT, is_unbuilt, lacks_image
from espalier.envs.coding.settings import CodingSettings
from espalier.envs.coding.task import Task, checksums
from espalier.envs.coding.trial import by_replay, by_solution, run_trial
from espalier.envs.grade import CORES
from espalier.envs.harnessed import Verdict
from espalier.sandbox.settings import cache_folder

_log = logging.getLogger(__name__)

_DOWNLOAD = re.compile(
    r"""^[^#\n]*\b(?:
        (?:apt|apk|dnf|yum|pip[\d.]*|pipx|uv|poetry|conda|npm|pnpm|yarn|gem|cargo|go)\b.*
        \b(?:install|add|update|sync|ci|get|fetch|download)
        | git\ (?:clone|fetch|pull) | uv\ run | uvx | npx | curl | wget
    )\b""",
    re.MULTILINE | re.VERBOSE,
)
_NO_NETWORK = re.compile(
    r"(?i)failure (?:in name resolution|resolving)|(?:could not|unable to|failed to) resolve|EAI_AGAIN"
    r"|network is unreachable|name or service not known|dns error"
)
_LIKE_THIS_MACHINE = re.compile(r"(?:python|debian|ubuntu)(?:[:@]|$)")
_NEEDS_NETWORK = "Its tests download something, and get no network. Install that in its Dockerfile."

_controls: dict[str, Verdict] = {}
_trying: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


def faults_in_advance(tasks: Sequence[Task], settings: CodingSettings) -> dict[str, str]:
    """Why tasks cannot be used, by their names. Only those that give cause for doubt are tried."""
    faults = {task.name: UNBUILT for task in tasks if lacks_image(task, settings.sandbox)}
    doubted = [task for task in tasks if task.name not in faults and _is_doubted(task, settings)]
    if doubted:
        with (  # on this thread, so that a signal ends a wait for a busy cluster
            loop_set_aside(),
            asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner,
            progress("Trying", len(doubted), "tasks") as advance,
        ):
            tried = runner.run(_try_all(doubted, settings, advance))
        faults |= {task.name: fault for task, fault in zip(doubted, tried, strict=True) if fault}
    return faults


async def fault_behind(verdict: Verdict, task: Task, settings: CodingSettings) -> str | None:
    """For a trial whose tests gave no verdict or missed the network: whether they do so for the solution."""
    if "tests_output" not in verdict.notes or verdict.ending == "env_setup_failed" or not task.has_solution:
        return None
    if verdict.reward is not None and not _missed_network(verdict):
        return None
    key = _key(task, settings)
    async with _trying.setdefault(key, asyncio.Lock()):
        control = _controls.get(key) or await _control(task, settings)
        if control.ending == "env_setup_failed" or "tests_output" not in control.notes:
            return None
        fault = None
        if _missed_network(control):
            fault = _NEEDS_NETWORK
        elif control.reward is None:
            fault = f"Its own solution gets no verdict. {control.error}"
        if fault and key not in _controls:
            _log.warning("Left out the task %s: %s", task.name, fault)
        _controls[key] = control
    return fault


def remember_as_sound(task: Task, settings: CodingSettings) -> None:
    """So that no later run tries it again."""
    with suppress(OSError):
        (folder := cache_folder() / "sound").mkdir(parents=True, exist_ok=True)
        (folder / _key(task, settings)).touch()


def _is_doubted(task: Task, settings: CodingSettings) -> bool:
    is_in_doubt = _downloads(task) or (task.has_solution and _runs_on_a_stand_in(task, settings))
    return is_in_doubt and not (cache_folder() / "sound" / _key(task, settings)).exists()


async def _try_all(
    tasks: Sequence[Task], settings: CodingSettings, advance: Callable[[], None]
) -> list[str | None]:
    slots = asyncio.Semaphore(min(16, 2 * CORES))

    async def one(task: Task) -> str | None:
        async with slots:
            fault = await _fault_on_trying(task, settings)
        advance()
        return fault

    return await asyncio.gather(*map(one, tasks))


async def _fault_on_trying(task: Task, settings: CodingSettings) -> str | None:
    key = _key(task, settings)
    control = _controls.get(key) or await _control(task, settings)
    if control.ending == "env_setup_failed":
        return None  # its trials will say why
    _controls[key] = control
    if _missed_network(control):
        return _NEEDS_NETWORK
    if task.has_solution and not control.success:
        cause = UNBUILT if _runs_on_a_stand_in(task, settings) else _NEEDS_NETWORK
        return f"Its own solution fails. {cause}"
    remember_as_sound(task, settings)
    return None


async def _control(task: Task, settings: CodingSettings) -> Verdict:
    work = by_solution(task, settings.agent_timeout) if task.has_solution else by_replay({})
    verdict = await run_trial(task, settings.sandbox, work)
    return replace(
        verdict, notes={name: text for name, text in verdict.notes.items() if name == "tests_output"}
    )


def _downloads(task: Task) -> bool:
    return any(_DOWNLOAD.search(file.read_text(errors="replace")) for file in task.folder.glob("tests/*.sh"))


def _runs_on_a_stand_in(task: Task, settings: CodingSettings) -> bool:
    """Whether this machine's system takes the place of an image that may hold other programs."""
    is_plain = task.dockerfile is not None and _LIKE_THIS_MACHINE.match(task.dockerfile.base)
    return not is_plain and is_unbuilt(task, settings.sandbox)


def _missed_network(verdict: Verdict) -> bool:
    return not verdict.success and bool(_NO_NETWORK.search(verdict.notes.get("tests_output", "")))


def _key(task: Task, settings: CodingSettings) -> str:
    sandbox = [settings.sandbox.model_dump(mode="json"), is_unbuilt(task, settings.sandbox)]
    return identity([task.fingerprint, task.file.model_dump(), checksums(task.folder / "solution"), sandbox])
