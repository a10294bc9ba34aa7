"""The learning half of a learner: it works through stored feedback, in order, on a thread of its own."""

import json
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch

from espalier.base.errors import InputError
from espalier.base.plugins import describe_error
from espalier.online.config import OnlineConfig
from espalier.online.lessons import Feedback, Lesson, Observed
from espalier.online.policy import ChoicePolicy
from espalier.online.prompts import TaskSettings
from espalier.online.rule import OnlineRule, teach
from espalier.online.state import StateFile

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
_CLOSE_SECONDS = 60


def identity_of(config: OnlineConfig, policy: ChoicePolicy) -> dict[str, Any]:
    """What a state is tied to."""
    return {"task.rule": config.rule.name, "task.actions": list(config.task.actions)} | policy.identity()


def load_learned(file: StateFile, config: OnlineConfig, policy: ChoicePolicy) -> OnlineRule:
    """The config's rule on `policy`, as the file has them."""
    stored = file.learned()
    stored["tensors"] = stored["tensors"] and safetensors.torch.load(stored["tensors"])
    stored, rule = policy.migrated(stored), config.rule.started(policy)
    for key, value in identity_of(config, policy).items():
        if stored["identity"] is not None and (old := stored["identity"][key]) != value:
            was = "" if key.endswith(".name") else f" ({old})"
            raise InputError(f"{file.path} was made with another {key}{was}. Use that, or a new state file.")
    if stored["tensors"] is not None:
        policy.restore(stored["tensors"], stored["updates"])
    rule.memory[:] = stored["memory"]
    return rule


def feedback_of(told: Mapping[str, Any], action: int, task: TaskSettings) -> Feedback:
    """A label implies a reward and a reward a label, so that every rule learns from either."""
    support, reward = tuple(told["support"]), told["reward"]
    if reward is None:
        reward = 1.0 if support == (action,) else 0.0 if action in support else -1.0
    elif len(support) == len(task.actions):
        support = tuple(one for one in support if (one == action) == (reward > task.good_above))
    return Feedback(support, told["outcome"], reward=reward)


def lesson_of(row: Mapping[str, Any], task: TaskSettings) -> Lesson:
    action, taught = row["action"], row["content"].get("taught")
    return Lesson(
        Observed(row["context"]),
        action,
        feedback_of(row["content"], action, task),
        tuple(row["probs"]),
        tuple(row["behaviour"]),
        earlier=feedback_of(taught, action, task) if taught else None,
    )


class LessonWorker:
    def __init__(
        self,
        file: StateFile,
        config: OnlineConfig,
        policy: ChoicePolicy,
        publish: Callable[[OnlineRule], None],
    ) -> None:
        self._file, self._config, self._policy, self._publish = file, config, policy, publish
        self._working, self._news, self._is_closed = threading.Lock(), threading.Condition(), False
        self._is_idle = False
        self._reload()
        self._thread = threading.Thread(target=self._run, name="espalier-lessons", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self._news:
            self._is_idle = False
            self._news.notify_all()

    def wait(self, seconds: float | None) -> bool:
        with self._news:
            return self._news.wait_for(lambda: self._is_idle or self._is_closed, seconds) and self._is_idle

    def reset(self, deciding: Any) -> None:
        with self._working, deciding:
            self._file.reset()
            self._reload()

    def close(self) -> None:
        with self._news:
            self._is_closed = True
            self._news.notify_all()
        self._thread.join(_CLOSE_SECONDS)  # a user's rule may hang, and its lesson then waits in the file

    def _reload(self) -> None:
        self._rule = load_learned(self._file, self._config, self._policy)
        self._publish(self._rule)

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
                    if (row := self._file.next_waiting()) is not None:
                        self._learn(row)
                    is_stale = False
            except BaseException as error:
                _log.warning("Learning will be tried again, after %s", describe_error(error))
                with self._news:
                    self._news.wait_for(lambda: self._is_closed, _RETRY_SECONDS)

    def _has_work(self) -> bool:
        with self._news:
            while not self._is_closed and self._file.next_waiting() is None:
                self._is_idle = True
                self._news.notify_all()
                self._news.wait()
            return not self._is_closed

    def _learn(self, row: Mapping[str, Any]) -> None:
        try:
            fate = teach(self._rule, lesson_of(row, self._config.task), row["step"], seed=0).word
            memory = json.dumps(self._rule.memory)
        except BaseException as error:  # a user's rule that fails or exits must not end all learning
            _log.warning("The feedback on %s was not learned from: %s", row["id"], describe_error(error))
            self._reload()
            fate, memory = "failed", json.dumps(self._rule.memory)
        if fate == "ignored" and (taught := row["content"].get("taught")):
            fate = taught["fate"]
        tensors = safetensors.torch.save(self._policy.state())
        self._file.settle(row, fate.encode(errors="replace").decode(), self._policy.updates, memory, tensors)
        self._publish(self._rule)
