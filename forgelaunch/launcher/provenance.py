"""What the launcher knows of what is being run: its folder, its settings and its commit."""

import os
import re

from forgelaunch import files
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.protocol.local import PACKAGE
from forgelaunch.runs.events import EventStream
from forgelaunch.settings import layers
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import output_of

_GIT_S = 30.0
_LONGEST_VALUE, _MOST_SETTINGS = 500, 300


async def record(asked: Invocation, events: EventStream) -> None:
    """The job does not wait for it. Files that git does not track are no changes, since the job makes its own."""
    if asked.entry is None:
        return
    described = layers.describe(asked.resolved)
    given = [(name, each["value"]) for name, each in described.items() if each["source"] != "default"]
    given = [(name, value) for name, value in given if value is not False or getattr(Settings, name, None)]
    settings = {name: layers.shown(value)[:_LONGEST_VALUE] for name, value in given[:_MOST_SETTINGS]}
    events.add_provenance(folder=os.getcwd(), settings=settings)
    scripts = os.path.dirname(os.path.abspath(asked.entry.target))
    is_users = asked.entry.kind == "script" and not (files.is_installed(scripts) or scripts.startswith(PACKAGE))
    for folder in dict.fromkeys([scripts] * is_users + [os.getcwd()]):
        git = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", folder)
        code, text = await output_of(*git, "status", "--porcelain=v2", "--branch", "-uno", seconds=_GIT_S)
        if not code and (commit := re.search(r"^# branch\.oid ([0-9a-f]+)$", text, re.M)):
            events.add_provenance(git_commit=commit[1], git_has_changes=bool(re.search(r"^[12u] ", text, re.M)))
            return
