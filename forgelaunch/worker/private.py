"""The private APIs of torch's that the workers and `forgelaunch.dist` use, each with its fallback.

Nothing here imports torch: the watch must not do that behind a cold script's back.
"""

import json
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Dump = dict[str, Any]
GroupError = Literal["none", "unknown", "local", "remote"]
BUILT_IN_BACKENDS = ("gloo", "nccl", "nccl2")


@dataclass(frozen=True)
class Group:
    """A process group at one moment. It does not keep the group alive."""

    name: str
    ranks: Mapping[int, int]
    """Each member's place in the group, by its rank in the default group."""
    count: int
    """How many collectives this rank has issued in it. gloo counts sends and receives too."""
    backends: frozenset[str]
    connecting: bool = False
    """Its first collective waits for NCCL's communicator, and so is not yet in the recorder."""
    error: GroupError = "none"
    """Whether its watchdog has seen a time-out or an error here, or heard of one elsewhere."""


def replace_worker_start(start: Callable[..., Any]) -> None:
    """Have torchrun call `start(command, variables, outputs, stock)` for each worker, in place of `stock()`.

    An output is the file to which that stream is redirected, or None. If torchrun starts its workers in another way,
    it is left to do so.
    """
    module = sys.modules.get("torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler")
    handler: Any = getattr(module, "SubprocessHandler", None)
    if not (stock := getattr(handler, "_popen", None)) or stock.__code__.co_argcount != 3:
        return

    def popen(self: Any, args: Any, env: Any) -> Any:
        if not (hasattr(self, "_stdout") and hasattr(self, "_stderr")):
            return stock(self, args, env)
        return start(args, env, (self._stdout, self._stderr), lambda: stock(self, args, env))

    handler._popen = popen


def nccl_version() -> str:
    try:
        return ".".join(map(str, sys.modules["torch"].cuda.nccl.version()))
    except (AttributeError, RuntimeError):
        return ""


def plug_in_devices() -> dict[str, int]:
    """How many devices there are of the type that a plug-in has registered, by its name."""
    torch = sys.modules["torch"]
    name = getattr(torch._C, "_get_privateuse1_backend_name", str)()
    count = getattr(getattr(torch, name, None), "device_count", None)
    return {name: count()} if count else {}


def has_context(device: int) -> bool:
    """Whether this process has used the GPU `device`."""
    return bool(getattr(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", lambda _: True)(device))


def groups() -> list[Group] | None:
    """This rank's live process groups; None if torch does not say."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not hasattr(c10d, "init_process_group"):  # absent, or still being imported
        return []
    try:
        names, ranks = dict(c10d._world.pg_names), dict(c10d._world.pg_group_ranks)
        return [_group(group, name, ranks[group]) for group, name in names.items() if group in ranks]
    except AttributeError:
        return None


def has_had_group() -> bool:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    world = getattr(c10d, "_world", None)
    return bool(getattr(c10d, "_default_pg_init_method", None) or getattr(world, "default_pg", None))


def loader_iterator() -> Any:
    """The class through whose __next__ every DataLoader's batches come."""
    return getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", None)


def awaited_loader_process(iterator: Any) -> int:
    """The id of the DataLoader's process that owes the next batch; 0 if the script's own process loads it."""
    try:
        return int(iterator._workers[iterator._task_info[iterator._rcvd_idx][0]].pid)
    except (AttributeError, LookupError, TypeError, ValueError):
        return 0


def is_rocm() -> bool:
    return bool(getattr(sys.modules.get("torch.version"), "hip", None))


def groups_made() -> int:
    return getattr(getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None), "group_count", 0)


def is_joining_again() -> bool:
    """Whether a default group has been destroyed, and none has yet been made in its place."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return bool(c10d and getattr(c10d, "_default_pg_init_method", None) and not c10d.is_initialized())


def recorder_dumps(backends: Collection[str], *, entries: bool) -> list[Dump]:
    """The flight recorders of `backends`. With `entries`, a full recorder takes about 0.1 s to read.

    A recorder fixes its size when it is first used, even by a dump. Ask only for backends that the script has used.
    """
    bindings = sys.modules.get("torch._C._distributed_c10d")
    native, shared = getattr(bindings, "_dump_nccl_trace_json", None), getattr(bindings, "_dump_fr_trace_json", None)
    others = sorted(set(backends) - {"nccl"})
    dumps = []
    if native and "nccl" in backends:
        dumps.append(native(entries, False))
    if shared and "backend" in (shared.__doc__ or ""):  # from torch 2.15, each backend has a recorder of its own
        dumps += [shared(entries, False, name) for name in others]
    elif shared and others:
        dumps.append(shared(entries, False))
    return [json.loads(dump) for dump in dumps]


def default_store() -> Any:
    """The store of the default process group, or None."""
    getter = getattr(sys.modules["torch.distributed.distributed_c10d"], "_get_default_store", None)
    return getter() if getter else None


def is_imported() -> bool:
    is_under_way = getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False)
    return "torch.compiler" in sys.modules and not is_under_way


def _group(group: Any, name: str, ranks: Mapping[int, int]) -> Group:
    backends = {each.name(): each for each in map(group._get_backend, group._device_types)}
    count = _where_supported(group._get_sequence_number_for_group, 0)
    nccl = next((backend for library, backend in backends.items() if library.startswith("nccl")), None)
    if nccl is None:
        return Group(name, ranks, count, frozenset(backends))
    connecting = count == 1 and not getattr(nccl, "_is_initialized", lambda: True)()
    return Group(name, ranks, count, frozenset(backends), connecting, _error(nccl))


def _error(backend: Any) -> GroupError:
    found = _where_supported(backend.get_error, None) if hasattr(backend, "get_error") else None  # from torch 2.7
    if found is None:
        return "unknown"
    meanings: dict[str, GroupError] = {"SUCCESS": "none", "REMOTE_ERROR": "remote"}
    return meanings.get(found.name, "local")


def _where_supported(call: Callable[[], Any], otherwise: object) -> Any:
    try:
        return call()
    except RuntimeError:
        return otherwise
