"""What a check is given, and where it leaves what it has measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from forgelaunch.checks.trials import HealthChecks
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node
from forgelaunch.protocol.fault import Fault, FaultKind


@dataclass
class Measurements:
    """Each table is by host."""

    libraries: dict[str, dict[str, str]] = field(default_factory=dict)
    transports: dict[str, tuple[str, ...]] = field(default_factory=dict)
    bandwidths: dict[str, float] = field(default_factory=dict)
    site_checked: set[str] = field(default_factory=set)
    """The hosts that have passed the site's checks since the last attempt."""
    suspicions: list[Fault] = field(default_factory=list)
    """What a run's last link check has found. Only an all-reduce can show whether the job needs those links."""
    awaiting_proof: set[str] = field(default_factory=set)
    """The hosts with a link that has failed its check, and that have passed no all-reduce since."""

    def suspicions_about(self, nodes: Sequence[Node]) -> list[Fault]:
        names = {node.name for node in nodes}
        return [
            fault
            for fault in self.suspicions
            if (names.issuperset if fault.kind == FaultKind.LINK else names.intersection)(fault.hosts)
        ]


@dataclass(frozen=True, kw_only=True)
class Checkup:
    cluster: Cluster
    nodes: Sequence[Node]
    measurements: Measurements
    thorough: bool
    """As in a probe."""
    with_torch: bool = True
    dry_run: bool = False
    """The job is running, and only wants to know whether it could take in a newcomer."""
    attempt_checks: HealthChecks | None = None

    @property
    def health_checks(self) -> HealthChecks:
        """For the checks that need ranks."""
        assert self.attempt_checks
        return self.attempt_checks

    def announce(self, text: str) -> None:
        if not self.dry_run:
            self.cluster.events.phase(text)
