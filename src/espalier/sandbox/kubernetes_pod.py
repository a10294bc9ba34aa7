"""A trial's pod, and what its status says. Some networks ignore NetworkPolicy, so it has a firewall."""

import math
import re
from collections.abc import Iterator
from typing import Any

from espalier.sandbox.backend import KEPT_RIGHTS, LABEL, SCRATCH, SandboxError, SandboxSpec
from espalier.sandbox.waiting import Busy, NotReady, pull_fault

_FIREWALL = """read order || exit 0
block() { $1 -A OUTPUT -o lo -j ACCEPT && $1 -A OUTPUT -j REJECT; }
either() { block $1 || block $1-legacy; }
either iptables && { [ ! -e /proc/net/if_inet6 ] || either ip6tables; } && echo offline"""
_HOPELESS = ("ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")
_PULLING = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable")
_BARE_BACK_OFF = re.compile(r'Back-off pulling image "[^"]*"')
_FULL = re.compile(r"Insufficient|Too many pods")
_FITS_NO_NODE = re.compile(r"preemption: 0/(\d+) nodes are available: \1 Preemption is not helpful")


def pod_manifest(name: str, spec: SandboxSpec) -> dict[str, Any]:
    settings = spec.settings
    volumes: list[dict[str, Any]] = [{"name": folder[1:], "emptyDir": {}} for folder in SCRATCH]
    mounts: list[dict[str, Any]] = [{"name": folder[1:], "mountPath": folder} for folder in SCRATCH]
    for number, mount in enumerate(spec.mounts):
        volumes.append({"name": f"host-{number}", "hostPath": {"path": mount.host_path}})
        mounts.append({"name": f"host-{number}", "mountPath": mount.mount_path, "readOnly": mount.read_only})
    attached = {"stdin": True, "stdinOnce": True, "imagePullPolicy": "IfNotPresent"}
    trial = {
        "name": "trial",
        "image": spec.image,
        "command": [word.replace("$", "$$") for word in spec.command],
        "env": [{"name": k, "value": v.replace("$", "$$")} for k, v in spec.variables.items()],
        "volumeMounts": mounts,
        "resources": {
            "requests": {"cpu": str(spec.cpus or 0.1), "memory": f"{settings.memory_mb // 4}Mi"},
            "limits": {"memory": f"{2 * settings.memory_mb}Mi"}
            | ({"cpu": str(spec.cpus)} if spec.cpus else {}),
        },
        "securityContext": _rights(*KEPT_RIGHTS),
    }
    firewall = {
        "name": "firewall",
        "image": settings.firewall_image,
        "command": ["sh", "-c", _FIREWALL],
        "resources": {
            "requests": {"cpu": "10m", "memory": "16Mi"},
            "limits": {"cpu": "100m", "memory": "64Mi"},
        },
        "securityContext": _rights("NET_ADMIN", "NET_RAW"),
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {LABEL: "true"}},
        "spec": {
            "restartPolicy": "Never",
            # The node's count includes the time that the pod waits there for its image.
            "activeDeadlineSeconds": math.ceil(settings.deadline + settings.start_timeout),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [trial | attached, firewall | attached],
            "volumes": volumes,
        },
    }


def adapt(manifest: dict[str, Any], refusal: str) -> bool:
    """Meets a namespace's rule where that is our choice, and returns whether anything changed."""
    trial, firewall = manifest["spec"]["containers"]
    if re.search(r"must specify.*limits\.cpu", refusal) and "cpu" not in trial["resources"]["limits"]:
        trial["resources"]["limits"]["cpu"] = "1"
        return True
    # A LimitRange that refuses the firewall's small share gives it another.
    return "per Container" in refusal and firewall.pop("resources", None) is not None


def hindrance(status: Any, pulls: dict[str, str]) -> SandboxError | None:
    """Why the pod is not running. `pulls` keeps each container's last failed pull from call to call."""
    containers = status.container_statuses or ()
    if status.phase != "Failed" and containers and all(one.state.running for one in containers):
        return None
    faults = [*_of_pod(status), *(_of_container(one, pulls) for one in containers if not one.state.running)]
    gravest_first = (SandboxError, Busy, NotReady)
    kind, why = min(faults, key=lambda fault: gravest_first.index(fault[0]), default=(NotReady, status.phase))
    return kind(f"The pod {'did not start' if kind is SandboxError else 'is not running yet'}: {why}")


def was_turned_away(status: Any) -> bool:
    """By its node, which had less room than the scheduler thought."""
    return status.phase == "Failed" and (status.reason or "").startswith(("OutOf", "Evicted", "Preempting"))


def _of_pod(status: Any) -> Iterator[tuple[type[SandboxError], str]]:
    if status.phase == "Failed" and (status.message or not status.container_statuses):
        yield SandboxError, status.message or status.reason or status.phase
    for condition in status.conditions or ():
        if (condition.type, condition.status) == ("PodScheduled", "False"):
            said = condition.message or condition.reason or status.phase
            is_full = (_FULL.search(said) and not _FITS_NO_NODE.search(said)) or "-pressure" in said
            # An autoscaler may yet add a node that the pod fits.
            yield Busy if is_full or condition.reason == "SchedulingGated" else NotReady, said


def _of_container(container: Any, pulls: dict[str, str]) -> tuple[type[SandboxError], str]:
    state = container.state.terminated or container.state.waiting
    reason = (state and state.reason) or "no reason was given"
    said = (state and state.message) or reason
    if container.state.terminated or reason in _HOPELESS:
        return SandboxError, said
    if reason not in _PULLING:
        return NotReady, said
    if said != reason and not _BARE_BACK_OFF.fullmatch(said):  # older kubelets drop the cause as they pause
        pulls[container.name] = said
    cause = pulls.get(container.name)
    return (pull_fault(cause), cause) if cause else (NotReady, said)


def _rights(*names: str) -> dict[str, Any]:
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"], "add": list(names)}}
