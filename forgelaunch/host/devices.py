"""How many workers a host runs, and on which devices."""

import glob
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from forgelaunch import linux
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind, Finding, about_host, host_fault, host_refusal
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.settings.kinds import PRIVATE_DEVICES
from forgelaunch.text import count

# The first one that is set decides: ROCm applies the first two within the third.
VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
DEVICE_FILES = "/dev"
_NO_DEVICES: Mapping[str, int] = {}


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
    if granted := slurm_gpu_count(environ.get("SLURM_GPUS_ON_NODE", "")):
        return Listing(tuple(map(str, range(granted))), "SLURM_GPUS_ON_NODE")
    # A job that asked SLURM for no GPUs has none, whatever the host has.
    present = 0 if "SLURM_JOB_ID" in environ else _present()
    return Listing(tuple(map(str, range(present))), DEVICE_FILES)


def selection(config: NodeConfig, listed: Listing, environ: Mapping[str, str]) -> dict[str, str]:
    """The variable that leaves only the slots chosen by --include and --exclude."""
    if not config.devices and not (config.skipped_devices and listed.entries):
        return {}
    entries = listed.entries or tuple(map(str, range(max(config.devices) + 1)))
    slots = config.devices or [slot for slot in range(len(entries)) if slot not in config.skipped_devices]
    if not slots or max(slots) >= len(entries):
        raise Faulted(
            host_refusal(config.host, f"has {count(len(entries), 'GPU')}, which --include and --exclude do not fit.")
        )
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


def compare_with_grant(config: NodeConfig, own: Mapping[str, str]) -> list[Fault]:
    """Warnings, if the environment that the node was started with shows fewer GPUs than SLURM has given it.

    A probe raises Faulted if that cannot be meant, and would cost workers.
    """
    listed, granted = listing(own), config.grant.count
    is_task = bool(config.task_variables) or "SLURMD_NODENAME" not in own
    if not granted and not is_task:
        granted = slurm_gpu_count(own.get("SLURM_GPUS_ON_NODE", ""))
    seen = len(listed.entries) if listed.source != DEVICE_FILES else _present()
    if seen >= granted or "gpu-count" in config.skipped_checks:
        return []
    source = f"{listed.source}={own[listed.source]}" if listed.source in own else "no variable lists any"
    said = f"has {count(granted, 'GPU')} from SLURM, but the job sees only {seen} there ({source})."
    has_enough = config.workers == "cpu" or ((config.workers or "").isdecimal() and int(config.workers or 0) <= seen)
    if config.entry is None and config.grant.count and config.grant.is_claimed and not has_enough:
        fix = "Ask for the GPUs with --gpus-per-node, and look at what a prolog or --node-prefix does to that variable."
        raise Faulted(Finding("gpu-count", FaultKind.GPU, config.host, said, fix).fault())
    return [] if has_enough else [about_host(FaultKind.GPU, config.host, said, "The others stay idle.")]


def worker_count(config: NodeConfig, gpus: int, others: Mapping[str, int] = _NO_DEVICES) -> int:
    """What was asked for, given so many GPUs and `others` of each further type."""
    cpus = len(os.sched_getaffinity(0))
    counts = {**others, "": gpus or 1, "gpu": gpus, "cpu": cpus, "auto": gpus or max([0, *others.values()]) or cpus}
    asked = config.workers or ""
    return int(asked) if asked.isdecimal() else counts.get(asked, 0)


@dataclass(frozen=True)
class Share:
    """A host's share of the job."""

    workers: int
    backend: str
    """The health check's."""
    suspicion: Fault | None = None
    """It would be a fault if the script needed a GPU for each worker, which only the script can show."""


def settle(config: NodeConfig, listed: Listing, seen: Mapping[str, int], environ: Mapping[str, str]) -> Share:
    """Now that torch has said which devices it sees. Raises Faulted."""
    gpus, promised = seen.get("gpu", 0), len(listed.entries)
    follows_list = config.workers is None or not wants_gpus(config)
    workers = worker_count(config, gpus or (promised if follows_list else 0), seen)
    suspicion = None
    if wants_gpus(config):
        suspicion = _unseen(config, listed, gpus, environ) or _outnumbered(config, workers, gpus)
    backend = backend_for(config, workers, gpus)
    if suspicion and (config.entry is None or not workers or (config.backend == "nccl" and backend != "nccl")):
        raise Faulted(suspicion)
    if not workers:
        raise Faulted(host_refusal(config.host, f"has no device for --nproc-per-node {config.workers}."))
    return Share(workers, backend, suspicion)


def backend_for(config: NodeConfig, workers: int, gpus: int) -> str:
    """The health check's. NCCL needs a GPU for each worker."""
    return "nccl" if workers <= gpus and wants_gpus(config) else "gloo"


def _unseen(config: NodeConfig, listed: Listing, gpus: int, environ: Mapping[str, str]) -> Fault | None:
    promised = len(listed.entries)
    # Device files can belong to other jobs, and CUDA may show a process only one of several MIG devices.
    mig = any(entry.startswith("MIG-") for entry in listed.entries)
    exact = listed.source != DEVICE_FILES and not mig and "gpu-count" not in config.skipped_checks
    short = gpus < promised if exact else promised and not gpus
    if not short and (gpus or (config.backend != "nccl" and config.workers != "gpu")):
        return None
    claim, seen = f"{count(promised, 'GPU')} according to {listed.source}", f"but torch sees {gpus or 'none'}."
    return host_fault(
        FaultKind.GPU,
        config.host,
        f"has {claim}, {seen}" if promised else f"should run on GPUs, {seen}",
        "Check that torch is a GPU build and that the driver library (libcuda.so.1) can be found: add its "
        "folder to LD_LIBRARY_PATH, or use --library-path. To run on the CPU, say --backend gloo.",
        f"LD_LIBRARY_PATH={environ.get('LD_LIBRARY_PATH', '')}",
    )


def _outnumbered(config: NodeConfig, workers: int, gpus: int) -> Fault | None:
    if not workers > gpus > 0:
        return None
    said = f"is asked for {workers} workers but has {count(gpus, 'GPU')}, and NCCL needs one for each."
    return host_refusal(config.host, said, "Ask for fewer workers, or add --backend gloo if that is meant.")


def ungranted(config: NodeConfig, listed: Listing, backend: str, environ: Mapping[str, str]) -> list[Fault]:
    """A warning. Without ConstrainDevices a job can take GPUs that it never asked for, and some sites rely on that."""
    if backend != "nccl" or listed.source != DEVICE_FILES or "SLURMD_NODENAME" not in environ:
        return []
    said = "has GPUs that the job will use, though SLURM has granted it none."
    return [
        about_host(FaultKind.GPU, config.host, said, "Other jobs may hold them. Ask for them with --gpus-per-node.")
    ]


def wants_gpus(config: NodeConfig) -> bool:
    return config.backend == "nccl" or (
        config.backend == "auto" and config.workers not in ("cpu", "xpu", *PRIVATE_DEVICES)
    )


def _present() -> int:
    topology = map(linux.read, glob.glob("/sys/class/kfd/kfd/topology/nodes/*/gpu_id"))
    amd = sum(gpu_id not in ("", "0") for gpu_id in topology) if os.path.exists("/dev/kfd") else 0
    return len(glob.glob("/dev/nvidia[0-9]*")) or amd


def slurm_gpu_count(text: str) -> int:
    """Read `4`, `a100:4` or `a100:2,v100:2`."""
    return sum(int(last) for item in text.split(",") if (last := item.rpartition(":")[2]).isdecimal())
