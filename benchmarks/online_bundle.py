"""How closely a bundle follows the torch learner, and what it costs.

espalier online export notifications-cpu task.rule=cases --out runs/bundle
python benchmarks/online_bundle.py runs/bundle task.rule=cases
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from espalier.online.bundle.adapter_export import follow
from espalier.online.config import load_online_config
from espalier.online.notifications.stream import make_stream

ALONE = """
import json, re, statistics, sys, tempfile, time
from runner import Runner

with tempfile.TemporaryDirectory() as state:
    runner, deciding, learning = Runner(".", state), [], []
    for text, action in json.load(sys.stdin):
        start = time.perf_counter()
        snapshot = runner.decide(text)
        deciding.append((middle := time.perf_counter()) - start)
        if runner.learn(snapshot, runner.actions[action]) is not None:
            learning.append(time.perf_counter() - middle)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
seconds = {"decision_seconds": statistics.median(deciding), "lesson_seconds": statistics.median(learning)}
print(json.dumps(seconds | {"peak_mb": peak * 1024 // 10**6, "imports_torch": "torch" in sys.modules}))
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bundle", type=Path)
parser.add_argument("settings", nargs="*", help="those of the export")
parser.add_argument("--updates", type=int, default=20)
arguments = parser.parse_intermixed_args()

config = load_online_config("notifications-cpu", arguments.settings)
count = arguments.updates
if config.rule.name == "online-sdft":
    count = config.rule.warmup - 1 + count // config.rule.steps
lessons = [(event.notification.text, event.preference) for event in make_stream(0)[:count]]
command = [sys.executable, "-B", "-c", ALONE]
alone = subprocess.check_output(command, input=json.dumps(lessons), text=True, cwd=arguments.bundle)
rule = config.rule.started(config.load_policy())
with tempfile.TemporaryDirectory() as state:
    runner = runpy.run_path(str(arguments.bundle / "runner.py"))["Runner"](arguments.bundle, state)
    first = runner.probs(lessons[0][0])
    gaps = [follow(runner, rule, text, label, step)[0] for step, (text, label) in enumerate(lessons)]
    moved = float(abs(runner.probs(lessons[0][0]) - first).max())
size = sum(path.stat().st_size for path in arguments.bundle.iterdir()) // 10**6
print(
    json.dumps(
        {"updates": rule.policy.updates, "gap": max(gaps), "moved": moved, "mb": size} | json.loads(alone)
    )
)
