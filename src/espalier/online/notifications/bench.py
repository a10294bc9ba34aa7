"""Plays methods over the same streams. A stream that is finished is not played again."""

import functools
import logging
import os
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import write_text
from espalier.base.keys import identity
from espalier.base.progress import progress
from espalier.config.layers import Overrides, Source
from espalier.online.cases.rule import Cases
from espalier.online.config import OnlineConfig, load_online_config, source_checksum
from espalier.online.notifications.harness import play_stream
from espalier.online.notifications.methods import Blind, NoModel, expand, named_rules
from espalier.online.notifications.record import record_stream
from espalier.online.notifications.results import draw_curves, summarise, tables
from espalier.online.notifications.stream import ROUTES, make_stream
from espalier.online.rule import OnlineRule
from espalier.rundir.directory import RunDirectory

_log = logging.getLogger(__name__)

MAX_STREAMS = 1000


def bench_online(
    overrides: Overrides = (),
    *,
    preset: Source = "notifications-cpu",
    methods: Sequence[str] = ("baselines", "rules"),
    seeds: int = 3,
    first_seed: int = 0,
    out: str | os.PathLike[str] = "runs/online",
) -> dict[str, dict[str, Any]]:
    """Compare online rules on the notification stream. Returns each method's results by its name.

    `out` gets a run for each method and stream, and tables.md and curves.png for the latest call.
    """
    if not 1 <= seeds <= MAX_STREAMS or first_seed < 0:
        raise InputError(f"--seeds must be from 1 to {MAX_STREAMS:,}, and --first-seed 0 or more.")
    methods = expand(methods.split(",") if isinstance(methods, str) else methods)
    config = load_online_config(preset, overrides, [one for one in methods if ":" in one])
    if tuple(config.task.actions) != ROUTES:
        raise InputError(f"The stream's task.actions are {', '.join(ROUTES)}, in that order. Use those.")
    rules, language_model = named_rules(config, methods), functools.cache(config.load_language_model)
    policy: Any
    encoding = None
    streams: dict[str, dict[int, Any]] = {name: {} for name in rules}
    for seed in range(first_seed, first_seed + seeds):  # methods share the frozen layers' work on a stream
        for name, rule in rules.items():
            key = identity([config.to_dict(rule), source_checksum(rule)])[:6]
            directory = RunDirectory(Path(out, f"{name}-{key}", f"seed-{seed}"))
            with directory.locked():
                if not directory.exists:
                    if isinstance(rule, Cases):
                        policy = encoding = rule.load_policy(config.task, twin=encoding)
                    else:
                        policy = NoModel(config.task) if isinstance(rule, Blind) else language_model()
                    _play(config, name, rule, policy, seed, directory)
            streams[name][seed] = directory.summary()["online"]
    results = summarise(streams)
    write_text(Path(out, "tables.md").expanduser(), tables(results) + "\n")
    draw_curves(streams, Path(out, "curves.png").expanduser())
    _log.info("Tables, curves and a run for each stream are in %s.", out)
    return results


def _play(
    config: OnlineConfig, name: str, rule: OnlineRule, policy: Any, seed: int, run: RunDirectory
) -> None:
    has_adapter = not isinstance(rule, Blind | Cases)
    events, start = make_stream(seed), time.perf_counter()
    with progress(f"{name}, stream {seed}", len(events), "events") as advance:
        played = play_stream(rule.started(policy), events, seed, advance)
    provenance = {
        "method": name,
        "seed": seed,
        "adapter": policy.layout() if has_adapter else None,
        "versions": {one: metadata.version(one) for one in ("espalier-rl", "torch", "transformers", "peft")},
    }
    code_ids = policy.prompts.code_ids if has_adapter else ()
    frozen = config.to_dict(rule) | {"provenance": provenance}
    record_stream(run, played, frozen, code_ids, time.perf_counter() - start)
