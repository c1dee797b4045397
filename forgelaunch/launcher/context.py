"""What a launcher works with, whether it leads or follows."""

import asyncio
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from forgelaunch import linux
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.launcher.records import Records
from forgelaunch.protocol.report import Report
from forgelaunch.protocol.updates import Output
from forgelaunch.runs import folder
from forgelaunch.runs.events import EventStream, Started
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import Tasks

Receiver = Callable[[int], None]


@dataclass
class Context:
    asked: Invocation
    events: EventStream
    tasks: Tasks
    console: Console
    records: Records
    show_verdict: Callable[[Report], None]
    was_signalled: bool = False

    def announce_start(self, run_folder: Path | None) -> None:
        scheduler = self.asked.plan.scheduler
        started = Started(
            run_dir=str(run_folder) if run_folder else None,
            command=self.asked.command(),
            slurm_job_id=(scheduler.job_id or None) if scheduler else None,
            slurm_task_job_id=(scheduler.task_job_id or None) if scheduler else None,
            launcher=folder.this_process(),
            run_name=self.asked.settings.name if self.asked.entry else None,
        )
        self.events.emit(started)

    def show_output(self, host: str, output: Output, credit: Callable[[int], None]) -> None:
        """Without their credit, the ranks would come to wait in print. So an error here costs only the output."""
        try:
            self.records.log(output)
        except Exception as error:
            self.events.warn_of_error(error)
        try:
            self.console.take(host, output, credit)
        except Exception as error:
            self.events.warn_of_error(error)
            credit(len(output.data))

    def handle_signals(self, on_stop: Receiver, on_notice: Receiver) -> Receiver:
        """Returns what takes a signal that has come by another way."""

        def stop(number: int) -> None:
            self.was_signalled = True
            on_stop(number)

        handle_signals(self.asked.settings, stop, on_notice)
        return lambda number: on_notice(number) if number in linux.NOTICE_SIGNALS else stop(number)


def handle_signals(settings: Settings, on_stop: Callable[[int], None], on_notice: Callable[[int], None]) -> None:
    loop = asyncio.get_running_loop()
    further = [signal.Signals[name] for name in (settings.signals_to_handle or "").split(",") if name]
    for number in {*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS, *further}:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            loop.add_signal_handler(number, on_notice if number in linux.NOTICE_SIGNALS else on_stop, number)
