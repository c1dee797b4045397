"""The site's own checks, and the folders, on each host."""

from forgelaunch.cluster.roster import Node, Role
from forgelaunch.control import orders, updates
from forgelaunch.diagnosis.fault import Fault, FaultKind, host_fault
from forgelaunch.health.checkup import Checkup
from forgelaunch.node import folder_checks


async def check(checkup: Checkup) -> list[Fault]:
    """Once for each host and attempt, however many nodes it has, and never beside a script that runs."""
    settings, done = checkup.cluster.settings, checkup.measurements.site_checked
    idle = (node for node in checkup.nodes if not (checkup.dry_run and node.role is Role.ACTIVE))
    due: dict[str, Node] = {node.name: node for node in idle if node.name not in done}
    if settings.check and due:
        checkup.announce("running the site's checks")
    seconds = settings.join_timeout + folder_checks.LONGEST_S + len(settings.check) * settings.check_timeout
    requests = dict.fromkeys(due.values(), orders.CheckHost())
    answers = await checkup.cluster.connections.ask(requests, seconds, wait_for_silent=True)
    faults = []
    for node in due.values():
        if isinstance(answer := answers.get(node), updates.Refused):
            faults.append(answer.fault.avoided_without([node.name]))
        elif answer is None and node.is_usable:
            said = f"did not get through the checks of folders and of --check in {seconds:g} s."
            faults.append(host_fault(FaultKind.HOST, node.name, said, "Check the file systems there."))
        elif answer:
            done.add(node.name)
    return faults
