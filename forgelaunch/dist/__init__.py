"""Bounded collectives and helpers for training code. They need no launcher. See docs/reference/library.md."""

from forgelaunch.dist.bounded import CollectiveError
from forgelaunch.dist.collectives import barrier_with_timeout, broadcast_float, broadcast_object, check_nccl_health
from forgelaunch.dist.preemption import PreemptionFlag
from forgelaunch.dist.setup import World, dist_init, force_print, get_shard_range, restore_output, suppress_output

__all__ = [
    "CollectiveError",
    "PreemptionFlag",
    "World",
    "barrier_with_timeout",
    "broadcast_float",
    "broadcast_object",
    "check_nccl_health",
    "dist_init",
    "force_print",
    "get_shard_range",
    "restore_output",
    "suppress_output",
]
