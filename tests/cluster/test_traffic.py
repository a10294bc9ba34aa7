"""What travels between a cluster's processes, and what they leave behind. No Ray is started."""

import asyncio
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

from espalier.cluster import handles, sampling
from espalier.cluster.sampling import Contexts, RemoteSampler, serve_requests
from espalier.cluster.scratch import scratch_folder
from espalier.cluster.shares import even_shares, lineage
from espalier.sample.protocol import Request, Sample
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens
from espalier.trace.trie import build_trie


def episode(name, turns, length=10):
    decisions = [None]
    for turn in range(turns):
        last = decisions[-1]
        context = Tokens([name] * length, last and last.context.extend(last.tokens))
        decisions.append(Decision(id=f"0/{name}/{turn}", context=context, tokens=[1, 2], extends=last))
    return decisions[1:]


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_shares_hold_whole_episodes_and_about_equal_tokens_of_each_kind(count):
    episodes = [episode(name, 1 + name**2 % 11 * (name < 20)) for name in range(30)]
    decisions = sorted((d for own in episodes for d in own), key=lambda d: len(d.context))
    is_early = {d: number < 10 for number, own in enumerate(episodes) for d in own}
    shares = even_shares(decisions, count, lambda own: is_early[own[0]])

    assert (len(shares), sorted(sum(shares, []))) == (count, list(range(len(decisions))))  # noqa: RUF017
    assert all(share == sorted(share) for share in shares)
    assert sum(len({decisions[place].line for place in share}) for share in shares) == len(episodes)
    longest = max(len(build_trie(own).tokens) for own in episodes)
    for kind in (False, True):
        alike = [[decisions[p] for p in share if is_early[decisions[p]] == kind] for share in shares]
        sizes = [len(build_trie(own).tokens) for own in alike]
        assert max(sizes) <= sum(sizes) / count + longest


def test_the_end_of_a_long_episode_can_be_sent_without_its_start():
    last = episode(3, 2000, length=1)[-1]
    assert list(pickle.loads(pickle.dumps(lineage([last])))[-1].context) == list(last.context)


@pytest.mark.parametrize("thaw", ["a small batch", "time", "the end"])
def test_collections_skip_a_large_batch_and_its_cycles_are_freed_later(thaw, monkeypatch):
    monkeypatch.setattr(handles, "_MANY_GROUPS", 2)
    monkeypatch.setattr(gc, "collect", lambda: None)  # of a test process, it would take seconds
    payloads, before = handles.Payloads(), gc.get_freeze_count()

    def play():
        return payloads.attach(*handles.split(Tree(episode(0, 2))))

    trees = [play()]
    assert gc.get_freeze_count() <= before
    trees.append(play())
    assert not any(one is trees[0].decisions[0] for one in gc.get_objects())
    collected, played = [], weakref.ref(trees[1])
    monkeypatch.setattr(gc, "collect", lambda: collected.append(gc.get_freeze_count()))
    if thaw == "a small batch":
        trees.clear()
        assert played() is None
    monkeypatch.setattr(handles, "_FROZEN_SECONDS", -1 if thaw == "time" else 300)
    payloads.close() if thaw == "the end" else play()
    gc.unfreeze()
    assert collected == [0]


def test_a_handle_that_was_replaced_is_stored_as_it_now_is():
    tree = handles.Payloads().attach(*handles.split(Tree(episode(0, 1))))
    changed = Tree([replace(tree.decisions[0], text="edited")])
    assert handles.Content(changed).columns()["text"].to_pylist() == ["edited"]


class Replica:
    """Stands where Ray would. Its reply is the context that it was asked with."""

    def __init__(self):
        self.contexts, self.bytes = Contexts(), 0
        self.handle = SimpleNamespace(stream=self)

    async def sample(self, request):
        return Sample(list(request.context))

    async def remote(self, _method, _policy, requests):
        self.bytes += len(sent := pickle.dumps(requests))
        async for samples in serve_requests(self, None, self.contexts, pickle.loads(sent)):
            yield asyncio.sleep(0, (samples, 0))


@pytest.mark.parametrize("fault", [None, "restart", "little room"])
def test_a_request_sends_only_new_tokens_and_the_whole_context_if_its_replica_has_lost_it(fault, monkeypatch):
    replicas = [Replica(), Replica()]
    sampler, episodes = RemoteSampler(replicas, "policy"), [episode(name, 20, 1000) for name in range(4)]
    if fault == "little room":
        monkeypatch.setattr(sampling, "_KEPT_TOKENS", 1500)

    async def play():
        for turn, decisions in enumerate(zip(*episodes, strict=True)):
            if (fault, turn) == ("restart", 10):
                replicas[0].contexts = Contexts()
            asked = [Request(d.context, 0, 1, session=d.line) for d in decisions for _sibling in range(2)]
            samples = await asyncio.gather(*map(sampler.sample, asked))
            assert [one.tokens for one in samples] == [list(one.context) for one in asked]

    asyncio.run(play())
    per_token = sum(one.bytes for one in replicas) / sum(len(own[-1].context) for own in episodes)
    low, high = {None: (4, 5), "restart": (5, 7), "little room": (7, 100)}[fault]
    assert low < per_token < high


HOLDER = """
import sys, time
from espalier.cluster.scratch import scratch_folder
with scratch_folder(sys.argv[1]) as folder:
    (folder / "weights").mkdir()
    print(folder, flush=True)
    time.sleep(600)
"""


def test_a_killed_runs_scratch_folder_is_removed_and_a_running_ones_is_not(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as run:
        try:
            theirs = run.stdout.readline().strip()
            with scratch_folder(str(tmp_path)) as ours:
                assert sorted(map(str, tmp_path.iterdir())) == sorted([theirs, str(ours)])
            assert list(map(str, tmp_path.iterdir())) == [theirs]
        finally:
            os.killpg(run.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while list(tmp_path.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_later_run_removes_the_scratch_folders_that_were_lost_with_their_machines(tmp_path):
    with scratch_folder(str(tmp_path)) as folder:
        here = (folder / "in-use").read_text()
    marks = {"here": (here, 0), "long ago": ("elsewhere", 3600), "lately": ("elsewhere", 0)}
    for name, (host, age) in marks.items():
        (mark := tmp_path / f".espalier-{name}/in-use").parent.mkdir()
        mark.write_text(host)
        os.utime(mark, (time.time() - age,) * 2)
    (tmp_path / ".espalier-not ours").mkdir()
    with scratch_folder(str(tmp_path)) as folder:
        assert {path.name for path in tmp_path.iterdir()} == {
            folder.name,
            ".espalier-lately",
            ".espalier-not ours",
        }
