"""The hosts on which launches have kept a template, so that `forgelaunch warm` can reach them."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from forgelaunch import files, linux
from forgelaunch.host import interfaces
from forgelaunch.node import template
from forgelaunch.protocol import codec, orders, updates
from forgelaunch.protocol.channel import ChannelClosed
from forgelaunch.protocol.local import Description
from forgelaunch.runs import events
from forgelaunch.runs.disk import DiskWriter
from forgelaunch.runs.events import EventStream
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import ssh
from forgelaunch.starters.direct import MOST_CONNECTING
from forgelaunch.waiting import in_thread, wait_for

_FOLDER = "kept-1"  # the number is the version of the format
_ANSWER_S = 30.0


@dataclass(frozen=True)
class _Entry:
    """How to get a node running on one host."""

    host: str
    user: str
    python: str | None
    node_prefix: str | None
    idle_by: float | None
    """The time by which its template has ended, unless it was used again. None while the launch runs."""


class KeptHostsRecorder:
    """Notes the job's hosts when its script starts, and again at its end."""

    def __init__(self, settings: Settings, hosts: Iterable[Host], stream: EventStream) -> None:
        self._settings, self._users, self._stream = settings, {host.name: host.user for host in hosts}, stream
        self._writer = DiskWriter(lambda error: None)  # the warning about the logs says enough
        stream.subscribe(self._take)

    async def close(self) -> None:
        await self._writer.drained()

    def _take(self, record: events.Record) -> None:
        if isinstance(record.event, events.ScriptStarted | events.Ended):
            settings, has_ended = self._settings, isinstance(record.event, events.Ended)
            idle_by = time.time() + settings.keep_warm if has_ended else None
            for name in {node.host.partition("#")[0] for node in self._stream.report.nodes if node.start == "warm"}:
                entry = _Entry(name, self._users.get(name, ""), settings.python, settings.node_prefix, idle_by)
                self._writer.submit(partial(_save, entry))


async def ask_all(*, stop: bool) -> tuple[dict[str, list[Description]], dict[str, str]]:
    """By host: its templates, or why it could not be asked. A host that has none is forgotten."""
    found, errors = {socket.gethostname(): await in_thread(partial(template.describe_kept, stop=stop))}, {}
    slots = asyncio.Semaphore(MOST_CONNECTING)

    async def ask(path: Path) -> None:
        with contextlib.suppress(codec.WireError):
            entry = codec.load(_Entry, codec.parse(linux.read_bytes(path)))
            if not entry.user and await interfaces.is_own_host(entry.host):
                return  # other hosts that share this folder still need the entry
            async with slots:
                answer = await _ask(entry, stop=stop)
            is_overdue = entry.idle_by is not None and entry.idle_by < time.time()
            if isinstance(answer, list):
                found[entry.host] = answer
            elif not is_overdue:
                errors[entry.host] = answer
            if answer == [] or (isinstance(answer, str) and is_overdue):
                path.unlink(missing_ok=True)

    await asyncio.gather(*map(ask, (files.user_folder("STATE") / _FOLDER).glob("*.json")))
    return dict(sorted(found.items())), errors


async def _ask(entry: _Entry, *, stop: bool) -> list[Description] | str:
    settings = Settings(python=entry.python, node_prefix=entry.node_prefix)
    try:
        process, channel = await ssh.start(Host(entry.host, user=entry.user), settings)
    except OSError as error:
        return f"ssh cannot be run: {error.strerror}"
    try:
        await wait_for(channel.receive_hello(), _ANSWER_S)
        channel.send(orders.DescribeKept(stop))
        answer = (await wait_for(channel.receive(), _ANSWER_S)).message
        return list(answer.templates) if isinstance(answer, updates.Kept) else "it has another forgelaunch"
    except (ChannelClosed, TimeoutError):
        await process.ends_within(1)
        return process.errors(1) or "it gives no answer"
    finally:
        channel.abort()
        await process.end(1)


def _save(entry: _Entry) -> None:
    folder = files.user_folder("STATE") / _FOLDER
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.write_text(folder / f"{quote(f'{entry.user}@{entry.host}', safe='')}.json", codec.dumps(entry))
