"""Keeping secrets out of events and reports. A script's error may quote a token, which only the rank's log keeps."""

import dataclasses
import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from forgelaunch.text import MASK, masked, masked_arguments, without_credentials

T = TypeVar("T")
_SHORTEST = 6
_BASE64 = re.compile(r"(?=.*[A-Z])(?=.*\d)[A-Za-z\d+/=]{20,}")  # a key may begin with a slash, as a key's file does
# A run is found by these, and a host is told from the others. A password may well be a word that is part of one.
_NAMES = frozenset(("run_id", "run_dir", "name", "host", "hosts", "launcher", "logs", "slurm_job_id", "role", "start"))


class Secrets:
    def __init__(self, variables: Mapping[str, str], arguments: Sequence[str] = (), known: Sequence[str] = ()) -> None:
        sources = [(value, masked(name, value)) for name, value in variables.items()]
        sources += zip(arguments, masked_arguments(arguments), strict=True)
        found = {secret for whole, shown in sources for secret in _hidden_parts(whole, shown)} | {*known}
        kept = (each for each in found if len(each) >= _SHORTEST and (each[0] != "/" or _BASE64.fullmatch(each)))
        values = {form for each in kept for form in (each, repr(each)[1:-1], json.dumps(each)[1:-1])}
        self.values = sorted(values, key=len, reverse=True)  # one may hold another

    def masked(self, value: T) -> T:
        """An event or a report, or a copy of it if it holds a secret."""
        result: T = self._masked(value)
        return result

    def _masked(self, value: Any) -> Any:
        if type(value) is str:
            for secret in self.values:
                value = value.replace(secret, MASK)
            return without_credentials(value)
        if type(value) in (tuple, list):
            return type(value)(map(self._masked, value))
        if type(value) is dict:
            return {key: self._masked(each) for key, each in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {name: self._masked(each) for name, each in vars(value).items() if each and name not in _NAMES}
            if any(each != getattr(value, name) for name, each in fields.items()):
                return dataclasses.replace(value, **fields)
        return value


def _hidden_parts(whole: str, shown: str) -> Iterator[str]:
    """What the masks in `shown` stand for. Of `user:password` the password counts by itself too, also decoded."""
    first, *pieces = shown.split(MASK)
    rest = whole[len(first) :]
    for piece in pieces if shown != whole else ():
        hidden, _, rest = rest.partition(piece) if piece else (rest, "", "")
        password = hidden.partition(":")[2] if piece.startswith("@") else ""
        yield from (hidden, password, urllib.parse.unquote(password))
