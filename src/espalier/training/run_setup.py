"""Opens a run's directory: locks it, checks that it is new or may be resumed, and writes its first files."""

import logging
from contextlib import ExitStack
from pathlib import Path

from espalier.base.errors import InputError
from espalier.data.memory import store_rows
from espalier.evaluate.mixture import Mixture
from espalier.rundir.directory import STAGES, RunDirectory
from espalier.rundir.held_out import write_split
from espalier.rundir.provenance import check_same_inputs, freeze, write_frozen
from espalier.rundir.resuming import Request, resumed_config
from espalier.rundir.rewinding import rewind, step_to_resume
from espalier.training.endings import explained
from espalier.training.monitor import is_all_failed
from espalier.training.recorder import Recorder

_log = logging.getLogger(__name__)

_LEFTOVERS = {STAGES, ".lock", ".summary.json.partial", ".config.yaml.partial", ".DS_Store"}


class RunSetup:
    """A new directory is made only by `create`, after the checks, so that bad input leaves nothing behind."""

    def __init__(self, directory: RunDirectory, request: Request, resume: bool, stack: ExitStack) -> None:
        self._directory, self._request, self._stack = directory, request, stack
        self._is_locked = directory.exists
        if self._is_locked:
            stack.enter_context(directory.locked())
        self.is_resumed = directory.path.exists() and check_directory(directory, resume)
        if resume and not self.is_resumed:
            _log.warning("%s holds no run to resume, so a new one starts.", directory.path)
        self.config, self._changes = (
            resumed_config(directory, request) if self.is_resumed else (request.config, [])
        )
        self._step = 0

    @property
    def is_unchanged(self) -> bool:
        """Whether it goes on from a checkpoint, with episodes as they were."""
        return bool(self._step) and not self._changes

    def check(self, problems: Mixture) -> Path | None:
        """That the inputs are the run's. Returns the checkpoint to go on from."""
        directory, self._frozen = self._directory, freeze(self.config, problems)
        stored = directory.frozen_config()["provenance"] if self.is_resumed else None
        self._frozen["provenance"]["given"] = stored.get("given") if stored else self._request.to_dict()
        if stages := self._request.stages or (stored or {}).get(STAGES):
            self._frozen["provenance"][STAGES] = list(stages)
        if self.is_resumed:
            check_same_inputs(directory, self._frozen)
            directory.checkpoints.clear_partial()
            self._step = step_to_resume(directory)
            _log.info("Resuming from step %d.", self._step)
        return directory.checkpoints.path(self._step) if self._step else None

    def create(self, problems: Mixture) -> Recorder:
        directory = self._directory
        if not self._is_locked:
            self._stack.enter_context(directory.locked())
            check_directory(directory, resume=False)  # another process may have come first
        recorder = Recorder(directory, self.config, self._step, resume=self.is_resumed)
        for change in self._changes:
            recorder.add_event(self._step, "settings", f"{change}.")
        try:
            if not self.is_resumed:
                rewind(directory, 0, "resume")
                directory.eval_file(0).unlink(missing_ok=True)
            write_frozen(directory, self._frozen)
            directory.write_summary(recorder.summary)
            store_rows(self.config.to_dict(), directory.path)
            for name, part in problems.parts.items():
                write_split(directory, part.split, name)
        except OSError as error:
            raise explained(error) from None
        return recorder


def check_directory(directory: RunDirectory, resume: bool) -> bool:
    """Whether there is a run to go on with."""
    if not directory.exists:
        names = {path.name for path in directory.path.iterdir()} if directory.path.is_dir() else {"a file"}
        if names - _LEFTOVERS and not (names - _LEFTOVERS == {"config.yaml"} and _is_frozen(directory)):
            raise InputError(f"{directory.path} is not empty and holds no run. Choose another --out.")
        return False
    summary, rows = directory.summary(), directory.metrics()
    never_began = summary.get("step") == 0 and not directory.checkpoints.steps() and not rows
    only_failed = summary.get("status") == "stopped" and rows and all(map(is_all_failed, rows))
    if (never_began or only_failed) and not resume:
        return False
    if not resume:
        raise InputError(f"{directory.path} holds another run. Choose another --out, or go on with --resume.")
    return True


def _is_frozen(directory: RunDirectory) -> bool:
    """Whether its config is one that a run wrote just before it was killed, not a user's."""
    is_locked = (directory.path / ".lock").exists()
    return is_locked and "\nprovenance:\n" in directory.config_file.read_text("utf-8")
