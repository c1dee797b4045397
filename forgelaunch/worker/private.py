"""Every private API of torch's that the workers and `forgelaunch.dist` use, each with its fallback.

Nothing here imports torch: the watch must not do that behind a cold script's back.
"""

import json
import sys
from typing import Any

from forgelaunch.diagnosis.evidence import Pending

_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # gloo's and NCCL's


def forked_after_cuda_init() -> bool:
    return bool(getattr(sys.modules["torch"].cuda, "_is_in_bad_fork", lambda: False)())


def nccl_version() -> str:
    try:
        return ".".join(map(str, sys.modules["torch"].cuda.nccl.version()))
    except (AttributeError, RuntimeError):
        return ""


def gpu_uuids() -> list[str]:
    """Of the GPUs that torch will use, in its order; none if it cannot say without initializing CUDA."""
    cuda = sys.modules["torch"].cuda
    try:
        every = cuda._raw_device_uuid_nvml() if cuda.device_count() else []
        return [every[cuda._get_nvml_device_index(index)] for index in range(cuda.device_count())]
    except (AttributeError, IndexError, OSError, RuntimeError, TypeError):
        return []


def group_counts() -> dict[str, int] | None:
    """How many collectives this rank has issued in each of its groups; None if torch does not say."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if not hasattr(c10d, "init_process_group"):  # absent, or still being imported
        return {}
    names = getattr(getattr(c10d, "_world", None), "pg_names", None)
    if names is None:
        return None
    counts = {}
    for group, name in list(names.items()):
        try:
            counts[name] = group._get_sequence_number_for_group()
        except AttributeError:
            return None
        except RuntimeError:  # a backend that does not count
            counts[name] = 0
    return counts


def recorded_counts() -> list[tuple[int, int]]:
    """The last collective issued and the last completed, for each group that the flight recorder knows."""
    return [
        (max(0, int(status["last_enqueued_collective"])), max(0, int(status["last_completed_collective"])))
        for dump in _dumps(entries=False)
        for status in dump.get("pg_status", {}).values()
    ]


def pending_collectives() -> tuple[Pending, ...]:
    """The oldest unfinished collective of each group. This reads the whole recorder: about 0.1 s."""
    oldest: dict[str, Pending] = {}
    for dump in _dumps(entries=True):
        for entry in dump.get("entries", []):
            if not entry["retired"] and entry["state"] != "completed":
                group, operation = entry["process_group"][0], entry["profiling_name"].partition(":")[2]
                oldest.setdefault(group, Pending(group, entry["collective_seq_id"], operation))
    return tuple(oldest.values())


def default_store() -> Any:
    """The store of the default process group, or None."""
    getter = getattr(sys.modules["torch.distributed.distributed_c10d"], "_get_default_store", None)
    return getter() if getter else None


def _dumps(*, entries: bool) -> list[dict[str, Any]]:
    bindings = sys.modules.get("torch._C._distributed_c10d")
    return [json.loads(getattr(bindings, name)(entries, True)) for name in _RECORDERS if hasattr(bindings, name)]
