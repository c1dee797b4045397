"""`python -m forgelaunch.host.hardware_reader GPU...`: a line of readings every few seconds, and on SIGUSR1 or an Xid.

It is a process of its own, because a wedged driver blocks its caller for good.
"""

import contextlib
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from forgelaunch import linux
from forgelaunch.host.nvml import Device
from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import HardwareReading, Xid

READING_S = 3.0
_LISTEN_S = 0.2
_COUNTERS = ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors", "local_link_integrity_errors")


def infiniband_errors(sysfs: Path = Path("/sys")) -> dict[str, int]:
    ports = sorted(sysfs.glob("class/infiniband/*/ports/*"))
    texts = {f"{p.parts[-3]}:{p.name}/{name}": linux.read(p / "counters" / name) for p in ports for name in _COUNTERS}
    return {counter: int(text) for counter, text in texts.items() if text.isdecimal()}


class _Gpus:
    def __init__(self, entries: Sequence[str]) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml, self._asker = pynvml, Device(pynvml)
        total = self._asker.ask(pynvml.nvmlDeviceGetCount) or 0
        self._entries, self._total = entries, total
        self._devices = self._open()
        self._events = self._asker.ask(pynvml.nvmlEventSetCreate)
        for device in (each for each in self._devices if each.handle is not None and self._events is not None):
            self._asker.ask(
                pynvml.nvmlDeviceRegisterEvents, device.handle, pynvml.nvmlEventTypeXidCriticalError, self._events
            )

    def read(self, xids: Sequence[Xid], *, is_answer: bool) -> HardwareReading:
        """The handles are asked for afresh, since a GPU that has failed may give none."""
        gpus = tuple(device.health() for device in self._open())
        return HardwareReading(gpus, tuple(xids), infiniband_errors(), is_answer)

    def _open(self) -> list[Device]:
        return [Device(self._nvml).opened(place, entry, self._total) for place, entry in enumerate(self._entries)]

    def await_xid(self) -> Xid | None:
        """A GPU that is lost makes the wait fail at once."""
        began, event = time.monotonic(), None
        if self._events is not None:
            event = self._asker.ask(self._nvml.nvmlEventSetWait_v2, self._events, int(_LISTEN_S * 1000))
        if event is None:
            time.sleep(max(0, began + _LISTEN_S - time.monotonic()))
            return None
        known = {_address(each.handle): each.index for each in self._devices if each.handle is not None}
        return Xid(known.get(_address(event.device), self._devices[0].index), int(event.eventData))


def _address(handle: "ctypes._Pointer[ctypes.Structure]") -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def main(entries: Sequence[str]) -> None:
    asked = threading.Event()
    for number in (*linux.STOP_SIGNALS, signal.SIGUSR2):  # a scheduler may signal every process of the job
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda *_: asked.set())
    gpus, due = _Gpus(entries) if entries else None, 0.0
    while True:
        is_answer, xid = asked.is_set(), None
        if gpus and due:
            xid = gpus.await_xid()
        elif due:
            time.sleep(_LISTEN_S)
        if is_answer and not xid:  # every Xid that came before the question has been told
            asked.clear()
        elif not xid and time.monotonic() < due:
            continue
        xids, is_answer = [xid] if xid else [], is_answer and not xid
        reading = (
            gpus.read(xids, is_answer=is_answer) if gpus else HardwareReading((), (), infiniband_errors(), is_answer)
        )
        print(codec.dumps(reading), flush=True)
        due = time.monotonic() + READING_S


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main(sys.argv[1:])
