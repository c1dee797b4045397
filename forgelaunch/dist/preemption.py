"""Agreeing on when to stop."""

import signal
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from forgelaunch.dist import bounded
from forgelaunch.dist.bounded import CollectiveError, Deadline, OptionalGroup
from forgelaunch.dist.collectives import key_prefix, roll_call
from forgelaunch.worker import private

_MOST_RANKS_ON_GLOO = 512  # gloo connects every pair
_CONNECT_S = 30.0
_kept: list[object] = []  # freeing a gloo group just after a collective can deadlock, as setup.py explains


class PreemptionFlag:
    """Catches `signals`, and tells every rank at the same step.

    A signal reaches the ranks at different moments. One that acted on its own would start a
    collective checkpoint while another starts the next step, and both would wait for ever.
    """

    def __init__(
        self,
        signals: Iterable[int] = (signal.SIGUSR1, signal.SIGTERM),
        timeout_sec: float = 600,
        group: OptionalGroup = None,
    ) -> None:
        self._timeout_sec, self._group = Deadline(timeout_sec).seconds, group
        self._seen = self._agreed = False
        self._ballot: Ballot | None = None
        self._earlier = {number: signal.signal(number, lambda *_: self.set()) for number in signals}

    def set(self) -> None:
        """Ask for a stop from this rank, as a signal does."""
        self._seen = True

    def should_stop(self) -> bool:
        """A collective: every rank must call it at the same point of each step. Once true, it stays true."""
        if not self._agreed and bounded.takes_part(self._group):
            try:
                deadline = Deadline(self._timeout_sec)
                if self._ballot is None or not self._ballot.is_for(self._group):
                    self._ballot = ballot(self._group, deadline)
                self._agreed = self._ballot.any(self._seen, deadline)
            except (RuntimeError, TimeoutError) as error:
                raise CollectiveError(
                    f"the ranks could not agree on whether to stop ({bounded.first_line(error)})"
                ) from error
        return self._agreed or (self._seen and not bounded.takes_part(self._group))

    def close(self) -> None:
        """Give the signals their earlier handlers back."""
        for number, handler in self._earlier.items():
            signal.signal(number, handler)


class Ballot:
    """A vote on the CPU, over the group's own backend or over `side`, a gloo group with the same members."""

    def __init__(self, group: OptionalGroup, side: Any = None) -> None:
        self._members = weakref.ref(_resolved(group))
        self._side = side

    def is_for(self, group: OptionalGroup) -> bool:
        """A script may destroy its default group, and make another."""
        return self._members() is _resolved(group)

    def any(self, yes: bool, deadline: Deadline) -> bool:
        def call() -> bool:
            votes = torch.tensor([int(yes)], device="cpu")
            if self._side is None:
                deadline.wait(dist.all_reduce(votes, group=self._members(), async_op=True))
            else:
                options = dist.AllreduceOptions()
                options.timeout = timedelta(seconds=deadline.seconds)
                deadline.wait(self._side.allreduce([votes], options))
            return bool(votes)

        return deadline.run(call)


class DelayedBallot(Ballot):
    """A vote on the GPU. Its result is read one step later, when it no longer holds up that step's work."""

    def __init__(self, group: OptionalGroup) -> None:
        super().__init__(group)
        self._device = bounded.device_of(group)
        self._result = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self._counted = torch.cuda.Event()

    def any(self, yes: bool, deadline: Deadline) -> bool:
        def call() -> bool:
            self._counted.synchronize()
            if self._result:
                return True
            votes = torch.full((1,), int(yes), device=self._device)
            dist.all_reduce(votes, group=self._members())
            self._result.copy_(votes, non_blocking=True)
            self._counted.record()
            return False

        return deadline.run(call, self._device)


def ballot(group: OptionalGroup, deadline: Deadline) -> Ballot:
    """A collective, after which all ranks have the same kind of ballot."""
    if "cpu" in bounded.backends_of(group):
        return Ballot(group)
    side = _gloo_beside(_resolved(group), deadline)
    return DelayedBallot(group) if side is None else Ballot(group, side)


def _gloo_beside(group: dist.ProcessGroup, deadline: Deadline) -> Any:
    """None if any rank cannot connect. It is not made by new_group, which would renumber the script's own groups."""
    rank, ranks, store = dist.get_rank(), dist.get_process_group_ranks(group), private.default_store()
    if store is None or len(ranks) > _MOST_RANKS_ON_GLOO or not dist.is_gloo_available():
        return None
    name, reason = f"votes/{group.group_name}/{ranks[0]}", "should_stop"
    roll_call(store, name, rank, ranks, deadline, reason)
    prefix = key_prefix(name)
    own = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/made/{rank}', 1)}", store)
    side = None
    try:
        side = dist.ProcessGroupGloo(own, dist.get_rank(group), len(ranks), timedelta(seconds=_CONNECT_S))
        _kept.append(side)
    except RuntimeError:
        own.add("failures", 1)
    roll_call(store, name, rank, ranks, Deadline(deadline.seconds + _CONNECT_S), reason)
    return None if own.add("failures", 0) else side


def _resolved(group: OptionalGroup) -> dist.ProcessGroup:
    members = group or dist.group.WORLD
    assert members
    return members
