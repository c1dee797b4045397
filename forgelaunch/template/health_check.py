"""The timed all-reduce. It has no deadline of its own to rely on: the node kills it from outside."""

import os
import re
import signal
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from forgelaunch import linux
from forgelaunch.protocol.evidence import HealthCheckStep, Speed
from forgelaunch.protocol.local import ForkHealthCheck, ForkStore, Serving, tell_node
from forgelaunch.template import stores

CHECKED_BYTES = 1 << 20  # a smaller all-reduce can pass through a link that drops large packets
_MEASURED_BYTES = {"cpu": (8, CHECKED_BYTES, 8 << 20), "cuda": (8, CHECKED_BYTES, 16 << 20, 256 << 20)}
_BUDGET_S = 0.15  # for the repeats at each size
_MOST_REPEATS = 20


class WrongSum(Exception):
    pass


class WrongProduct(Exception):
    pass


def serve_store(order: ForkStore) -> NoReturn:
    """Where an attempt's health checks meet, until the node kills this process. They run before there is a torchrun."""
    store = stores.serve_shared_store(order.address, 0)
    tell_node(order.inbox, Serving(store.port))
    while True:
        signal.pause()


def run(order: ForkHealthCheck, pipe: int) -> NoReturn:
    def tell(**evidence: Any) -> None:
        tell_node(order.inbox, HealthCheckStep(order.check.name, order.rank, **evidence))

    try:
        try:
            _take_part(order, int(os.read(pipe, 16)), tell)
        except WrongSum as error:
            tell(problem="wrong-sum", error=str(error))
        except WrongProduct as error:
            tell(problem="wrong-product", error=str(error))
        except Exception as error:
            # CUDA's errors end in lines of general advice, so the first line is the one that matters.
            headline = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            tell(problem="error", error=headline, detail=traceback.format_exc()[-8000:], libraries=_libraries())
        # Leaving now would fail the ranks that are still receiving.
        os._exit(0 if os.read(pipe, 1) else 1)
    finally:
        os._exit(1)


def _take_part(place: ForkHealthCheck, port: int, tell: Callable[..., None]) -> None:
    timeout = timedelta(seconds=place.check.timeout_s)
    address = os.environ["MASTER_ADDR"]
    store = dist.PrefixStore(f"forgelaunch/{place.check.name}", dist.TCPStore(address, port, timeout=timeout))
    store.set(f"arrived/{place.position}", "")
    tell(stage="arrived")

    is_on_gpu = place.check.backend == "nccl"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if is_on_gpu else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    _pattern(place, device, CHECKED_BYTES)  # makes the context, and loads the first kernels
    _synchronize(device)
    if place.check.check_arithmetic:
        _check_arithmetic(device)
    tell(stage="device-ready")

    dist.init_process_group(
        place.check.backend,
        store=store,
        rank=place.position,
        world_size=place.size,
        timeout=timeout,
        device_id=device if device.type == "cuda" else None,
    )
    tell(stage="formed")

    # NCCL connects each algorithm at its first use, and the size picks the algorithm. So no first call is timed.
    _verified_all_reduce(place, device, CHECKED_BYTES, partial(tell, stage="entered"))
    tell(stage="connected")
    seconds = _verified_all_reduce(place, device, CHECKED_BYTES)
    speeds: tuple[Speed, ...] = ()
    if place.check.measure:
        tell(stage="verified", seconds=seconds)
        speeds = _measure(place, device, seconds)
    tell(stage="passed", seconds=seconds, speeds=speeds, libraries=_libraries())


def _pattern(place: ForkHealthCheck, device: torch.device, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's values, and their sum over all ranks. Whole numbers, so that the sum is exact in any order."""
    by_position = torch.arange(size // 4, dtype=torch.int32, device=device) % 251
    return by_position + (place.position + 1), by_position * place.size + place.size * (place.size + 1) // 2


def _verified_all_reduce(
    place: ForkHealthCheck, device: torch.device, size: int, entered: Callable[[], None] = lambda: None
) -> float:
    values, expected = _pattern(place, device, size)
    _synchronize(device)
    start = time.perf_counter()
    work = dist.all_reduce(values, async_op=True)
    entered()
    if work is not None:
        work.wait()
    _synchronize(device)
    seconds = time.perf_counter() - start
    if not torch.equal(values, expected):
        at = int((values != expected).nonzero()[0])
        raise WrongSum(f"element {at} of {len(values)} is {int(values[at])}, and should be {int(expected[at])}")
    return seconds


def _measure(place: ForkHealthCheck, device: torch.device, checked_seconds: float) -> tuple[Speed, ...]:
    speeds = []
    for size in _MEASURED_BYTES[device.type]:
        values = torch.zeros(size // 4, dtype=torch.int32, device=device)
        if size == CHECKED_BYTES:
            first = checked_seconds
        else:
            _verified_all_reduce(place, device, size)
            first = _timed(values)
        # All ranks must agree on the number of repeats, and on when the link is too slow for more.
        slowest = _largest(first, device)
        repeats = 0 if slowest > 4 * _BUDGET_S else max(3, min(_MOST_REPEATS, int(_BUDGET_S / slowest)))
        times = [_timed(values) for _ in range(repeats)] or [first]
        mean, factor = sum(times) / len(times), 2 * (place.size - 1) / place.size
        algbw = size / mean / 1e9
        speeds.append(Speed(size, mean, algbw, algbw * factor, size / min(times) / 1e9 * factor))
        if size >= CHECKED_BYTES and slowest > _BUDGET_S:
            break
    return tuple(speeds)


def _largest(seconds: float, device: torch.device) -> float:
    """Over all ranks. It also lines them up for the timed calls that follow."""
    values = torch.tensor([seconds], device=device)
    dist.all_reduce(values, op=dist.ReduceOp.MAX)
    return float(values)


def _timed(values: torch.Tensor) -> float:
    _synchronize(values.device)
    start = time.perf_counter()
    dist.all_reduce(values)
    _synchronize(values.device)
    return time.perf_counter() - start


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _check_arithmetic(device: torch.device) -> None:
    # Small whole numbers multiply exactly even in TF32, so any difference is the device's.
    left, right = (torch.arange(2 * 128 * 128) * 7 % 13).reshape(2, 128, 128)
    product = left.float().to(device) @ right.float().to(device)
    if not torch.equal(product.cpu().long(), (left[:, :, None] * right[None]).sum(1)):
        raise WrongProduct(f"a matrix product on {device} is wrong")


def _libraries() -> dict[str, str]:
    """The files that the loader really chose."""
    pattern = r" (/\S*/(libnccl|librccl|libcuda)\.so\S*)$"
    return {match[2]: match[1] for match in re.finditer(pattern, linux.read("/proc/self/maps"), re.M)}
