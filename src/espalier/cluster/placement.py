"""Which node and devices each process gets. A device is a GPU, or where none is used, a core."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from espalier.base.errors import InputError
from espalier.cluster.settings import ClusterSettings


@dataclass(frozen=True)
class Node:
    id: str
    cores: int
    gpus: int = 0
    has_driver: bool = False


@dataclass(frozen=True)
class WorkerSlot:
    node: str
    gpus: tuple[int, ...] = ()
    """Counted among those that the run holds on the node."""
    threads: int = 1


@dataclass(frozen=True)
class Placement:
    learners: Sequence[WorkerSlot]
    samplers: Sequence[WorkerSlot]
    rollout_workers: Sequence[WorkerSlot]


def place(
    nodes: Sequence[Node], settings: ClusterSettings, sampler_devices: int, *, on_gpus: bool, trains: bool
) -> Placement:
    """Learners fill the nodes in order, so that those which split a pass are neighbours."""
    sizes = {node.id: node.gpus if on_gpus else node.cores for node in nodes}
    learners, samplers = settings.learners * trains, settings.samplers or 1
    is_shared, used = settings.pools == "shared", Counter[str]()
    learning = _fill(sizes, used, learners, 1)
    sampling = _fill(sizes, Counter() if is_shared else used, samplers, sampler_devices)
    if len(learning) < learners or len(sampling) < samplers:
        unit, asked = "GPUs" if on_gpus else "cores", samplers * sampler_devices
        total = f"the larger number, {max(learners, asked)}" if is_shared else f"both, {learners + asked}"
        key = "learners" if len(learning) < learners else "samplers"
        raise InputError(
            f"The learners need {learners} {unit}, and the samplers {samplers} x {sampler_devices} = "
            f"{asked}, each sampler's on one node. cluster.pools={settings.pools} takes {total}. There are "
            f"{sum(sizes.values())} free, and at most {max(sizes.values(), default=0)} on a node. "
            f"Lower cluster.{key}, or add nodes."
        )
    cores = {node.id: node.cores for node in nodes}

    def with_threads(slots: list[WorkerSlot]) -> list[WorkerSlot]:
        """In a shared pool, learners and samplers mostly take turns."""
        count = Counter(slot.node for slot in (slots if is_shared else learning + sampling))
        return [
            replace(s, gpus=s.gpus * on_gpus, threads=max(1, cores[s.node] // count[s.node])) for s in slots
        ]

    spare = sorted(nodes, key=lambda node: used[node.id] - node.cores)
    if settings.rollout_workers is None:  # nobody has said that the environments can run elsewhere
        spare = [node for node in nodes if node.has_driver] or spare
    count = settings.count_rollout_workers(trains=trains)
    workers = [WorkerSlot(spare[number % len(spare)].id) for number in range(count)]
    return Placement(with_threads(learning), with_threads(sampling), workers)


def _fill(sizes: dict[str, int], used: Counter[str], count: int, devices: int) -> list[WorkerSlot]:
    slots: list[WorkerSlot] = []
    for node, size in sizes.items():
        while len(slots) < count and used[node] + devices <= size:
            slots.append(WorkerSlot(node, tuple(range(used[node], used[node] + devices))))
            used[node] += devices
    return slots
