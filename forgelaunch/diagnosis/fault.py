"""What went wrong, where, and what to do about it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from forgelaunch.text import listed

_PLURALS = {"was": "were", "has": "have", "is": "are", "fails": "fail", "allows": "allow", "limits": "limit"}


@dataclass(frozen=True)
class Fault:
    """A fault or a warning. `hosts` and `ranks` hold culprits only. docs/report.md lists the kinds."""

    kind: str
    summary: str
    fix: str = ""
    detail: str = ""
    hosts: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    exclude: tuple[str, ...] = ()
    """The fewest hosts to leave out to avoid the fault; empty if leaving hosts out would not help."""


@dataclass(frozen=True)
class Finding:
    """What one check has found on one host."""

    check: str
    """Its name for --skip-check."""
    kind: str
    host: str
    said: str
    """A sentence that follows the host's name."""
    fix: str
    fatal: bool = False
    """The job cannot be expected to succeed on this host."""

    def warning(self) -> Fault:
        return Fault(self.kind, f"{self.host} {self.said}", self.fix, hosts=(self.host,))

    def fault(self) -> Fault:
        fix = f"{self.fix} To run all the same: --skip-check {self.check}"
        return host_fault(self.kind, self.host, f"{self.host} {self.said}", fix)


def host_fault(kind: str, host: str, summary: str, fix: str = "", detail: str = "") -> Fault:
    """A fault of one host that another host would not have."""
    return Fault(kind, summary, fix, detail, hosts=(host,), exclude=(host,))


def unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def merged(faults: Sequence[Fault]) -> Fault | None:
    """All of `faults` as one, for readers that look at a single fault."""
    if len(faults) < 2:
        return faults[0] if faults else None
    return replace(
        faults[0],
        summary="\n".join(unique(fault.summary for fault in faults)),
        fix="\n".join(unique(fault.fix for fault in faults if fault.fix)),
        detail="\n".join(unique(fault.detail for fault in faults if fault.detail)),
        hosts=unique(host for fault in faults for host in fault.hosts),
        ranks=tuple(sorted({rank for fault in faults for rank in fault.ranks})),
        exclude=unique(host for fault in faults for host in fault.exclude),
    )


def folded(faults: Iterable[Fault]) -> list[Fault]:
    """One fault for each thing said, however many hosts said it. A summary may open with its host's name."""
    alike: dict[tuple[str, str, str], list[Fault]] = {}
    for fault in faults:
        said = fault.summary.removeprefix(fault.hosts[0]) if len(fault.hosts) == 1 else fault.summary
        alike.setdefault((fault.kind, said, fault.fix), []).append(fault)
    result = []
    for (_, said, _), group in alike.items():
        first, whole = group[0], merged(group) or group[0]
        opening = listed(whole.hosts) if said != first.summary else ""
        if opening and len(whole.hosts) > 1:
            said = re.sub(r"^ (\w+)", lambda verb: f" {_PLURALS.get(verb[1], verb[1])}", said)
        result.append(replace(whole, summary=opening + said, detail=first.detail))
    return result
