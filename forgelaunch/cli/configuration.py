"""`forgelaunch config`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from rich.console import RenderableType

from forgelaunch.cli import drawing, streams
from forgelaunch.settings import layers


def show(flags: Mapping[str, Any], config: str | None, *, as_json: bool) -> None:
    described = layers.describe(layers.resolve(flags, config, os.environ))
    if as_json:
        streams.write(1, json.dumps(described, indent=2).encode() + b"\n")
    else:
        drawing.show(1, settings_table(described))


def settings_table(described: Mapping[str, Mapping[str, Any]]) -> RenderableType:
    rows = [
        (name, _shown(each["value"]), drawing.plain(each["source"], "dim" if each["source"] == "default" else "cyan"))
        for name, each in described.items()
    ]
    return drawing.table(["setting", "value", "from"], rows)


def _shown(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float():
            return f"{value:g}"
        case (int(least), int(most)):
            return f"{least}:{most}"
        case tuple():
            return ", ".join(value) or "-"
    return "-" if value in (None, {}) else str(value)
