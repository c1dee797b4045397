"""The job's hosts: host files of DeepSpeed, Open MPI, MPICH and PBS, and `--hosts`, `--include` and `--exclude`."""

import collections
import difflib
import ipaddress
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from forgelaunch.errors import BadInput
from forgelaunch.settings import nodelist
from forgelaunch.text import decode_file, listed

_MOST_LINE_BYTES = 1 << 20
MAX_FILE_BYTES = 32 << 20
MAX_SLOTS = 4096
_NAME = re.compile(r"\w[\w.+%-]*")
_USER = re.compile(r"\w[\w.@$-]*")
_SLOT_KEYS = ("slots", "max_slots")
_FOREIGN_KEY = re.compile(  # of Open MPI, MPICH, Torque and Ansible
    r"port|user(_?name)?|count|cpus?|(count|cpu|slots)_max|max_(count|cpu)|boards|sockets(_per_board)?"
    r"|cores(_per_socket)?|ifhn|binding|np|ansible_\w+"
)
_PORT_ADVICE = "a port belongs in ~/.ssh/config"


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None = None
    """None leaves the number of workers to the host."""
    user: str = ""
    devices: tuple[int, ...] = ()
    """If any, the only slots to use."""
    skipped_devices: tuple[int, ...] = ()


@dataclass(frozen=True)
class HostList:
    hosts: tuple[Host, ...]
    notes: tuple[str, ...] = ()


def read(path: str) -> HostList:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the host file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"the host file {path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    return parse(decode_file(data), path)


def parse(text: str, source: str) -> HostList:
    lines = (line.partition("#")[0].strip(" \t\x1a\ufeff\u200b") for line in text.split("\n"))
    return _collect(_distinct(lines, lambda number: f"{source}:{number}"), source)


def parse_flag(text: str) -> HostList:
    return _collect(_distinct(nodelist.split(text), lambda _: "--hosts"), "--hosts")


def render(hosts: Iterable[Host], *, compact: bool = False) -> str:
    """A host file. A compact one uses ranges, so that its size does not grow with the cluster."""
    lines = []
    for (user, slots), group in itertools.groupby(hosts, lambda host: (host.user, host.slots)):
        names = [host.name for host in group]
        for name in nodelist.split(nodelist.compress(names)) if compact else names:
            lines.append(f"{user}{'@' if user else ''}{name}{f' slots={slots}' if slots else ''}\n")
    return "".join(lines)


def _distinct(lines: Iterable[str], place: Callable[[int], str]) -> Iterator[tuple[str, str, int]]:
    """Where each line first stands, the line, and how often it stands. A PBS file repeats one for each CPU."""
    first: dict[str, int] = {}
    times = collections.Counter[str]()
    for number, line in enumerate(lines, 1):
        if line.strip():
            first.setdefault(line, number)
            times[line] += 1
    return ((place(number), line, times[line]) for line, number in first.items())


def _collect(lines: Iterable[tuple[str, str, int]], source: str) -> HostList:
    entries, notes, total = [], dict[str, str](), 0
    for where, line, times in lines:
        if len(line) > _MOST_LINE_BYTES:
            raise BadInput(f"{where}: the line is longer than {_MOST_LINE_BYTES >> 20} MiB")
        try:
            patterns, ignored = _parse_line(line)
            # Counted before anything is expanded. A PBS file repeats its names, so plain ones count later.
            total += times * sum(nodelist.size(pattern.name) for pattern in patterns if "[" in pattern.name)
        except BadInput as error:
            raise BadInput(f"{where}: {error}") from None
        _check_size(total, where)
        entries += [(where, pattern, times) for pattern in patterns]
        for key in ignored:
            notes.setdefault(key, f"{where}: ignoring the key {key!r}")
        for host in patterns:
            if host.slots and _looks_like_port(host.slots) and f":{host.slots}" in line:
                note = f"{where}: {host.name}:{host.slots} means {host.slots} workers; {_PORT_ADVICE}"
                notes.setdefault(":", note)
    if not entries:
        raise BadInput(f"{source} names no hosts")
    return HostList(_merge(entries), tuple(notes.values()))


def _check_size(total: int, where: str) -> None:
    if total > nodelist.MAX_HOSTS:
        raise BadInput(f"{where}: more than {nodelist.MAX_HOSTS:,} hosts")


def _merge(entries: list[tuple[str, Host, int]]) -> tuple[Host, ...]:
    """Fold repeats: a bare name counts one slot each time, and any other repeat must say the same."""
    first: dict[str, tuple[str, Host]] = {}
    repeats: dict[str, int] = {}
    for where, pattern, times in entries:
        for name in nodelist.expand(pattern.name) if "[" in pattern.name else [pattern.name]:
            if not (_NAME.fullmatch(name) or _is_ipv6(name)) or len(name) > nodelist.MAX_NAME_LENGTH:
                why = ": ssh would take it for an option" if name.startswith("-") else ""
                raise BadInput(f"{where}: {name[:80]!r} is not a host name{why}")
            before, host = first.setdefault(name.lower(), (where, Host(name, pattern.slots, pattern.user)))
            if (host.slots, host.user) != (pattern.slots, pattern.user):
                raise BadInput(f"{where}: {name} is already listed with other slots or another user, at {before}")
            repeats[host.name] = repeats.get(host.name, 0) + times
        _check_size(len(first), where)
    # Where names are repeated once for each slot, a name that stands once has one slot.
    by_repeats = any(host.slots is None and repeats[host.name] > 1 for _, host in first.values())
    return tuple(replace(h, slots=h.slots or repeats[h.name]) if by_repeats else h for _, h in first.values())


def _parse_line(line: str) -> tuple[list[Host], list[str]]:
    """The line's hosts, their names not yet expanded, and the keys that it ignores."""
    first, *words = "=".join(part.strip() for part in line.split("=")).split()
    while first.endswith(",") and words and "=" not in words[0]:
        first += words.pop(0)
    keys: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower().replace("-", "_")
        if not equals:
            raise BadInput(f"cannot read {word[:40]!r}: a line is a host and then keys, as in 'node01 slots=8'")
        if keys.setdefault(key, value) != value:
            raise BadInput(f"{key} is given twice")
    counts = [_slots(keys[key]) for key in _SLOT_KEYS if key in keys]
    hosts = [_parse_host(item, counts[0] if counts else None) for item in nodelist.split(first)]
    ignored = [key for key in keys if key not in _SLOT_KEYS]
    for key in itertools.filterfalse(_FOREIGN_KEY.fullmatch, ignored):
        misspelt = "slots" not in keys and difflib.get_close_matches(key[:40], _SLOT_KEYS, cutoff=0.7)
        if misspelt or any(host.slots is None for host in hosts):
            raise BadInput(f"unknown key {key[:40]!r}; did you mean 'slots'?")
    if len(counts) == 2 and 0 < counts[1] < counts[0]:
        raise BadInput(f"slots={counts[0]} is more than max_slots={counts[1]}")
    return hosts, ignored


def _parse_host(item: str, slots: int | None) -> Host:
    user, at, name = item.rpartition("@")
    if at and not _USER.fullmatch(user):
        raise BadInput(f"{user[:40]!r} is not a user name")
    if ":" in name and not _is_ipv6(name) and not _is_ipv6(name.strip("[]")):
        name, _, suffix = name.rpartition(":")
        if re.fullmatch("[0-9]{4,5}", suffix) and MAX_SLOTS < int(suffix) < 1 << 16:
            raise BadInput(f"the number of slots must be from 1 to {MAX_SLOTS}, not {suffix!r}; {_PORT_ADVICE}")
        if slots not in (None, _slots(suffix)):
            raise BadInput(f"{item[:80]!r} disagrees with slots={slots}")
        slots = _slots(suffix)
    return Host(name.strip("[]") if _is_ipv6(name.strip("[]")) else name, slots, user)


def _looks_like_port(slots: int) -> bool:
    return slots % 100 == 22 or slots > 1024


def _slots(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SLOTS:
        raise BadInput(f"the number of slots must be from 1 to {MAX_SLOTS}, not {text[:40]!r}")
    return int(text)


def _is_ipv6(text: str) -> bool:
    try:
        return ":" in text and bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False


def select(
    hosts: Sequence[Host], include: str | None, exclude: str | None, *, is_local: bool = False
) -> tuple[Host, ...]:
    """The hosts that are left, in their first order. The one host of a job that `is_local` is also `localhost`."""
    wanted = _parse_selection(include, hosts, "--include", is_local) if include else None
    unwanted = _parse_selection(exclude, hosts, "--exclude", is_local) if exclude else {}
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


def _parse_selection(text: str, hosts: Sequence[Host], flag: str, is_local: bool) -> dict[str, tuple[int, ...]]:
    """The slots named on each host; none stands for the whole host."""
    known = {host.name.lower(): host for host in hosts}
    here = dict.fromkeys(("localhost", "127.0.0.1"), hosts[0].name.lower()) if is_local else {}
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
            alike = [
                other for other in range(end, len(placed)) if _slot_counts(placed[other]) == _slot_counts(placed[place])
            ]
            best = min(alike, key=lambda other: marks.get(placed[other].name, 0), default=place)
            if marks.get(placed[best].name, 0) < marks[placed[place].name]:
                placed[place], placed[best] = placed[best], placed[place]
    spares = sorted(placed[ends[0] : ends[-1]], key=lambda host: marks.get(host.name, 0))
    return (*placed[: ends[0]], *spares, *placed[ends[-1] :])


def _slot_counts(host: Host) -> tuple[int | None, int]:
    return host.slots, len(host.skipped_devices)
