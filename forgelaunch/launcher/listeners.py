"""Those outside the job who follow its events: hooks, the metrics file, and the hosts' history."""

import asyncio
from typing import Protocol

from forgelaunch.history.recording import HistoryRecorder
from forgelaunch.launcher import kept_hosts
from forgelaunch.launcher.context import Context
from forgelaunch.notifications import hooks


class _Listener(Protocol):
    async def close(self) -> None: ...


class Listeners:
    def __init__(self, context: Context) -> None:
        settings, stream = context.asked.settings, context.events
        self._all: list[_Listener] = [HistoryRecorder(settings.history_dir, stream, context.tasks)]
        if context.asked.entry:
            self._all += hooks.subscribe(settings, stream, context.tasks)
        if context.asked.entry and settings.keep_warm:
            self._all.append(kept_hosts.Recorder(settings, context.asked.plan.hosts, stream))
        if context.asked.entry and settings.metrics_file:
            from forgelaunch.notifications.metrics import MetricsFile  # its library takes a while to load

            self._all.append(MetricsFile(settings.metrics_file, stream))

    async def close(self) -> None:
        """Each has a bound of its own."""
        await asyncio.gather(*(each.close() for each in self._all))
