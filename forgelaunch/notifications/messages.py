"""Which events are passed on, and in what words. Pure."""

import collections
import html
import json
import re
import shlex

from forgelaunch.runs import events
from forgelaunch.runs.events import Record
from forgelaunch.runs.report import Report
from forgelaunch.text import count, printable

_WINDOW_S = 600.0
_MOST_ALIKE = {events.Warned.name: 1, events.Restarted.name: 3}
_MOST_OF_A_KIND = 10
_LONGEST_TEXT = 2500


class Repeats:
    """A job that fails in a loop, or a warning for each of a thousand hosts, must not flood a channel."""

    def __init__(self) -> None:
        self._passed: dict[str, list[tuple[float, object]]] = collections.defaultdict(list)
        self.held_back = 0

    def lets_pass(self, record: Record) -> bool:
        event = record.event
        if not isinstance(event, events.Warned | events.Restarted):
            return isinstance(event, events.Started | events.Ended)
        fault = event.fault
        likeness = fault and (fault.kind, fault.hosts, re.sub(r"\d+", "", fault.headline))
        recent = [(at, like) for at, like in self._passed[event.name] if record.time - at < _WINDOW_S]
        repeats = sum(like == likeness for _, like in recent)
        if len(recent) >= _MOST_OF_A_KIND or repeats >= _MOST_ALIKE[event.name]:
            self.held_back += 1
            return False
        self._passed[event.name] = [*recent, (record.time, likeness)]
        return True


def payload(record: Record, report: Report, held_back: int, *, for_slack: bool) -> bytes:
    """The event's line, with a sentence for people. Slack would take `<!channel>` in a script's error for a mention."""
    sentence = printable(f"{report.name or shlex.join(report.command)[:80]} ({record.run_id}) {_said(record)}")
    sentence = sentence[:_LONGEST_TEXT]
    words = {"text": html.escape(sentence, quote=False), "mrkdwn": False} if for_slack else {"text": sentence}
    fields = json.loads(record.to_line()) | words | {"name": report.name, "held_back": held_back}
    return json.dumps(fields).encode() + b"\n"


def _said(record: Record) -> str:
    match event := record.event:
        case events.Started():
            return f"has started on {event.launcher.host}."
        case events.Warned(fault):
            return f"has a warning: {fault.summary} {fault.fix}".rstrip()
        case events.Restarted(reason, restarts, most, fault):
            which = f" ({restarts} of {count(most, 'restart')})" if reason == "failure" else ""
            return f"is starting again{which}: {fault.summary if fault else 'a node has joined.'}"
    assert isinstance(event, events.Ended)
    cause = f": {event.fault.summary}" if event.fault else "."
    return f"has ended as {event.status}, with exit status {event.exit_code}{cause}"
