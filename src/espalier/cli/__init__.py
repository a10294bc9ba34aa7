"""The `espalier` command. Results go to stdout, and progress and logs to stderr."""

import io
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from espalier.base.errors import EspalierError, InputError
from espalier.base.streams import mute_closed_output
from espalier.cli import (
    cricket,
    downloading,
    inspecting,
    online,
    reporting,
    scoring,
    studies,
    tasks,
    training,
)
from espalier.config.trl_names import TRL_ADVICE


def build_app() -> App:
    app = App(
        name="espalier",
        help="Train language-model agents by reinforcement learning.",
        version=lambda: metadata.version("espalier-rl"),
        default_parameter=Parameter(negative=()),
        help_format="plaintext",
        result_action="return_value",
    )
    groups = (
        inspecting.data,
        inspecting.env,
        downloading.models,
        cricket.cricket,
        tasks.tasks,
        online.online,
    )
    for command in (*training.COMMANDS, *scoring.COMMANDS, *studies.COMMANDS, *reporting.COMMANDS, *groups):
        app.command(command)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """0 is success, 2 is bad input, and 1 is any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if "" not in sys.path:
        sys.path.append("")  # so that `package.module:Name` finds a package in the working folder
    logger, handler = logging.getLogger("espalier"), _Stderr()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return build_app()(arguments, exit_on_error=False, print_error=False) or 0
    except (CycloptsError, EspalierError) as error:
        hint = _option_hint(error) if isinstance(error, UnknownOptionError) else ""
        _tell(f"Error: {error}{hint}")
        return 2 if isinstance(error, CycloptsError | InputError) else 1
    except KeyboardInterrupt:
        _tell("Interrupted.")
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        if mute_closed_output():
            return 0
        raise
    finally:
        logger.removeHandler(handler)
        mute_closed_output()


def _option_hint(error: UnknownOptionError) -> str:
    name = (error.token.keyword or error.token.value).partition("=")[0].lstrip("-").replace("-", "_")
    is_trls = name in TRL_ADVICE and tuple(error.command_chain or ()) in (("train",), ("sft",))
    return " Settings have no dashes, as in run.steps=3." + (f" {TRL_ADVICE[name]}" if is_trls else "")


class _Stderr(logging.Handler):
    """Looks stderr up each time, as a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        _tell(f"{label}{record.getMessage()}")


def _tell(line: str) -> None:
    """A line that nobody can read must not cost any work."""
    with suppress(OSError, RuntimeError):  # the latter if a signal's handler writes during another write
        print(line, file=sys.stderr, flush=True)
