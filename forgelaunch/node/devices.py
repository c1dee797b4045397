"""How many workers a host runs, and on which devices."""

import glob
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from forgelaunch import linux
from forgelaunch.control.messages import Job
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.errors import Faulted
from forgelaunch.hosts import slurm
from forgelaunch.text import count

# The first one that is set decides: ROCm applies the first two within the third.
VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
DEVICE_FILES = "/dev"


@dataclass(frozen=True)
class Listing:
    """The GPUs that a host is said to have, before torch has been asked."""

    entries: tuple[str, ...]
    source: str


def listing(environ: Mapping[str, str]) -> Listing:
    for name in VISIBILITY:
        if name in environ:
            entries = (entry.strip() for entry in environ[name].split(","))
            # The entries are opaque, but CUDA stops at the first that cannot be a device.
            valid = itertools.takewhile(lambda entry: entry and entry[0] != "-" and entry != "NoDevFiles", entries)
            return Listing(tuple(valid), name)
    if granted := slurm.gpu_count(environ.get("SLURM_GPUS_ON_NODE", "")):
        return Listing(tuple(map(str, range(granted))), "SLURM_GPUS_ON_NODE")
    # A job that asked SLURM for no GPUs has none, whatever the host has.
    present = 0 if "SLURM_JOB_ID" in environ else _present()
    return Listing(tuple(map(str, range(present))), DEVICE_FILES)


def selection(job: Job, listed: Listing, environ: Mapping[str, str]) -> dict[str, str]:
    """The variable that leaves only the slots chosen by --include and --exclude."""
    if not job.devices and not (job.skipped_devices and listed.entries):
        return {}
    entries = listed.entries or tuple(map(str, range(max(job.devices) + 1)))
    slots = job.devices or [slot for slot in range(len(entries)) if slot not in job.skipped_devices]
    if not slots or max(slots) >= len(entries):
        raise Faulted(_refusal(job, f"has {count(len(entries), 'GPU')}, which --include and --exclude do not fit."))
    name = listed.source if listed.source in VISIBILITY else "CUDA_VISIBLE_DEVICES"
    chosen = ",".join(entries[slot] for slot in slots)
    # On ROCm, torch ignores CUDA_VISIBLE_DEVICES once ROCR_VISIBLE_DEVICES is set.
    if name == "CUDA_VISIBLE_DEVICES" and "ROCR_VISIBLE_DEVICES" in environ:
        return {name: chosen, "HIP_VISIBLE_DEVICES": chosen}
    return {name: chosen}


def existing(listed: Listing, total: int | None) -> Listing:
    """CUDA stops at the first index that the host does not have."""
    entries = itertools.takewhile(
        lambda each: not each.isdecimal() or total is None or int(each) < total, listed.entries
    )
    return Listing(tuple(entries), listed.source)


def worker_count(job: Job, gpus: int, xpus: int = 0) -> int:
    """What was asked for, given so many devices. Refuses more workers than GPUs."""
    cpus = len(os.sched_getaffinity(0))
    counts = {None: gpus or 1, "gpu": gpus, "xpu": xpus, "cpu": cpus, "auto": gpus or xpus or cpus}
    workers = counts[job.workers] if job.workers in counts else int(job.workers or 1)
    if workers > gpus > 0 and wants_gpus(job):
        problem = f"is asked for {workers} workers but has {count(gpus, 'GPU')}, and NCCL needs one for each."
        raise Faulted(_refusal(job, problem, "Ask for fewer workers, or add --backend gloo if that is meant."))
    return workers


def settle(job: Job, listed: Listing, seen: Mapping[str, int], environ: Mapping[str, str]) -> tuple[int, str]:
    """The number of workers and the gate's backend, now that torch has said which devices it sees."""
    gpus, promised = seen.get("gpu", 0), len(listed.entries)
    # Device files can belong to other jobs, and CUDA may show a process only one of several MIG devices.
    mig = any(entry.startswith("MIG-") for entry in listed.entries)
    exact = listed.source != DEVICE_FILES and not mig and "gpu-count" not in job.skipped_checks
    short = gpus < promised if exact else promised and not gpus
    if wants_gpus(job) and (short or (not gpus and (job.backend == "nccl" or job.workers == "gpu"))):
        claim = f"has {count(promised, 'GPU')} according to {listed.source}" if promised else "should run on GPUs"
        raise Faulted(
            host_fault(
                "gpu",
                job.host,
                f"{job.host} {claim}, but torch sees {gpus or 'none'}.",
                "Check that torch is a GPU build and that the driver library (libcuda.so.1) can be found: add its "
                "folder to LD_LIBRARY_PATH, or use --library-path. To run on the CPU, say --backend gloo.",
                f"LD_LIBRARY_PATH={environ.get('LD_LIBRARY_PATH', '')}",
            )
        )
    workers = worker_count(job, gpus or promised, seen.get("xpu", 0))
    if not workers:
        raise Faulted(_refusal(job, f"has no device for --nproc-per-node {job.workers}."))
    return workers, "nccl" if gpus and wants_gpus(job) else "gloo"


def wants_gpus(job: Job) -> bool:
    return job.backend == "nccl" or (job.backend == "auto" and job.workers not in ("cpu", "xpu"))


def _refusal(job: Job, problem: str, fix: str = "") -> Fault:
    return Fault("input", f"{job.host} {problem}", fix, hosts=(job.host,))


def _present() -> int:
    topology = map(linux.read, glob.glob("/sys/class/kfd/kfd/topology/nodes/*/gpu_id"))
    amd = sum(gpu_id not in ("", "0") for gpu_id in topology) if os.path.exists("/dev/kfd") else 0
    return len(glob.glob("/dev/nvidia[0-9]*")) or amd
