"""Checksums and samples of tensors, and bringing them to the host with no wait for a GPU."""

import collections
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from forgelaunch.worker.training import private

Tensor = Any
Values = list[float]
SAMPLE = 32


def digest(*values: object) -> int:
    """Of numbers and text. It is never 0."""
    return zlib.crc32(repr(values).encode()) or 1


def plain(tensor: object) -> Tensor | None:
    """This rank's own values, or None if they cannot be read safely. FSDP frees the storage of what it has sharded."""
    torch, local = sys.modules["torch"], private.local_tensor(tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or not (local.is_cpu or local.is_cuda):
        return None
    if local.layout != torch.strided or local.is_nested or local.is_quantized or local.is_complex():
        return None
    if private.is_transformed(local) or not local.numel() or is_freed(local):
        return None
    return local.detach()


def shape_of(parameter: Tensor) -> tuple[int, ...]:
    """That of a lazy module has none until it has run."""
    return (0,) if sys.modules["torch"].nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def is_freed(tensor: Tensor) -> bool:
    return bool(tensor.untyped_storage().nbytes() == 0)


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bit patterns, which wraps round. Any one flipped bit changes it, and it needs no copy."""
    torch = sys.modules["torch"]
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.view(kind).sum(dtype=kind).view(1)


def extremes(tensor: Tensor) -> Tensor | None:
    """They are NaN if any value is. aminmax would copy a tensor that is not contiguous."""
    if tensor.element_size() == 1 or not tensor.is_floating_point():
        return None
    torch = sys.modules["torch"]
    return torch.stack(tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax()))


def sample(tensor: Tensor | None) -> Tensor | None:
    """A view of a few values that are spread over it. An odd stride keeps them out of a single column."""
    if tensor is None or tensor.element_size() == 1:
        return None
    # The values of an expanded or unfolded view overlap.
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = min(tensor.numel(), span)
    return tensor.as_strided((min(size, SAMPLE),), (max(1, (size // SAMPLE - 1) | 1),))


@dataclass(frozen=True)
class _Copy:
    """Several tensors of one GPU, on their way into pinned memory."""

    places: list[int]
    sizes: list[int]
    joined: Tensor
    arrived: Any


class Readout:
    """Only the script's thread uses it. From another, a query or a release could spoil the capture of a graph."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[list[Values], list[_Copy], Callable[[list[Values]], None]]]
        self._pending = collections.deque()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def fetch(self, tensors: Sequence[Tensor | None], then: Callable[[list[Values]], None]) -> None:
        """`then` gets the values that these small vectors have now, in the order of the calls. None has no values."""
        values: list[Values] = []
        on_gpus = collections.defaultdict(list)
        for place, tensor in enumerate(tensors):
            values.append(tensor.tolist() if tensor is not None and tensor.is_cpu else [])
            if tensor is not None and tensor.is_cuda:
                on_gpus[tensor.device, tensor.dtype].append(place)
        self._pending.append((values, [_start_copy(tensors, places) for places in on_gpus.values()], then))

    def collect(self) -> None:
        """Hand over what has arrived."""
        while self._pending and all(copy.arrived.query() for copy in self._pending[0][1]):
            values, copies, then = self._pending.popleft()
            for copy in copies:
                for place, piece in zip(copy.places, copy.joined.split(copy.sizes), strict=True):
                    values[place] = piece.tolist()
            then(values)

    def abandon(self) -> None:
        self._pending.clear()


def _start_copy(tensors: Sequence[Tensor], places: list[int]) -> _Copy:
    torch, chosen = sys.modules["torch"], [tensors[place] for place in places]
    joined = torch.cat(chosen).to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(chosen[0].device).record_event()
    return _Copy(places, [len(each) for each in chosen], joined, arrived)
