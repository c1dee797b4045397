"""--check: the site's own commands, which run on a host before each attempt."""

import shlex
import signal
from collections.abc import Mapping

from forgelaunch import linux
from forgelaunch.control.orders import NodeConfig
from forgelaunch.diagnosis.fault import Faulted, FaultKind, host_fault
from forgelaunch.node.children import Children
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.node.relay import Relay
from forgelaunch.text import ending_text, last_lines, masked_arguments
from forgelaunch.waiting import wait_event

_LAST_LINES = 10


async def run(config: NodeConfig, children: Children, relay: Relay, variables: Mapping[str, str]) -> None:
    """One after the other, since they may each want the GPUs. Raises Faulted at the first that fails."""
    for command in config.checks:
        words, pipe = shlex.split(command), OutputPipe(relay, None)
        shown = shlex.join(masked_arguments(words))[:200]
        try:
            child = children.spawn(words, folder=config.folder, variables=variables, output=(pipe.descriptor,) * 2)
        except OSError as error:
            pipe.close()
            said = f"cannot run the check `{shown}`: {error.strerror}."
            raise Faulted(host_fault(FaultKind.HOST, config.host, said, "It must be on every host.")) from None
        try:
            has_ended = await wait_event(child.ended, config.check_timeout)
        finally:
            linux.send(-child.pid, signal.SIGKILL)
            output = pipe.text()
            pipe.close()
        if not has_ended or child.code:
            how = ending_text(child.code or 0) if has_ended else f"did not end in {config.check_timeout:g} s"
            fix = "Have the host looked at, or leave it out." if has_ended else "--check-timeout sets that limit."
            said = f"failed the check `{shown}`, which {how}."
            raise Faulted(host_fault(FaultKind.CHECK, config.host, said, fix, last_lines(output, _LAST_LINES)))
