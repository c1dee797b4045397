"""The parts of a node that its attempts share."""

import asyncio
from dataclasses import dataclass

from forgelaunch.host.environment import Environment
from forgelaunch.host.scratch import Scratch
from forgelaunch.node.children import Children
from forgelaunch.node.compile_cache import CompileCache
from forgelaunch.node.inspection import Inspector
from forgelaunch.node.pace import Profiler
from forgelaunch.node.preparation import Preparation
from forgelaunch.node.relay import Relay
from forgelaunch.node.template import TemplateClient
from forgelaunch.protocol.channel import Channel
from forgelaunch.protocol.fault import Fault, was_woken
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.protocol.updates import NodeWarning
from forgelaunch.waiting import Tasks


@dataclass(frozen=True)
class NodeContext:
    """What lasts from one attempt to the next."""

    config: NodeConfig
    environment: Environment
    children: Children
    template: TemplateClient
    preparation: Preparation
    compile_cache: CompileCache
    relay: Relay
    channel: Channel
    inspector: Inspector
    profiler: Profiler
    tasks: Tasks
    scratch: Scratch
    has_infiniband: bool
    relieved: asyncio.Event
    """Set when another node is waiting to take this one's place."""

    def warn(self, warning: Fault) -> None:
        self.channel.send(NodeWarning(warning))

    def warn_of_waking(self, process: str) -> None:
        self.warn(was_woken(self.config.host, process))
