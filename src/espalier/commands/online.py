"""Edits of an online learner's log: by the service that has its state open, or else in this process."""

import json
import logging
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

import espalier
from espalier.base.errors import EspalierError, InputError
from espalier.data.table import Row
from espalier.online.config import load_online_config
from espalier.online.log import importing
from espalier.online.log.database import StateInUse
from espalier.online.log.exporting import as_dict
from espalier.online.state import StateFile, read_log

_log = logging.getLogger(__name__)

_BYTES_IN_A_REQUEST = 2**20
_POLL_SECONDS = 0.2
_ROW_OF_A_REQUEST = re.compile(r"(?:^rows, |(?<=at fault: )|(?<=\d, ))row (\d+)")


class Service:
    """A learner in another process, with the methods of one in this."""

    def __init__(self, address: str, state: str) -> None:
        self._address, self._state = address, state
        token = os.environ.get("ESPALIER_TOKEN")
        headers = {"connection": "close"} | ({"authorization": f"Bearer {token}"} if token else {})
        # A proxy that the environment names is not to see people's texts.
        self._http = httpx.Client(base_url=address, headers=headers, timeout=None, trust_env=False)

    def correct(self, id: str, correct: Sequence[str] | None, **told: Any) -> bool:
        return not self._ask("/correct", {"id": id, "correct": correct, **told})["repeat"]

    def delete(self, ids: Sequence[str] | None, *, person: str | None) -> int:
        return int(self._ask("/delete", {"ids": ids, "person": person})["deleted"])

    def retry(self) -> int:
        return int(self._ask("/retry", {})["retried"])

    def import_rows(self, rows: Sequence[Row], *, replace: bool, retired: Collection[str]) -> dict[str, int]:
        """They are checked here, where their lines are known, and then sent in parts."""
        log = read_log(self._state)
        plan = importing.planned(rows, log.actions, retired, {row.id: row for row in log.rows}, replace)
        told = [vars(part) | {"id": id, "time": None} for id, part in (plan.told | plan.corrected).items()]
        parts: list[list[dict[str, Any]]] = [[]]
        size = 0
        for row in (*told, *map(as_dict, plan.added)):
            if (size := size + (own := len(json.dumps(row)))) > _BYTES_IN_A_REQUEST:
                parts, size = [*parts, []], own
            parts[-1].append(row)
        stored = 0
        for part in filter(None, parts):
            try:
                self._ask("/import", {"rows": part, "replace": replace, "retired": list(retired)})
            except InputError as error:  # only the service can tell that a text is too long
                places = [plan.places[row["id"]] for row in part]
                kept = f" Rows stored before that: {stored:,}. Importing again will not repeat them."
                raise InputError(_with_places(str(error), places) + kept * bool(stored)) from None
            stored += len(part)
        return plan.counts()

    def rebuild(self, **request: Any) -> dict[str, Any]:
        self._ask("/rebuild", request)
        if "rebuild_error" in (status := self.wait()):
            raise InputError(status["rebuild_error"])
        return status

    def wait(self) -> dict[str, Any]:
        """For the edits alone, as a busy service may always have feedback waiting. Returns the status."""
        said = None
        while rebuilding := (status := self._ask("/status")).get("rebuilding"):
            if (obstacle := rebuilding.get("held_up_by")) not in (None, said):
                _log.warning("The service keeps trying, after %s", said := obstacle)
            time.sleep(_POLL_SECONDS)
        return status

    def _ask(self, route: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        try:
            answer = self._http.request("GET" if body is None else "POST", route, json=body)
            said: dict[str, Any] = answer.json()
        except (httpx.HTTPError, ValueError) as error:
            raise EspalierError(
                f"The service at {self._address} did not answer ({error}). What it had accepted goes on "
                "when it is next started."
            ) from None
        if answer.status_code == httpx.codes.UNAUTHORIZED:
            raise InputError(f"The service at {self._address} needs its token. Set ESPALIER_TOKEN to it.")
        if answer.is_error:
            raise (InputError if answer.is_client_error else EspalierError)(said["error"]["message"])
        return said


@contextmanager
def learner_of(source: str, settings: Sequence[str], state: str) -> Iterator[Any]:
    """The block ends when the weights have followed its edits."""
    if service := _service_of(state):
        yield service
        service.wait()
    else:
        with espalier.OnlineLearner(source, settings, state=state) as learner:
            yield learner
            learner.wait()


def import_rows(
    source: str, settings: Sequence[str], state: str, rows: str, replace: bool, retired: Collection[str]
) -> dict[str, int]:
    table = importing.read_source(rows)
    if not Path(state).expanduser().exists():
        actions = list(load_online_config(source, settings).task.actions)
        importing.planned(table, actions, retired, {}, replace)  # a bad file leaves no state behind
        StateFile(state).close()
    with learner_of(source, settings, state) as learner:
        return dict(learner.import_rows(table, replace=replace, retired=retired))


def rebuild(
    source: str, settings: Sequence[str], state: str, renamed: Sequence[str], retired: Sequence[str]
) -> dict[str, Any]:
    if bad := [pair for pair in renamed if "=" not in pair]:
        raise InputError(f"--renamed {bad[0]} lacks the new name. Write it as OLD=NEW.")
    names = {old: new for old, _, new in (pair.partition("=") for pair in renamed)}
    if (service := _service_of(state)) is None:
        return espalier.rebuild_online(source, settings, state=state, renamed=names, retired=retired)
    from espalier.online.service import config_checksum

    return service.rebuild(renamed=names, retired=retired, config_checksum=config_checksum(source, settings))


def _with_places(message: str, places: Sequence[str]) -> str:
    """The service counts the rows of a request, which are neither all of the file's nor in their order."""
    return _ROW_OF_A_REQUEST.sub(lambda found: places[int(found[1]) - 1], message)


def _service_of(state: str) -> Service | None:
    try:
        StateFile(state, must_exist=True).close()
    except StateInUse as error:
        if not error.address:
            raise
        return Service(error.address, state)
    return None
