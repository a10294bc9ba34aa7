"""Kills the online service under load, and checks that it loses nothing and learns nothing twice.

Before each of the last third of the kills, a record is deleted, so that they fall into rebuilds.

python benchmarks/online_faults.py MODEL --kills 100
"""

import argparse
import itertools
import json
import multiprocessing
import random
import socket
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import httpx
import peft  # noqa: F401 (imported once, before the forks)
import safetensors.torch
import torch

from espalier.online.config import load_online_config
from espalier.online.log.replay import replay
from espalier.online.service import serve_online
from espalier.online.state import StateFile

ACTIONS = ["left", "right", "stay"]


def client(url, numbers, decided, told, stop):
    """Sends again whatever was not acknowledged, as a careful app would."""

    def post(path, **body):
        while not stop.is_set():
            try:
                return http.post(path, json=body).raise_for_status().json()
            except httpx.TransportError:
                time.sleep(0.05)
        return None

    with httpx.Client(base_url=url, timeout=60) as http:
        for number in numbers:
            if (choice := post("/decide", context=f"Case {number}.", id=str(number))) is None:
                return
            decided[str(number)] = choice["action"]
            if number % 3 == 0 and post("/feedback", id=str(number), correct=ACTIONS[number // 3 % 3]):
                told.add(str(number))


def status(url):
    while True:
        try:
            return httpx.get(f"{url}/status", timeout=60).json()
        except httpx.TransportError:
            time.sleep(0.05)


def load(url, decided, told, numbers):
    stop = threading.Event()
    clients = [threading.Thread(target=client, args=(url, numbers, decided, told, stop)) for _ in range(3)]
    for one in clients:
        one.start()
    return stop, clients


def supervise(config, state, port, orders):
    """In a process without threads, so that it may fork."""
    while orders.recv():
        options = {"state": state, "port": port}
        server = multiprocessing.get_context("fork").Process(
            target=serve_online, args=(config,), kwargs=options
        )
        server.start()
        orders.recv()
        server.kill()
        server.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kills", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    task = {"prompt": "Choose.", "actions": dict.fromkeys(ACTIONS, "")}
    config = {"model": {"name": arguments.model}, "task": task, "online-sdft": {"warmup": 2, "batch_size": 2}}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, rng, decided, told, while_learning = f"http://127.0.0.1:{port}", random.Random(0), {}, set(), 0
    with tempfile.TemporaryDirectory() as folder:
        state, (orders, theirs) = Path(folder, "state.db"), multiprocessing.Pipe()
        supervisor = multiprocessing.get_context("fork").Process(
            target=supervise, args=(config, state, port, theirs)
        )
        supervisor.start()
        stop, clients = load(url, decided, told, itertools.count())
        deleted, while_rebuilding = [], 0
        for left in range(arguments.kills, 0, -1):
            orders.send("start")
            before = len(told)
            while len(told) == before:
                time.sleep(0.02)
            if 3 * left <= arguments.kills:
                deleted.append(rng.choice(sorted(told.difference(deleted))))
                httpx.post(f"{url}/delete", json={"ids": deleted[-1]}, timeout=60).raise_for_status()
            time.sleep(rng.uniform(0, 0.3))
            now = status(url)
            while_rebuilding += "rebuilding" in now
            while_learning += now["waiting"] > 0 and "rebuilding" not in now
            orders.send("kill")
            time.sleep(0.1)
        stop.set()
        orders.send("start")
        for one in clients:
            one.join()
        while (now := status(url))["waiting"] or "rebuilding" in now:
            time.sleep(0.1)
        for order in ("kill", None):
            orders.send(order)
        supervisor.join()
        content = b"".join(path.read_bytes() for path in Path(folder).iterdir())
        report = {
            "deleted": len(deleted),
            "unerased": sum(f"Case {id}.".encode() in content for id in deleted),
        }
        kept = {id: action for id, action in decided.items() if id not in deleted}
        report |= check(config, state, kept, told.difference(deleted))
    counts = {
        "kills": arguments.kills,
        "while_learning": while_learning,
        "while_rebuilding": while_rebuilding,
    }
    print(json.dumps(counts | report))
    return int(bool(report["lost"] or report["unerased"] or not report["same_weights"]))


def check(config, state, decided, told):
    """One pass over the log must give the stored weights, bit for bit."""
    with closing(StateFile(state)) as file:
        rows, stored = {row.id: row for row in file.rows()}, safetensors.torch.load(file.learned()["tensors"])
    lost = sum(id not in rows or rows[id].action != action for id, action in decided.items())
    lost += sum(id not in rows or not rows[id].feedback for id in told)
    loaded = load_online_config(config, ())
    rule = loaded.rule.started(loaded.load_policy())
    for _ in replay([*rows.values()], rule):
        pass
    same = all(torch.equal(stored[name], tensor) for name, tensor in rule.policy.state().items())
    counts = {"decisions": len(decided), "feedback": len(told), "updates": rule.policy.updates}
    return counts | {"lost": lost, "same_weights": same}


if __name__ == "__main__":
    raise SystemExit(main())
