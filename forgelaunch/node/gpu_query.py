"""Asking NVML from a child process, under a deadline."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from forgelaunch import wire
from forgelaunch.diagnosis.evidence import Nvml
from forgelaunch.node import nvml
from forgelaunch.node.children import Children
from forgelaunch.node.streams import Relay, Tap
from forgelaunch.text import ending_text
from forgelaunch.waiting import happens


async def ask(
    children: Children, relay: Relay, variables: Mapping[str, str], entries: Sequence[str], seconds: float
) -> Nvml:
    """With no `entries`, all GPUs are asked."""
    output = bytearray()
    tap = Tap(relay, None, on_data=output.extend)
    child = children.spawn(
        [sys.executable, "-m", nvml.__name__, *entries],
        folder="/",
        variables=variables,
        output=(tap.descriptor, subprocess.DEVNULL),
    )
    try:
        if not await happens(child.ended, seconds):
            return Nvml(timed_out_s=seconds)
        tap.drain()
        return wire.load(Nvml, wire.parse(bytes(output)))
    except wire.WireError:
        return Nvml(error=f"the query {ending_text(child.code or 0)}")
    finally:
        child.signal(signal.SIGKILL, group=True)
        tap.close()
