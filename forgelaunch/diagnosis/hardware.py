"""What a host's GPUs and InfiniBand ports report while a job runs, and when that makes a failure the host's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from forgelaunch.diagnosis import machines
from forgelaunch.protocol.evidence import Gpu, HardwareEvent, HardwareReading, Xid
from forgelaunch.protocol.fault import Fault, FaultKind, about_host, host_fault
from forgelaunch.text import count, listed

SLACK_S = 10.0
"""An event counts for a failure if it came at most this long before it. The counters are read more often than that."""
# The classes are model-labelled, after NVIDIA's catalogue of Xids. One that is in neither only warns.
_HARDWARES_XIDS = {
    **dict.fromkeys((48, 95, 140), "an uncorrectable memory error"),
    **dict.fromkeys((62, 119, 120, 143), "a failure of its firmware"),
    **dict.fromkeys((46, 109, 110, 136, 155, 156, 158), "it needs a reset"),
    64: "a row of memory that could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
}
_NVLINK_XIDS = (74, 155)
# A rank that dies can raise these on its peers. If memory has really failed, Xid 48 or the ECC count says so too.
_AMBIGUOUS_XIDS = {94: "a contained error", **dict.fromkeys(range(144, 151), "an NVLink error")}
_APPLICATIONS_XIDS = (11, 13, 25, 31, 32, 43, 68, 69, 80, 137)
_HARMLESS_XIDS = (63, 106, 107)
_CLEAN_UP_XID = 45  # follows another error, or any kill of a process that has work on the GPU
_LACKS_GPU = re.compile(
    "No CUDA GPUs|no GPUs found|invalid device ordinal|no NVIDIA driver|driver on your system is too old"
    "|not compiled with CUDA|have NCCL built in|Duplicate GPU detected|CUDA driver initialization failed"
)
_LINK_DOWN = "link_downed"
_ADVICE = {
    FaultKind.GPU: "Look at nvidia-smi and at the kernel's log there, and have the GPU reset or replaced.",
    FaultKind.INFINIBAND: "Have the cable and the switch's port checked.",
}


def changes(before: HardwareReading, after: HardwareReading) -> Iterator[HardwareEvent]:
    """What was so before is no event."""
    yield from (_of_xid(each) for each in after.xids if each.number not in (_CLEAN_UP_XID, *_HARMLESS_XIDS))
    for old, new in zip(before.gpus, after.gpus, strict=False):
        yield from _of_gpu(old, new)
    for counter, value in after.infiniband.items():
        port, _, name = counter.rpartition("/")
        if (grown := value - before.infiniband.get(counter, value)) > 0:
            is_down = name == _LINK_DOWN
            what = f"{'lost the link' if is_down else 'counted errors'} on InfiniBand port {port} ({name} +{grown})"
            yield HardwareEvent("infiniband", what, is_damaging=is_down)


def warning(host: str, event: HardwareEvent) -> Fault:
    kind = _kind(event)
    if event.is_applications:
        advice = "That is usually the script's own doing, such as an index out of bounds."
    elif event.may_follow and not event.is_damaging:
        advice = "A peer rank that dies can cause that. If none has, look at the kernel's log there."
    elif event.is_damaging:
        advice = f"The job may fail with it. {_ADVICE[kind]}"
    else:
        advice = "Check cooling and power." if event.check == "throttle" else _ADVICE[kind]
    return about_host(kind, host, f"has {event.what}.", f"Nothing was stopped. {advice}")


def blame(
    events: Mapping[str, Sequence[HardwareEvent]], within_s: float, scripts: Sequence[Fault], failed_s: float = 0
) -> list[Fault]:
    """The hosts whose hardware failed `within_s`, and so explains the faults that the `scripts` ranks have shown.

    The job failed `failed_s` ago. What a dying rank can do to its peers counts only if it came before that.
    """
    faults = []
    for host, found in events.items():
        timely = (each for each in found if (failed_s if each.may_follow else 0) <= each.age_s <= within_s)
        if damage := [each for each in timely if each.is_damaging]:
            said = f"has {listed(dict.fromkeys(each.what for each in damage), 3)}, and the job failed with that."
            faults.append(host_fault(_kind(damage[0]), host, said, _ADVICE[_kind(damage[0])]))
    return _with_scripts_fault(faults, scripts)


def borne_out(suspicions: Sequence[Fault], scripts: Sequence[Fault]) -> list[Fault]:
    """The hosts whose GPUs torch did not see, if the script has failed there for lack of one."""
    culprits = {host for fault in scripts if _LACKS_GPU.search(fault.summary) for host in fault.hosts}
    return _with_scripts_fault([each for each in suspicions if culprits.intersection(each.exclude)], scripts)


def _with_scripts_fault(faults: list[Fault], scripts: Sequence[Fault]) -> list[Fault]:
    if faults and scripts:
        faults[0] = replace(faults[0], detail=f"{scripts[0].headline}\n{scripts[0].detail}".rstrip())
    return faults


def _kind(event: HardwareEvent) -> FaultKind:
    return FaultKind.INFINIBAND if event.check == "infiniband" else FaultKind.GPU


def _of_xid(xid: Xid) -> HardwareEvent:
    meaning = _HARDWARES_XIDS.get(xid.number) or _AMBIGUOUS_XIDS.get(xid.number)
    return HardwareEvent(
        "xid",
        f"reported Xid {xid.number} on GPU {xid.gpu}" + (f" ({meaning})" if meaning else ""),
        is_damaging=xid.number in _HARDWARES_XIDS,
        is_applications=xid.number in _APPLICATIONS_XIDS,
        may_follow=xid.number in (*_NVLINK_XIDS, *_AMBIGUOUS_XIDS),
    )


def _of_gpu(old: Gpu, new: Gpu) -> Iterator[HardwareEvent]:
    name = f"GPU {new.index}"
    if new.unreachable and not old.unreachable:
        yield HardwareEvent("gpu-handle", f"lost {name} ({new.unreachable})", is_damaging=True)
    if new.recovery_action and not old.recovery_action:
        what = f"a driver that asks for {machines.recovery_text(new.recovery_action)}, for {name}"
        yield HardwareEvent("gpu-recovery", what, is_damaging=True)
    if new.ecc_errors > old.ecc_errors and not old.unreachable:
        errors = count(new.ecc_errors - old.ecc_errors, "new uncorrectable ECC error")
        yield HardwareEvent("ecc", f"{errors} on {name}", is_damaging=True)
    if new.remap_failed and not old.remap_failed:
        yield HardwareEvent("row-remap", f"failed to remap a row of memory on {name}", is_damaging=True)
    if new.remap_pending and not old.remap_pending:
        yield HardwareEvent("row-remap", f"a new row of memory on {name} that waits to be remapped")
    if reasons := [each for each in new.throttled if each not in old.throttled]:
        yield HardwareEvent("throttle", f"begun to throttle {name} ({listed(reasons)})")
