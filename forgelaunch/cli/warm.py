"""`forgelaunch warm`."""

import contextlib

from forgelaunch.cli import drawing
from forgelaunch.node import kept
from forgelaunch.text import count
from forgelaunch.worker.protocol import ANSWERS, MAX_REPORT_BYTES, Describe, Description, send_order

_ANSWER_S = 10.0


def show(*, stop: bool) -> None:
    found = [each for address in kept.addresses() if (each := _ask(address, Describe(stop)))]
    if stop:
        in_use = sum(bool(each.launches) for each in found)
        later = f"; {in_use} will end when the running launches do" if in_use else ""
        drawing.show(1, drawing.plain(f"Stopped {count(len(found), 'template')}{later}."))
    elif found:
        rows = [(str(each.pid), each.script, _state(each), each.folder, each.python) for each in found]
        drawing.show(1, drawing.table(["pid", "script", "state", "folder", "interpreter"], rows))
    else:
        drawing.show(1, drawing.plain("No template is kept on this host. `forgelaunch run --keep-warm S` keeps one."))


def _ask(address: str, question: Describe) -> Description | None:
    if (connection := kept.connect(address)) is None:
        return None
    with connection, contextlib.suppress(OSError, ValueError):
        connection.settimeout(_ANSWER_S)
        send_order(connection, question)
        answer = ANSWERS.decode(connection.recv(MAX_REPORT_BYTES))
        return answer if isinstance(answer, Description) else None
    return None


def _state(template: Description) -> str:
    return "in use" if template.launches else f"idle, ends in {template.seconds_left:.0f} s"
