"""Joining the job, and what follows from one's rank in it: one's shard, and whether `print` shows."""

import builtins
import contextlib
import operator
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from forgelaunch.dist import bounded
from forgelaunch.dist.bounded import CollectiveError, Deadline
from forgelaunch.dist.collectives import roll_call

_ARRIVAL = "dist_init"
# Freeing a gloo group just after its last collective can deadlock: torch waits, with the GIL, for a thread that needs
# the GIL. So the latest groups are kept until the interpreter ends, even if they have been destroyed.
_kept: list[object] = []


@dataclass(frozen=True)
class World:
    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    groups: tuple[dist.ProcessGroup, ...]
    """One for each of `gpu_streams`, each with all the ranks."""

    def spread_gradients(self, model: DistributedDataParallel) -> DistributedDataParallel:
        """Have the groups take `model`'s gradient buckets in turn. Call it before the first backward pass."""

        # DDP checks the names and the annotations of a hook's signature.
        def hook(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            gradients = bucket.buffer().mul_(1 / self.world_size)  # dividing would round otherwise than DDP does
            work: Any = dist.all_reduce(gradients, group=self.groups[bucket.index() % len(self.groups)], async_op=True)
            result: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
            return result

        if len(self.groups) > 1:
            model.register_comm_hook(None, hook)
        return model


def dist_init(
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
    device: torch.device | str | int | None = None,
    backend: str | None = None,
    *,
    arrival_timeout_sec: float = 90 * 60,
    timeout_sec: float = 10 * 60,
    gpu_streams: int = 1,
) -> World:
    """Select the device, make the default process group, and line the ranks up with an all-reduce.

    What is not given comes from torchrun's variables; without those, this process is the whole world.
    Ranks may arrive `arrival_timeout_sec` apart. Later collectives get `timeout_sec`.
    """
    arrival, timeout = Deadline(arrival_timeout_sec), timedelta(seconds=Deadline(timeout_sec).seconds)
    if gpu_streams < 1:
        raise ValueError(f"gpu_streams must be 1 or more, not {gpu_streams}")
    if dist.is_initialized():
        rank, world_size, backend = dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
    rank = int(os.environ.get("RANK", 0 if world_size == 1 else -1)) if rank is None else rank
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be given, and from 0 to {world_size - 1}")
    local_rank = int(os.environ.get("LOCAL_RANK", rank % max(1, torch.cuda.device_count())))
    chosen = _select(device, backend, local_rank)

    if not dist.is_initialized():
        store = _meet(init_method, rank, world_size, arrival)
        store.set_timeout(timeout)
        backend = backend or ("nccl" if chosen.type == "cuda" else "gloo")
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    groups = [dist.group.WORLD] if gpu_streams == 1 else [dist.new_group(timeout=timeout) for _ in range(gpu_streams)]
    for group in dict.fromkeys([dist.group.WORLD, *groups]):
        try:
            total = bounded.all_reduce(Deadline(timeout_sec), 1, group)
        except (RuntimeError, TimeoutError) as error:
            raise CollectiveError(
                f"{_ARRIVAL}: the warm-up all-reduce failed ({bounded.first_line(error)})", _ARRIVAL
            ) from error
        if total != world_size:
            raise CollectiveError(f"{_ARRIVAL}: the warm-up all-reduce gave {total}, not {world_size}", _ARRIVAL)
    _kept[:] = [dist.group.WORLD, *groups] if dist.get_backend() == "gloo" else []
    return World(rank, world_size, local_rank, chosen, tuple(group for group in groups if group))


def _select(device: torch.device | str | int | None, backend: str | None, local_rank: int) -> torch.device:
    if device is None:
        device = "cuda" if backend != "gloo" and torch.cuda.is_available() else "cpu"
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cuda":
        chosen = torch.device("cuda", local_rank if chosen.index is None else chosen.index)
        torch.cuda.set_device(chosen)
    return chosen


def _meet(init_method: str | None, rank: int, world_size: int, arrival: Deadline) -> dist.Store:
    if world_size == 1 and init_method is None and not os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT"}:
        return dist.HashStore()
    timeout = timedelta(seconds=arrival.seconds)
    try:
        store: dist.Store = arrival.run(
            lambda: next(dist.rendezvous(init_method or "env://", rank, world_size, timeout=timeout))[0]
        )
    except (RuntimeError, TimeoutError) as error:
        message = f"{_ARRIVAL}: the ranks did not all meet within {arrival.seconds:g} s ({bounded.first_line(error)})"
        raise CollectiveError(message, _ARRIVAL) from error
    roll_call(store, _ARRIVAL, rank, range(world_size), arrival, _ARRIVAL)
    # torchrun keeps its store across restarts, and a group that found its old keys there would fail.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"default_pg/{restarts}/{store.add(f'forgelaunch/{restarts}/inits/{rank}', 1)}", store)


def get_shard_range(dataset_size: int, rank: int, world_size: int) -> tuple[int, int]:
    """The first and last index of `rank`'s shard, inclusive.

    All shards have one length, so that all ranks take the same number of steps: a rank that would be
    one short also takes the item before its own. An empty data set gives (0, -1).
    """
    try:
        dataset_size, rank, world_size = map(operator.index, (dataset_size, rank, world_size))
    except TypeError:
        raise ValueError("dataset_size, rank and world_size must be whole numbers") from None
    if dataset_size < 0 or not 0 <= rank < world_size:
        raise ValueError(f"need dataset_size >= 0 and 0 <= rank < world_size; got {dataset_size}, {rank}, {world_size}")
    each, extra = divmod(dataset_size, world_size)
    last = (rank + 1) * each + min(rank + 1, extra) - 1
    return last + 1 - each - bool(extra), last


class _Suppressed:
    """Stands in for `print`."""

    def __init__(self) -> None:
        self.original = builtins.print
        self.__name__ = "print"

    def __call__(self, *values: object, force: bool = False, **options: Any) -> None:
        if force or _rank() == 0:
            self.original(*values, **options)


def suppress_output() -> contextlib.ExitStack:
    """Silence `print` on ranks other than 0, except with `force=True`.

    It takes effect at once, and lasts until `restore_output()` or the end of a `with` around it.
    """
    undo = contextlib.ExitStack()
    if not isinstance(builtins.print, _Suppressed):
        builtins.print = _Suppressed()
        undo.callback(restore_output)
    return undo


def restore_output() -> None:
    if isinstance(current := builtins.print, _Suppressed):
        builtins.print = current.original


def force_print(
    *values: object,
    sep: str | None = " ",
    end: str | None = "\n",
    file: Any = None,
    flush: bool = True,
    force: bool = True,
) -> None:
    """Print on every rank, tagged with the rank and its GPU. `force` is taken only so that it can replace `print`."""
    device = f" cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else ""
    text = (" " if sep is None else sep).join(map(str, values))
    stream = file or sys.stdout
    stream.write(f"[rank {_rank()}{device}] {text}" + ("\n" if end is None else end))  # one write, so ranks don't mix
    if flush:
        stream.flush()


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", 0))
