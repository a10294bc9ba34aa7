"""A results folder: a JSON file for each attempt at each problem, from which `eval` and `select` go on."""

import fcntl
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from espalier.base.errors import InputError
from espalier.base.files import checksum, read_record, write_text, writing
from espalier.config.model import Config, load_config
from espalier.envs.protocol import Problem
from espalier.rollout.episode_cache import EpisodeCache
from espalier.rundir.directory import FORMAT
from espalier.rundir.fingerprints import PLAYER, fingerprint
from espalier.trace.record import Decision, Episode, Tree

_log = logging.getLogger(__name__)

_ELSEWHERE = "Set eval.results to another."
_FIELDS = {"problem", "turns", "error", "success", "ending", "notes"}
_OF_TURNS = ("role", "messages", "text", "tokens", "logprobs", "truncated", "rewards", "metrics", "untrained")


class Attempts(EpisodeCache):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def open(cls, folder: Path, config: Config, checkpoint: Path | None, player: str | None) -> "Attempts":
        """Attempts by other weights, with other code or under other settings are not mixed in."""
        file, now = folder / "config.yaml", fingerprint(config, checkpoint, player)
        model = str(checkpoint.resolve()) if checkpoint else config.run.start_from or config.model.name
        if file.is_file() and (made := _provenance(file)).get("player") is not None:
            before = made.get("fingerprint") or _older_fingerprint(folder, made, now, player or model)
            if key := next((key for key, value in now.items() if before.get(key) != value), None):
                how = f"for which {key} was {before.get(key)!r}, and it is now {now[key]!r}"
                how = "by another player or other weights" if key == PLAYER else how
                raise InputError(
                    f"{folder} holds attempts {how}. Undo that, or set eval.results to another folder."
                )
        elif folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
            raise InputError(
                f"{folder} is not empty and holds no attempts. Set eval.results to another folder."
            )
        with writing(folder, _ELSEWHERE), one_at_a_time(file):
            made = {"provenance": {"format": FORMAT, "player": player or model, "fingerprint": now}}
            write_text(file, yaml.safe_dump(config.to_dict() | made, sort_keys=False, allow_unicode=True))
        stored = sum(1 for _ in folder.glob("*/trial_*.json"))
        _log.info("The attempts are kept in %s, which holds %d already.", folder, stored)
        return cls(folder)

    def take(self, problem: Problem, group: int, number: int) -> list[Decision] | None:
        """An attempt is made again if its problem has changed, or it is unscored. A failed one stands."""
        record = read_record(self._file(problem, number), _FIELDS)
        if record is None or record["problem"] != problem.id or record.get("reward") is None:
            return None
        decisions = [
            Decision(id=f"{group}/{number}/{turn}", group=group, problem=problem.id, turn=turn, **values)
            for turn, values in enumerate(record["turns"], 1)
        ]
        for before, decision in pairwise(decisions):
            decision.parent = before.id
        last = decisions[-1]
        last.ending, last.error, last.success = record["ending"], record["error"], record["success"]
        return decisions

    def put(self, problem: Problem, number: int, decisions: Sequence[Decision]) -> None:
        file, last = self._file(problem, number), decisions[-1]
        record = {
            "instance_id": problem.name,
            "problem": problem.id,
            "trial": number,
            "reward": Episode(decisions).reward,
            **{name: getattr(last, name) for name in ("success", "ending", "error", "notes")},
            "turns": [{name: getattr(decision, name) for name in _OF_TURNS} for decision in decisions],
        }
        with writing(self.folder, _ELSEWHERE):
            file.parent.mkdir(exist_ok=True)
            write_text(file, json.dumps(record, default=str))

    def put_group(self, problem: Problem, tree: Tree) -> None:
        for number, episode in enumerate(tree.episodes):
            self.put(problem, number, episode.decisions)

    def records(self) -> Iterator[dict[str, Any]]:
        return filter(
            None, (read_record(file, _FIELDS) for file in sorted(self.folder.glob("*/trial_*.json")))
        )

    def _file(self, problem: Problem, number: int) -> Path:
        name = problem.name
        is_plain = re.fullmatch(r"\w[\w .+-]{0,120}", name) and name not in ("config.yaml", "summary.csv")
        prefix = f"{problem.part}." * bool(problem.part)
        return self.folder / f"{prefix}{name if is_plain else problem.id}" / f"trial_{number}.json"


@contextmanager
def one_at_a_time(file: Path) -> Iterator[None]:
    """For a file that the shards of a selection all write."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_name(f".{file.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _older_fingerprint(
    folder: Path, made: Mapping[str, Any], now: Mapping[str, Any], player: str
) -> dict[str, Any]:
    """A folder without one names its player by a path, so only the files' times can vouch for the weights."""
    if edited := [
        n for n, hash in made.get("inputs", {}).items() if Path(n).is_file() and checksum(Path(n)) != hash
    ]:
        raise InputError(
            f"{folder} holds attempts from before {edited[0]} changed. Set eval.results to another."
        )
    first = min((file.stat().st_mtime for file in folder.glob("*/trial_*.json")), default=math.inf)
    is_same = made["player"] == player and all(
        file.stat().st_mtime <= first for file in Path(player).glob("*")
    )
    return fingerprint(load_config(folder / "config.yaml"), None, player) | {PLAYER: is_same and now[PLAYER]}


def _provenance(file: Path) -> Mapping[str, Any]:
    try:
        made = dict(yaml.safe_load(file.read_text(encoding="utf-8"))["provenance"])
    except (KeyError, TypeError, ValueError, yaml.YAMLError):
        return {}
    if made.get("format", FORMAT) > FORMAT:
        raise InputError(f"{file.parent} was written by a newer version. Upgrade Espalier.")
    return made
