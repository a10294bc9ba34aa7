"""The `env` section for coding tasks."""

from typing import Annotated

from pydantic import field_validator

from espalier.base.locations import LocalPath
from espalier.base.settings import OPERATIONAL, SOURCE_CODE, Several
from espalier.envs.harnessed import HarnessedSettings
from espalier.sandbox.settings import SandboxSettings, Seconds


class CodingSettings(HarnessedSettings):
    harness: str = "simple"
    """This coding agent (harness) works on each task.

    It is `simple`, `mini-swe-agent`, `openhands`, `claude-code`, `opencode`, or any shell command.
    """
    harness_args: str = ""
    """These arguments are added to the harness's command, as a shell would read them."""
    harness_files: Annotated[Several[LocalPath], SOURCE_CODE] = ()
    """These files and folders are copied into the sandbox, under /harness."""
    harness_home: LocalPath | None = None
    """The harness is installed in this virtual environment or npm prefix. By default it is found on PATH."""
    agent_timeout: Seconds = 2400
    """In training, the harness may work on one task for this many seconds."""
    eval_agent_timeout: Seconds | None = 4800
    """In evaluation, the harness may work on one task for this many seconds.

    A task's own limit applies where it is lower.
    """
    sandbox: Annotated[SandboxSettings, OPERATIONAL] = SandboxSettings()

    @field_validator("sandbox", mode="before")
    @classmethod
    def _accept_a_backend(cls, sandbox: object) -> object:
        return {"backend": sandbox} if isinstance(sandbox, str) else sandbox
