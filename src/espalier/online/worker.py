"""The learning half of a learner: on a thread of its own, it works through stored feedback and rebuilds."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from espalier.base.errors import EspalierError
from espalier.base.plugins import describe_error
from espalier.online.config import OnlineConfig
from espalier.online.log.calls import Contradiction
from espalier.online.log.learned import description_of, learned_values, load_learned, sections_of
from espalier.online.log.rebuild import Rebuild
from espalier.online.log.replay import adopt, learn
from espalier.online.state import StateFile

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
_CLOSE_SECONDS = 60
_CLOSED = "The learner was closed before its rebuild had ended."


class _Request(NamedTuple):
    rebuild: Rebuild
    future: Future[None]
    on_success: Callable[[], None]


class LessonWorker:
    """`config`, `deciding` and `lessons_seen` change together, and only while `lock` is held."""

    def __init__(self, file: StateFile, config: OnlineConfig) -> None:
        self._file, self.config, self.lock = file, config, threading.RLock()
        self.deciding = config.rule.started(config.load_policy())
        self._learning = config.rule.started(config.load_policy(twin=self.deciding.policy))
        self._working, self._news = threading.Lock(), threading.Condition()
        self._is_closed, self._is_idle, self._pauses = False, False, 0
        self._asked: _Request | None = None
        self._rebuild: Rebuild | None = None
        self._rebuild_error: str | None = None
        self._obstacle: dict[str, str] = {}
        self._reload()
        file.set("learned", **description_of(config, self._learning.policy))
        self._thread = threading.Thread(target=self._run, name="espalier-lessons", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self._news:
            self._is_idle = False
            self._news.notify_all()

    def wait(self, seconds: float | None) -> bool:
        return self._wait_for(lambda: self._is_idle, seconds)

    def follow_edits(self, *, wait: bool) -> None:
        """With `wait`, until the weights follow from the edits so far, and what they deleted is erased."""

        def is_done() -> bool:
            return (edits := self._file.edits())["learned"] >= made and not edits["unerased"]

        made = self._file.edits()["made"]
        self.wake()
        if wait and not self._wait_for(is_done, None):
            raise EspalierError(f"{_CLOSED} It starts again when {self._file.path} is next opened.")

    def rebuild(
        self, config: OnlineConfig, renamed: Mapping[str, str], on_success: Callable[[], None] = lambda: None
    ) -> Future[None]:
        """The model is loaded by the caller, who is thus told if it cannot be."""
        twin = self.deciding.policy if _models(config) == _models(self.config) else None
        rebuild, future = Rebuild(config, renamed, twin, is_strict=True), Future[None]()
        with self._news:
            if self._asked is not None:
                raise Contradiction("Another rebuild is under way. Ask again when it has ended.")
            self._file.set("edits", rebuild={"config": sections_of(config), "renamed": renamed})
            self._asked, self._rebuild_error = _Request(rebuild, future, on_success), None
            self.wake()
        return future

    def status(self) -> dict[str, Any]:
        """Nothing, unless a rebuild is under way or the last one failed."""
        with self._news:
            edits, rebuild = self._file.edits(), self._rebuild
            if self._asked or edits["made"] > edits["learned"] or edits["unerased"]:
                done, total = (rebuild.done, rebuild.total) if rebuild else (0, 0)
                return {"rebuilding": {"done": done, "of": total} | self._obstacle}
            return {"rebuild_error": self._rebuild_error} if self._rebuild_error else {}

    def reset(self) -> None:
        with self.paused(), self.lock:
            self._file.reset()
            self._reload()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """After the lesson in hand. A rebuild starts again afterwards."""
        with self._news:
            self._pauses += 1
        try:
            with self._working:
                yield
        finally:
            with self._news:
                self._pauses -= 1
                self.wake()

    def close(self) -> None:
        with self._news:
            self._is_closed = True
            self._news.notify_all()
        self._thread.join(_CLOSE_SECONDS)  # a user's rule may hang, and its lesson then waits in the file
        self._answer(EspalierError(f"{_CLOSED} It is as it was before."))

    def _wait_for(self, is_done: Callable[[], bool], seconds: float | None) -> bool:
        with self._news:
            self._news.wait_for(lambda: self._is_closed or is_done(), seconds)
            return self._is_idle if self._is_closed else is_done()

    def _reload(self) -> None:
        self._learning = load_learned(self._file, self.config, self._learning.policy)
        self._publish(self._file.learned()["lesson"])

    def _publish(self, lesson: int) -> None:
        with self.lock:
            adopt(self.deciding, self._learning)
            self.lessons_seen = lesson

    def _run(self) -> None:
        is_stale = False
        while not self._is_closed:
            try:
                if not self._has_work():
                    return
                with self._working:
                    if is_stale:
                        self._reload()
                    is_stale = True  # until the lesson is on disk
                    has_worked = self._rebuild_if_due() or self._learn_next()
                    is_stale = False
                if not (self._file.erase() or has_worked):
                    raise EspalierError(
                        "Deleted records cannot be erased while another program reads the state."
                    )
                self._obstacle = {}
            except BaseException as error:
                self._obstacle = {"held_up_by": describe_error(error)}
                _log.warning("Learning will be tried again, after %s", describe_error(error))
                self._wait_for(lambda: False, _RETRY_SECONDS)

    def _has_work(self) -> bool:
        with self._news:
            while not self._is_closed:
                edits = self._file.edits()
                is_due = self._asked or edits["made"] > edits["learned"] or edits["unerased"]
                self._is_idle = not (is_due or self._file.next_waiting())
                self._news.notify_all()
                if not (self._is_idle or self._pauses):
                    return True
                self._news.wait()
            return False

    def _learn_next(self) -> bool:
        if (waiting := self._file.next_waiting()) is None:
            return False
        taught = learn(self._learning, *waiting)
        self._file.settle({taught.lesson: taught.fate}, learned_values(self._learning, taught.lesson))
        self._publish(taught.lesson)
        return True

    def _rebuild_if_due(self) -> bool:
        asked, edits = self._asked, self._file.edits()
        if asked is None and edits["made"] == edits["learned"]:
            return False

        def must_stop() -> bool:  # one that was asked for covers the edits too
            return self._is_closed or bool(self._pauses) or self._asked is not asked

        try:
            self._rebuild = (
                asked.rebuild if asked else Rebuild(self.config, {}, self.deciding.policy, is_strict=False)
            )
            if self._rebuild.run(self._file, self.lock, must_stop, self._take_over) and asked:
                self._answer(None)
        except Exception as error:
            if asked is None:
                raise
            _log.warning("%s", error)
            known = error if isinstance(error, EspalierError) else EspalierError(describe_error(error))
            try:
                self._file.set("edits", rebuild=None)
            finally:
                self._answer(known)
        finally:
            self._rebuild = None
        return True

    def _take_over(self, rebuild: Rebuild) -> None:
        self.config, self.deciding, self._learning = rebuild.config, rebuild.deciding, rebuild.learning
        self.lessons_seen = rebuild.lesson

    def _answer(self, error: EspalierError | None) -> None:
        with self._news:
            asked, self._asked = self._asked, None
            if asked and error:
                self._rebuild_error = str(error)
                asked.future.set_exception(error)
            elif asked:
                asked.on_success()
                asked.future.set_result(None)


def _models(config: OnlineConfig) -> dict[str, Any]:
    """What the frozen weights depend on. A rule's name decides which kind of model it has."""
    return sections_of(config) | {"task": None, config.rule.name: None}
