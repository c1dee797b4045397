"""The parts of a node that its attempts share."""

from forgelaunch.control.channel import Channel
from forgelaunch.control.orders import NodeConfig
from forgelaunch.node.children import Children
from forgelaunch.node.compile_cache import CompileCache
from forgelaunch.node.environment import Environment
from forgelaunch.node.inspection import Inspector
from forgelaunch.node.pace import Profiler
from forgelaunch.node.preparation import Preparation
from forgelaunch.node.relay import Relay
from forgelaunch.node.template import Template
from forgelaunch.values import frozen
from forgelaunch.waiting import Tasks


@frozen()
class NodeContext:
    """What lasts from one attempt to the next."""

    config: NodeConfig
    environment: Environment
    children: Children
    template: Template
    preparation: Preparation
    compile_cache: CompileCache
    relay: Relay
    channel: Channel
    inspector: Inspector
    profiler: Profiler
    tasks: Tasks
    has_infiniband: bool
