"""The kinds of value that a setting can take."""

import re
import shlex
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

_MAX_SECONDS = 1e9
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""")
_SHELL_OPERATOR = re.compile(r"\|.*|&&?|[\d&]?[<>].*|.*;")  # as a word, or joined to a word in the usual ways
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *(s|min|m|h|d) *")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Kind:
    """`convert` takes a value of one of `types`, or any text. It raises ValueError."""

    metavar: str
    expects: str
    types: tuple[type, ...]
    convert: Callable[[Any], Any]
    is_path: bool = False
    many: bool = False
    """A list in files and a repeatable flag; the layers add to each other."""
    is_command_line: bool = False
    """Its items are arguments: their order matters, and a variable gives them as a shell's words."""
    choices: tuple[str, ...] = ()


def _text(value: str) -> str:
    if "\0" in value:
        raise ValueError
    return value


def _filled(value: str) -> str:
    if not value.strip():
        raise ValueError
    return _text(value)


def _boolean(value: bool | str) -> bool:
    if isinstance(value, str):
        return _BOOLEANS[value.lower()] if value.lower() in _BOOLEANS else bool(int(value))
    return value


def _number(convert: Callable[[Any], float], low: float, high: float) -> Callable[[Any], float]:
    def checked(value: object) -> float:
        if not low <= convert(value) <= high:
            raise ValueError
        return convert(value)

    return checked


def _seconds(value: float | str) -> float:
    """A number, or a time such as 90s, 10m, 1h30m or 1d."""
    if isinstance(value, str) and len(value) < 100 and re.fullmatch(f"(?:{_AMOUNT.pattern})+", value.strip()):
        return sum(float(number) * _UNIT_S[unit] for number, unit in _AMOUNT.findall(value))
    return float(value)


def whole(low: int, high: int = 1_000_000) -> Kind:
    return Kind("N", f"a whole number from {low} to {high}", (int,), _number(int, low, high))


def choice(*words: str, many: bool = False) -> Kind:
    return replace(matching("|".join(words), f"one of {', '.join(words)}", "|".join(words)), many=many, choices=words)


def matching(metavar: str, expects: str, pattern: str, types: tuple[type, ...] = (str,)) -> Kind:
    def checked(value: object) -> str:
        if not re.fullmatch(pattern, str(value).strip()):
            raise ValueError
        return str(value).strip()

    return Kind(metavar, expects, types, checked)


def text(metavar: str, *, many: bool = False, may_be_empty: bool = False) -> Kind:
    return Kind(metavar, "text" if may_be_empty else "some text", (str,), _text if may_be_empty else _filled, many=many)


def path(metavar: str, *, many: bool = False) -> Kind:
    return Kind(metavar, "a path", (str,), _filled, is_path=True, many=many)


def _range(value: object, most: int) -> tuple[int, int]:
    low, colon, high = str(value).partition(":")
    if not 1 <= int(low) <= int(high if colon else low) <= most:
        raise ValueError
    return int(low), int(high or low)


def _command(value: str) -> str:
    shlex.split(value)
    return _text(value)


def _program(value: str) -> str:
    """No shell runs it. An operator between quotes is a plain argument."""
    unquoted = _QUOTED.sub("x", value).split()
    if not shlex.split(value) or any(map(_SHELL_OPERATOR.fullmatch, unquoted)):
        raise ValueError
    return _text(value)


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+[!-~]*", value.strip(), re.I):
        raise ValueError
    return value.strip()


def _seconds_or_auto(value: object) -> object:
    return "auto" if value == "auto" else SECONDS.convert(value)


def _signals(value: str) -> str:
    names = [name.strip() for name in value.split(",")]
    if any(name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD") for name in names):
        raise ValueError
    return ",".join(names)


def _variable(value: object) -> str:
    return str(int(value)) if isinstance(value, bool) else _text(str(value))


SWITCH = Kind("", "true or false", (bool,), _boolean)
SECONDS = Kind(
    "S", "a number of seconds above 0, or a time such as 10m", (int, float), _number(_seconds, 1e-3, _MAX_SECONDS)
)
SECONDS_OR_ZERO = Kind(
    "S", "a number of seconds, or a time such as 10m", (int, float), _number(_seconds, 0, _MAX_SECONDS)
)
BANDWIDTH = Kind("GB/S", "a number of GB/s", (int, float), _number(float, 0, 1e6))
NODE_RANGE = Kind("N|MIN:MAX", "a number of nodes, or MIN:MAX", (int, str), partial(_range, most=100_000))
PORT_RANGE = Kind("N|MIN:MAX", "a port, or MIN:MAX", (int, str), partial(_range, most=65535))
COMMAND = Kind("CMD", "a command, with its quotes closed", (str,), _command)
PROGRAM = Kind("CMD", "a command with its quotes closed, and with any |, && or > inside sh -c '...'", (str,), _program)
PROGRAMS = replace(PROGRAM, many=True)
URL = Kind("URL", "an http or https URL", (str,), _url)
SECONDS_OR_AUTO = Kind(
    "S|auto", "a number of seconds above 0, a time such as 10m, or auto", (int, float, str), _seconds_or_auto
)
NAME = matching("NAME", "a name of up to 100 characters, with no slash", r"[^/\x00-\x1f\x7f]{1,100}", (str, int))
ARGUMENTS = Kind("X", "an argument", (str,), _filled, many=True, is_command_line=True)
SIGNALS = Kind("NAMES", "signals that can be caught, such as SIGTERM,SIGINT", (str,), _signals)
PRIVATE_DEVICES = ("npu", "mlu", "musa", "sdaa", "hpu", "privateuseone")  # names that plug-ins give torch's spare type
WORKERS = matching(
    "N",
    "from 1 to 9999, or auto, gpu, cpu or xpu",
    "|".join(["[1-9][0-9]{0,3}", "auto", "gpu", "cpu", "xpu", *PRIVATE_DEVICES]),
    (int, str),
)
STREAMS = matching("MAP", "0 to 3, or a map such as 0:1,1:2", r"[0-3]|\d+:[0-3](,\d+:[0-3])*", (int, str))
PAIRS = matching("K=V,...", "pairs such as join_timeout=60,is_host=1", r"([^,=\s][^,=]*=[^,]+(,\s*(?=.)|$))*")
VARIABLE = Kind("K=V", "text or a number", (str, int, float, bool), _variable)
