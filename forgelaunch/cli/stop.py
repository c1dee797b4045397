"""`forgelaunch stop` and `forgelaunch wait`."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forgelaunch import linux
from forgelaunch.cli import drawing, verdict
from forgelaunch.errors import BadInput
from forgelaunch.protocol import report
from forgelaunch.protocol.report import BAD_INPUT, UNHEALTHY, Report, Status
from forgelaunch.runs import asking, folder
from forgelaunch.runs.paths import RunPaths
from forgelaunch.text import listed, signal_name

_SIGNALS = (*linux.STOP_SIGNALS, signal.SIGKILL, *linux.NOTICE_SIGNALS)
_LOOK_S = 0.2
_LAST_WORK_S = 30.0  # the launcher's, after its verdict


def stop(run: str | None, signal_text: str) -> int:
    return _stop(_signal(signal_text), *_find(run))


def stop_all(name: str | None, signal_text: str) -> int:
    """They are stopped side by side, and one that cannot be does not spare the others."""

    def stop_one(run: tuple[Path, Report]) -> int:
        try:
            return _stop(number, *run)
        except BadInput as error:
            drawing.refuse(str(error))
            return BAD_INPUT

    number = _signal(signal_text)
    if not (runs := folder.live(name)):
        return _say(f"no live run fits {name!r}, so none was stopped" if name else "there are no live runs")
    with ThreadPoolExecutor(len(runs)) as pool:
        return max(pool.map(stop_one, runs))


def wait(run: str | None) -> int:
    path, stored = _find(run)
    while True:
        while folder.is_running(path) and (report.read(RunPaths(path).report) or stored).run_id == stored.run_id:
            time.sleep(_LOOK_S)
        # A later run with the same --run-dir has set this one's files aside.
        path = aside if (aside := RunPaths(path).earlier_run(stored.run_id or "")).exists() else path
        if (now := asking.current([(path, stored)], thorough=False)[0]).status is not Status.RUNNING:
            break
    _await_launcher(stored)
    drawing.show(2, *verdict.verdict(now))
    _say(f"run {stored.run_id} has ended as {now.status_text()}, with exit status {now.exit_code}")
    return now.exit_code or 0


def _stop(number: int, path: Path, stored: Report) -> int:
    is_notice = number in linux.NOTICE_SIGNALS
    if stored.status is not Status.RUNNING or folder.is_alive(stored.launcher) is False:
        if is_notice:
            raise BadInput(f"run {stored.run_id} has ended, so there is nothing to pass {signal_name(number)} on to")
        return _say(f"run {stored.run_id} had already ended")
    if is_notice and _is_starting(path, stored):
        raise BadInput(f"run {stored.run_id} is still starting, so no script could take {signal_name(number)}")
    if not (asking.send_signal(path, stored, number) or _signal_directly(stored, number)):
        host = stored.launcher.host if stored.launcher else "its host"
        drawing.refuse(f"the launcher of run {stored.run_id} on {host} does not answer: it is dead or stopped")
        return UNHEALTHY
    if is_notice:
        return _say(f"{signal_name(number)} was passed on to run {stored.run_id}")
    return _await_end(path, stored)


def _find(run: str | None) -> tuple[Path, Report]:
    path, stored = folder.find(run, _refuse)
    if run is None and len(folder.live(None)) > 1:
        _say(f"several runs are live; taking the newest, {stored.run_id}")
    return path, stored


def _refuse(doubt: str) -> None:
    raise BadInput(f"{doubt}; give the id")


def _signal(text: str) -> int:
    for number in _SIGNALS:
        if text.upper() in (number.name, number.name.removeprefix("SIG"), str(number.value)):
            return number
    names = listed((number.name.removeprefix("SIG") for number in _SIGNALS), len(_SIGNALS))
    raise BadInput(f"--signal takes one of {names}, not {text[:40]!r}")


def _is_starting(path: Path, stored: Report) -> bool:
    now = asking.current([(path, stored)], thorough=False)[0]
    return (
        now.status is Status.RUNNING
        and not asking.is_silent(now)
        and all(rank.state == "starting" for rank in now.ranks)
    )


def _signal_directly(stored: Report, number: int) -> bool:
    """A launcher on this host may have been stopped with Ctrl-Z, or have a folder that is full."""
    if not (stored.launcher and folder.is_alive(stored.launcher)):
        return False
    linux.send(stored.launcher.pid, signal.SIGTERM if number == signal.SIGHUP else number)
    linux.send(stored.launcher.pid, signal.SIGCONT)
    return True


def _await_end(path: Path, stored: Report) -> int:
    """The launcher bounds its own stopping, so this waits for as long as it answers."""
    while (now := asking.current([(path, stored)], thorough=False)[0]).status is Status.RUNNING:
        if asking.is_silent(now):
            break
        time.sleep(asking.POLL_S)
    _await_launcher(stored)
    now = report.read(RunPaths(path).report) or now
    if not now.ended and folder.is_alive(stored.launcher) is not False:
        drawing.refuse(f"run {stored.run_id} was told to stop, and its launcher no longer answers")
        return UNHEALTHY
    return _say(f"run {stored.run_id} has ended" + (f", with exit status {now.exit_code}" if now.ended else ""))


def _await_launcher(stored: Report) -> None:
    deadline = time.monotonic() + _LAST_WORK_S
    while folder.is_alive(stored.launcher) and time.monotonic() < deadline:
        time.sleep(0.05)


def _say(text: str) -> int:
    drawing.show(2, drawing.line("", "", text))
    return 0
