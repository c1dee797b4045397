"""Keeping secrets out of events and reports. A script's error may quote a token, which only the rank's log keeps."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from forgelaunch.text import MASK, is_secret

T = TypeVar("T")
_SHORTEST = 6
_FREE_TEXT = ("summary", "detail", "text", "command", "fault", "faults", "warnings", "attempts")


class Secrets:
    def __init__(self, variables: Mapping[str, str]) -> None:
        values = (value for name, value in variables.items() if is_secret(name))
        self._values = [value for value in values if len(value) >= _SHORTEST and not value.startswith("/")]

    def masked(self, value: T) -> T:
        """A copy of an event or a report."""
        result: T = self._masked(value) if self._values else value
        return result

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self._values:
                value = value.replace(secret, MASK)
        elif isinstance(value, tuple):
            value = tuple(map(self._masked, value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {name: self._masked(each) for name, each in vars(value).items() if name in _FREE_TEXT}
            value = dataclasses.replace(value, **fields)
        return value
