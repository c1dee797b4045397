"""Asking NVML from a child process, under a deadline."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from forgelaunch import wire
from forgelaunch.diagnosis.evidence import Nvml
from forgelaunch.node import nvml
from forgelaunch.node.children import Children
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.node.relay import Relay
from forgelaunch.text import ending_text
from forgelaunch.waiting import wait_event


async def ask(
    children: Children, relay: Relay, variables: Mapping[str, str], entries: Sequence[str], seconds: float
) -> Nvml:
    """With no `entries`, all GPUs are asked."""
    output = bytearray()
    pipe = OutputPipe(relay, None, on_data=output.extend)
    child = children.spawn(
        [sys.executable, "-m", nvml.__name__, *entries],
        folder="/",
        variables=variables,
        output=(pipe.descriptor, subprocess.DEVNULL),
    )
    try:
        if not await wait_event(child.ended, seconds):
            return Nvml(timed_out_s=seconds)
        pipe.drain()
        return wire.load(Nvml, wire.parse(bytes(output)))
    except wire.WireError:
        return Nvml(error=f"the query {ending_text(child.code or 0)}")
    finally:
        child.signal(signal.SIGKILL, group=True)
        pipe.close()
