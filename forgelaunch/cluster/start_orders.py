"""The order that starts an attempt on each node: torchrun's flags, and the workers' variables."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from forgelaunch.cluster.roster import Node
from forgelaunch.host import choice
from forgelaunch.protocol.fault import unique
from forgelaunch.protocol.local import HealthCheck
from forgelaunch.protocol.orders import Start
from forgelaunch.settings import hostfile
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings


@dataclass(frozen=True, kw_only=True)
class StartOrders:
    settings: Settings
    run_id: str
    run_folder: str
    store_port: int = 0
    elastic_rendezvous: bool = False
    """Whether torchrun's elastic rendezvous forms each round, and so gives out the ranks."""
    script_starts: int = 0
    """How often the script has been started before."""

    def common(self, nodes: Sequence[Node], check: HealthCheck | None) -> Start:
        """What is the same for all `nodes`."""
        settings, slots = self.settings, collections.Counter[str]()
        for node in nodes:
            slots[node.host.name] += node.ready.workers
        variables = {
            "TORCHELASTIC_RESTART_COUNT": str(self.script_starts),
            "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
            "TORCHELASTIC_RUN_ID": settings.rdzv_id or self.run_id,
            "FORGELAUNCH_RUN_ID": self.run_id,
        }
        if settings.signals_to_handle:
            variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] = settings.signals_to_handle
        assert nodes[0].route
        return Start(
            rendezvous_flags=(),
            first_rank=0,
            world_size=slots.total(),
            address=nodes[0].route.endpoint.address,
            is_one_host=len({node.inventory.machine_id for node in nodes}) == 1,
            check_port=0,
            variables=variables,
            hostfile=hostfile.render((Host(name, number) for name, number in slots.items()), compact=True),
            run_folder=self.run_folder,
            check=check,
        )

    def for_nodes(self, common: Start, nodes: Sequence[Node], attempt: int) -> Iterator[Start]:
        hosts = {name: index for index, name in enumerate(unique(node.name for node in nodes))}
        first_ranks = itertools.accumulate((node.ready.workers for node in nodes), initial=0)
        for index, (node, first_rank) in enumerate(zip(nodes, first_ranks, strict=False)):
            assert node.route
            endpoint = node.route.endpoint
            flags = (
                *self._rendezvous(common, index, attempt),
                f"--nnodes={len(nodes)}",
                f"--local-addr={endpoint.address}",
            )
            variables = common.variables | choice.exports(node.inventory.offer, endpoint, node.route.rails)
            if len(hosts) < len(nodes):  # each task of a host has a torchrun, and the script means hosts by these
                variables |= {"GROUP_RANK": str(hosts[node.name]), "GROUP_WORLD_SIZE": str(len(hosts))}
            yield replace(common, rendezvous_flags=flags, first_rank=first_rank, variables=variables)

    def _rendezvous(self, common: Start, index: int, attempt: int) -> list[str]:
        settings = self.settings
        if settings.rdzv_backend not in ("static", "c10d"):  # a plug-in, with a server of its own
            return [
                f"--rdzv-backend={settings.rdzv_backend}",
                f"--rdzv-endpoint={settings.rdzv_endpoint or ''}",
                f"--rdzv-conf={settings.rdzv_conf or ''}",
                f"--rdzv-id={self.run_id}-{attempt}",
            ]
        host = f"[{common.address}]" if ":" in common.address else common.address
        store = [f"--rdzv-endpoint={host}:{{port}}", f"--rdzv-id={settings.rdzv_id or 'none'}"]
        if self.elastic_rendezvous:
            return [*store, "--rdzv-backend=c10d", "--rdzv-conf=is_host=0"]
        return [*store, f"--node-rank={index}"]
