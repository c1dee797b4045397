"""A job with one real fault, or two at once. The verdict must name a culprit, and no bystander."""

import random
from pathlib import Path

from chaos_trial import PATIENCE_S, Trial
from lab import gpukit

_OF_RANKS = ("exception", "segfault", "kill", "early-exit", "sleep", "gil", "stop")
_RANKS, _HANG_TIMEOUT_S = 3, 12


def run(draw: random.Random, shape: str) -> list[str]:
    """What went wrong. What was done is printed."""
    of_hosts = ("dead host", "cut link", "xid") if gpukit.is_emulated() else ("dead host", "cut link")
    kinds = draw.sample([*_OF_RANKS, *of_hosts], draw.choice([1, 2]))
    ranks, step = dict(zip(kinds, draw.sample(range(_RANKS), len(kinds)), strict=True)), draw.randrange(2, 8)
    in_lab = any(kind in of_hosts for kind in kinds)
    print(f"at step {step}, by rank: {ranks}")
    inside = [f"--fault={kind}:{rank}:{step}" for kind, rank in ranks.items() if kind in (*_OF_RANKS, "xid")]
    # The limit must not end a start that is merely slow, so it is the automatic one with a low floor.
    Path("forgelaunch.toml").write_text(f"hang_timeout_floor = {_HANG_TIMEOUT_S}\nshutdown_timeout = 3")
    with Trial(_RANKS, 1) if in_lab else Trial(0, _RANKS) as trial:
        trial.launch([shape, "--steps=9999", *inside], ["--max-restarts=0"])
        trial.await_step(step)
        broken = _damage(trial, ranks)
        trial.launcher.wait(PATIENCE_S)
        return _misjudged(trial.report(), broken) + [f"left behind: {each}" for each in trial.leftovers()]


def _damage(trial: Trial, ranks: dict[str, int]) -> set[str]:
    """Returns the hosts that it has touched. A link is cut between neighbours, which every shape needs."""
    broken = set()
    if "dead host" in ranks:
        broken.add(host := trial.lab.nodes[ranks["dead host"]])
        trial.lab.crash(host)
    if "cut link" in ranks:
        ends = trial.lab.nodes[min(ranks["cut link"], _RANKS - 2) :][:2]
        if broken.isdisjoint(ends):
            trial.lab.do("cut", *ends)
            broken.update(ends)
    return broken


def _misjudged(report: dict, broken: set[str]) -> list[str]:
    hosts = [node["host"] for node in report["nodes"] for _ in range(node["workers"] or 1)]
    struck = {int(path.suffix[1:]) for path in Path().glob("struck.*")}
    guilty_ranks = struck | {rank for rank, host in enumerate(hosts) if host in broken}
    guilty_hosts = broken | {hosts[rank] for rank in struck}
    fault = report["fault"] or {"kind": "none", "summary": "", "ranks": [], "hosts": []}
    said = f"{fault['kind']} on {fault['hosts']}, ranks {fault['ranks']}: {fault['summary']}"
    print(said)
    if not fault["hosts"] or (len(set(hosts)) == 1 and not fault["ranks"]):
        return [f"no culprit was named: {said}"]
    if not (guilty_ranks.issuperset(fault["ranks"]) and guilty_hosts.issuperset(fault["hosts"])):
        return [f"a bystander was named: {said}"]
    return []
