"""`--dry-run`: what would happen, as far as this host can tell without contacting another."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from rich.console import RenderableType

from forgelaunch import files
from forgelaunch.cli import drawing, listings, streams
from forgelaunch.diagnosis import network
from forgelaunch.host import choice, devices, environment, interfaces, inventory
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.node import script
from forgelaunch.protocol import report
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind
from forgelaunch.protocol.report import BAD_INPUT, NodeReport, Report, Status
from forgelaunch.settings import layers
from forgelaunch.settings.hostfile import Host
from forgelaunch.starters import ssh
from forgelaunch.text import count, masked

_WAYS = {"local": "on this host", "ssh": "by ssh", "srun": "by srun", "self": "on this host, as one of the job's nodes"}
_MOST_ROWS = 40


def show(asked: Invocation, *, as_json: bool) -> int:
    try:
        found = preview(asked)
    except Faulted as error:
        drawing.show(2, *(part for fault in error.faults for part in drawing.fault(fault, "error: ", "bold red")))
        return BAD_INPUT
    planned = asked.secrets().masked(found.report)
    if asked.settings.report:
        try:
            files.write_text(Path(asked.settings.report), report.to_json(planned))
        except OSError as error:
            drawing.refuse(f"cannot write {asked.settings.report}: {error.strerror}")
    drawing.show(2, *(part for each in planned.warnings for part in drawing.warning(each)))
    if as_json:
        streams.write(1, report.to_json(planned).encode())
        return 0
    what = f"run {shlex.join(planned.command)}" if asked.entry else "probe"
    rows = [
        (n.host, str(n.workers or "one for each GPU"), n.interface or "to be proven", n.role) for n in planned.nodes
    ]
    given = {name: each for name, each in layers.describe(asked.resolved).items() if each["source"] != "default"}
    parts: list[RenderableType] = [drawing.plain(f"Would {what} {_WAYS[asked.plan.way]}.", "bold"), ""]
    parts.append(drawing.table(["host", "workers", "interface", "role"], rows[:_MOST_ROWS]))
    if len(rows) > _MOST_ROWS:
        parts.append(drawing.plain(f"... and {count(len(rows) - _MOST_ROWS, 'more host')}; --report has them all"))
    parts += ["", drawing.table(["variable", "value"], found.variables.items())]
    if found.also_sent:
        parts += ["", drawing.plain(f"Also sent over ssh: {' '.join(found.also_sent)}")]
    drawing.show(1, *parts, *(["", listings.settings_table(given)] if given else []))
    return 0


@dataclass(frozen=True)
class Preview:
    report: Report
    variables: dict[str, str]
    """What forgelaunch would add, change or send along, fit to be shown."""
    also_sent: tuple[str, ...]
    """The names of the other variables that would go over ssh. Any of them may hold a secret."""


def preview(asked: Invocation) -> Preview:
    plan, settings = asked.plan, asked.settings
    own_names = interfaces.own_names(host.name for host in plan.hosts)
    own = next((host for host in plan.hosts if plan.way in ("local", "self") or host.name in own_names), None)
    job = asked.node_config(own or Host(plan.hosts[0].name), "local")
    built = environment.build(job, os.environ)
    is_in_image = bool(settings.node_prefix)  # whose files cannot be seen from here
    variables, nodes = dict(built.variables), {}
    if own and plan.way != "srun" and not is_in_image:
        script.check_present(script.settle_entry(job, built.variables), built.variables)
        workers = devices.worker_count(job, len(built.gpus.entries)) or 1
        variables, nodes[own] = built.for_workers(workers), NodeReport(own.name, workers)
        if len(plan.hosts) == 1 and plan.way != "self":
            offer = inventory.offer(job, built)
            if (faults := network.unmet_requests({own.name: offer})) and (
                choice.lacks_own_choice(offer) or not job.entry
            ):
                raise Faulted(*faults)
            endpoint = choice.within_one_machine(offer)
            exports = built.with_network(choice.exports(offer, endpoint))
            withheld = built.withheld(exports, (), is_one_host=True, has_gpus=bool(built.gpus.entries))
            variables = variables | {name: value for name, value in exports.items() if name not in withheld}
            nodes[own] = NodeReport(own.name, workers, endpoint.interface, endpoint.address)

    def node(index: int, host: Host) -> NodeReport:
        workers = asked.workers_on(host) if settings.nproc_per_node else str(host.slots)
        role = "active" if index < plan.most else "spare"
        return nodes.get(host) or NodeReport(
            host.name, int(workers) if workers and workers.isdecimal() else None, role=role
        )

    reached = min(plan.hosts, key=lambda host: bool(host.user))  # the one that gets most
    sent = ssh.sent_variables(os.environ, reached, settings) if plan.way == "ssh" else {}
    named = {name for name in sent if ssh.is_listed(name, settings)}
    shown = {name: value for name, value in variables.items() if name in named or os.environ.get(name) != value}
    report = Report(
        status=Status.PLANNED,
        exit_code=0,
        nodes=tuple(node(index, host) for index, host in enumerate(plan.hosts)),
        warnings=(*asked.notes(), *built.warnings, *_missing_hook(settings.on_event)),
        command=asked.command(),
    )
    shown = {name: masked(name, value) for name, value in sorted(shown.items())}
    return Preview(report, shown, tuple(sorted(sent.keys() - shown.keys())))


def _missing_hook(command: str | None) -> list[Fault]:
    """A real run learns this from its first event."""
    program = shlex.split(command)[0] if command else None
    if program is None or shutil.which(program):
        return []
    return [Fault(FaultKind.HOOK, f"The --on-event hook cannot be run: there is no program {program}.")]
