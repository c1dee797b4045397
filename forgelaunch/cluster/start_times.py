"""Where an attempt's start went. Each span is measured by one clock, so no hosts' clocks are compared."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from forgelaunch.diagnosis.evidence import Progress
from forgelaunch.runs.report import Performance

SLOW_S = 15.0
_WORDS = {
    "join": "for the nodes to join",
    "imports": "for the imports",
    "gate": "for the health check",
    "script": "for the script to make its process group",
    "first_step": "for the first step",
}


@dataclass
class StartTimes:
    began: float = field(default_factory=time.monotonic)
    gate_s: float = 0.0
    last_in_gate: str = ""
    imports: dict[str, float] = field(default_factory=dict)
    """By host."""

    def gate_has_ended(self) -> None:
        self.gate_s = time.monotonic() - self.began

    def performance(
        self, joins: Mapping[str, float], progress: Mapping[int, Progress], hosts: Mapping[int, str]
    ) -> Performance:
        """`joins` is by host. A phase that no rank has finished is left out."""
        grouped = {rank: each.group_s for rank, each in progress.items() if each.group_s is not None}
        stepped = {rank: each.first_step_s for rank, each in progress.items() if each.first_step_s is not None}
        # Ranks wait for each other in both, so the slow one is the last to set out, or to get there at all.
        set_out = {rank: progress[rank].joining_s or seconds for rank, seconds in grouped.items()}
        spans = {
            "join": _longest(joins),
            "imports": _longest(self.imports),
            "gate": (self.gate_s, self.last_in_gate) if self.last_in_gate else None,
            "script": (max(grouped.values()), hosts[max(set_out, key=set_out.__getitem__)]) if grouped else None,
            "first_step": _longest(
                {hosts[rank]: stepped[rank] - grouped.get(rank, 0) for rank in sorted(stepped, key=stepped.__getitem__)}
            ),
        }
        known = {phase: span for phase, span in spans.items() if span}
        return Performance(
            phases={phase: round(max(0, seconds), 3) for phase, (seconds, _) in known.items()},
            slowest_hosts={phase: host for phase, (_, host) in known.items()},
        )


def slow_start_text(performance: Performance, hosts: int) -> str:
    """Empty unless the start was slow."""
    if sum(performance.phases.values()) < SLOW_S:
        return ""
    phase = max(performance.phases, key=performance.phases.__getitem__)
    seconds, host = performance.phases[phase], performance.slowest_hosts[phase]
    slowest = f", with {host} the slowest" if hosts > 1 else ""
    advice = "; --keep-warm saves the next launch that" if phase == "imports" else ""
    return f"a slow start: the longest wait was {seconds:.0f} s {_WORDS[phase]}{slowest}{advice}"


def _longest(seconds_by_host: Mapping[str, float]) -> tuple[float, str] | None:
    return max(((seconds, host) for host, seconds in seconds_by_host.items()), default=None)
