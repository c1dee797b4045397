"""The launcher's own signals."""

import asyncio
import signal
from collections.abc import Callable

from forgelaunch import linux
from forgelaunch.settings.schema import Settings


def handle(settings: Settings, on_stop: Callable[[int], None], on_notice: Callable[[int], None]) -> None:
    loop = asyncio.get_running_loop()
    further = [signal.Signals[name] for name in (settings.signals_to_handle or "").split(",") if name]
    for number in {*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS, *further}:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            loop.add_signal_handler(number, on_notice if number in linux.NOTICE_SIGNALS else on_stop, number)
