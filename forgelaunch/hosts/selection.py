"""`--include` and `--exclude`: node lists, and DeepSpeed's `a@b:0,2` for slots."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forgelaunch.errors import BadInput
from forgelaunch.hosts import nodelist
from forgelaunch.hosts.hostfile import Host
from forgelaunch.text import listed


def select(
    hosts: Sequence[Host], include: str | None, exclude: str | None, *, is_local: bool = False
) -> tuple[Host, ...]:
    """The hosts that are left, in their first order. The one host of a job that `is_local` is also `localhost`."""
    wanted = _parse(include, hosts, "--include", is_local) if include else None
    unwanted = _parse(exclude, hosts, "--exclude", is_local) if exclude else {}
    chosen = []
    for host in hosts:
        key = host.name.lower()
        if (wanted is not None and key not in wanted) or unwanted.get(key) == ():
            continue
        devices, skipped = wanted[key] if wanted else (), unwanted.get(key, ())
        if devices or (skipped and host.slots):
            devices = tuple(slot for slot in devices or range(host.slots or 0) if slot not in skipped)
            if devices:
                chosen.append(replace(host, devices=devices, slots=len(devices)))
        else:
            chosen.append(host if skipped == host.skipped_devices else replace(host, skipped_devices=skipped))
    if not chosen:
        raise BadInput("--include and --exclude leave no host to run on")
    return tuple(chosen)


def _parse(text: str, hosts: Sequence[Host], flag: str, is_local: bool) -> dict[str, tuple[int, ...]]:
    """The slots named on each host; none stands for the whole host."""
    known = {host.name.lower(): host for host in hosts}
    here = {"localhost": hosts[0].name.lower()} if is_local else {}
    named: dict[str, tuple[int, ...]] = {}
    for part in text.lower().split("@"):
        match = None if part in known else re.fullmatch(r"(.+):([0-9]{1,9}(?:,[0-9]{1,9})*)", part)
        slots = {int(slot) for slot in match[2].split(",")} if match else set()
        for name in (here.get(each, each) for each in nodelist.expand(match[1] if match else part)):
            if name not in known:
                raise BadInput(f"{flag}: {name!r} is not one of the hosts ({listed(h.name for h in hosts)})")
            limit = known[name].slots
            if slots and limit and max(slots) >= limit:
                raise BadInput(f"{flag}: {name} has slots 0 to {limit - 1}, so there is no slot {max(slots)}")
            whole = not slots or named.get(name) == ()
            named[name] = () if whole else tuple(sorted({*named.get(name, ()), *slots}))
    return named


def with_bad_ones_last(hosts: tuple[Host, ...], marks: Mapping[str, int], ends: Sequence[int]) -> tuple[Host, ...]:
    """`ends` divide the `hosts` into those that work, the spares, and those that are not used.

    A host changes places only with one that has as many slots, so the job keeps its size and the others their ranks.
    """
    placed = list(hosts)
    for start, end in itertools.pairwise([0, *ends]):
        bad = (place for place in range(start, end) if placed[place].name in marks)
        for place in sorted(bad, key=lambda place: -marks[placed[place].name]):
            alike = [other for other in range(end, len(placed)) if _size(placed[other]) == _size(placed[place])]
            best = min(alike, key=lambda other: marks.get(placed[other].name, 0), default=place)
            if marks.get(placed[best].name, 0) < marks[placed[place].name]:
                placed[place], placed[best] = placed[best], placed[place]
    spares = sorted(placed[ends[0] : ends[-1]], key=lambda host: marks.get(host.name, 0))
    return (*placed[: ends[0]], *spares, *placed[ends[-1] :])


def _size(host: Host) -> tuple[int | None, int]:
    return host.slots, len(host.skipped_devices)
