"""A dry run: what would happen, as far as this host can tell without contacting another."""

import os
from dataclasses import dataclass

from forgelaunch.diagnosis import interfaces as interface_faults
from forgelaunch.diagnosis.fault import Faulted
from forgelaunch.hosts.hostfile import Host
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.network import choice, interfaces
from forgelaunch.node import devices, environment, inventory, script
from forgelaunch.runs.report import NodeReport, Report, Status
from forgelaunch.starters import ssh
from forgelaunch.text import masked


@dataclass(frozen=True)
class Preview:
    report: Report
    variables: dict[str, str]
    """What forgelaunch would add, change or send along, fit to be shown."""


def preview(asked: Invocation) -> Preview:
    plan, settings = asked.plan, asked.settings
    own = next(
        (host for host in plan.hosts if plan.way in ("local", "self") or interfaces.is_own_name(host.name)), None
    )
    job = asked.node_config(own or Host(plan.hosts[0].name), "local")
    built = environment.build(job, os.environ)
    variables, nodes = dict(built.variables), {}
    if own and plan.way != "srun":
        script.check_present(job, built.variables)
        workers = devices.worker_count(job, len(built.gpus.entries)) or 1
        variables, nodes[own] = built.for_workers(workers), NodeReport(own.name, workers)
        if len(plan.hosts) == 1 and plan.way != "self":
            offer = inventory.offer(job, built)
            if faults := interface_faults.unmet_requests({own.name: offer}):
                raise Faulted(*faults)
            endpoint = choice.within_one_machine(offer)
            exports = built.with_network(choice.exports(offer, endpoint))
            withheld = built.withheld(exports, (), has_gpus=bool(built.gpus.entries))
            variables = variables | {name: value for name, value in exports.items() if name not in withheld}
            nodes[own] = NodeReport(own.name, workers, endpoint.interface, endpoint.address)

    def node(index: int, host: Host) -> NodeReport:
        workers = asked.node_config(host, "local").workers if settings.nproc_per_node else str(host.slots)
        role = "active" if index < plan.most else "spare"
        return nodes.get(host) or NodeReport(
            host.name, int(workers) if workers and workers.isdecimal() else None, role=role
        )

    sent = ssh.forwarded(os.environ, settings.forward_env) if plan.way == "ssh" else {}
    shown = {name: value for name, value in variables.items() if name in sent or os.environ.get(name) != value}
    report = Report(
        status=Status.PLANNED,
        exit_code=0,
        nodes=tuple(node(index, host) for index, host in enumerate(plan.hosts)),
        warnings=(*plan.notes, *built.warnings),
        command=asked.command(),
    )
    return Preview(report, {name: masked(name, value) for name, value in sorted(shown.items())})
