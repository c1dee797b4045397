"""mpirun tells each task only of its own host. So how the tasks are spread is known only once they have joined."""

from forgelaunch.cluster.cluster import Cluster
from forgelaunch.diagnosis.fault import refusal
from forgelaunch.text import count


def settle(cluster: Cluster) -> None:
    """If any host has several tasks, each task of the job is one worker, as under srun."""
    settings, nodes = cluster.settings, cluster.roster.nodes
    if not all(node.is_named for node in nodes):
        return
    hosts = len({node.name for node in nodes})
    if settings.nnodes and settings.nnodes[1] + settings.spares not in (hosts, len(nodes)):
        cluster.roster.record([refusal(f"--nnodes contradicts mpirun, which runs on {count(hosts, 'node')}.")])
    elif hosts < len(nodes) and cluster.with_torch:
        for node in cluster.roster.usable():
            cluster.prepare(node, 1)
