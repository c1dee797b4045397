"""Reading what people wrote, and wording what they will read."""

import enum
import json
import math
import re
import signal
import sys
from collections.abc import Iterable
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"webhook|token(?!s|iz)|secret|passw|passphrase|credential|(api|[_-]|account)key|^key$|auth(?!or)"
    r"|[_-](pwd|pass|signature)$|^sig$|(?-i:^[Pp]wd$)",  # PWD is the working folder
    re.I,
)
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s]+|[\w.%-]{1,80}:(?!\d+/)[^\s@]{1,256})(?=@)")
_URL_PARAMETER = re.compile(r"([?&][\w.-]+)(=)[^&\s'\"]+")
_BEARER_TOKEN = re.compile(r"(?<=bearer )[\w.~+/=-]{8,}", re.I)
_FLAG_WITH_VALUE = re.compile(r"(?<![^\s'\"])(-[\w.-]+|[\w.-]+(?==)|[\w-]+(?=: ))(=|:? +)(?!-)[^\s'\"]+")
_LISTED_VALUE = re.compile(r"(?<=[;,])( ?[\w.-]{1,80})(=)[^;,\s'\"]+")
_QUOTED_VALUE = re.compile(r"""\b([\w.-]{1,80})(['"]? ?[=:] ?['"])[^'"]+""")
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class StrEnum(str, enum.Enum):
    """An enum whose members are their words, in JSON and in messages. Python 3.10 has none."""

    __str__ = str.__str__

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> str:
        return name.lower()


def decode_file(data: bytes) -> str:
    """Text from a file as any editor saves it, with \\n for each line end."""
    import charset_normalizer  # workers load this module, and may not have the package

    # Left to choose among all encodings, it takes some short files in UTF-8 for Cyrillic or Chinese ones.
    likely = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "latin_1"]
    text = str(charset_normalizer.from_bytes(data, cp_isolation=likely, threshold=math.inf).best())
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError. The parser is imported late, since workers load this module and may not have it."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def printable(text: str) -> str:
    """`text` with nothing left in it that a terminal would act on."""
    text = _ESCAPE.sub("", text.replace("\r\n", "\n"))
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def masked(name: str, value: str) -> str:
    """The value of a variable or a flag, fit to be shown. It may be a command with flags of its own."""
    if is_secret(name):
        return MASK
    value = without_credentials(value)
    for pattern in (_QUOTED_VALUE, _LISTED_VALUE, _FLAG_WITH_VALUE):
        value = pattern.sub(_masked_value, value)
    return value


def masked_output(line: str) -> str:
    """A line that a script has printed, such as its parsed arguments."""
    return masked("", line)


def without_credentials(text: str) -> str:
    """Masks what is secret by its form alone: a URL's password or token, and a bearer token."""
    if "://" in text:
        text = _URL_PARAMETER.sub(_masked_value, _URL_PASSWORD.sub(MASK, text))
    return _BEARER_TOKEN.sub(MASK, text)


def _masked_value(match: re.Match[str]) -> str:
    return match[1] + match[2] + MASK if is_secret(match[1].lstrip("?& ")) else match[0]


def masked_arguments(arguments: Iterable[str]) -> tuple[str, ...]:
    shown, flag = [], ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        is_pair = equals and "://" not in name and not is_secret(flag)
        shown.append(f"{name}={masked(name, value)}" if is_pair else masked(flag, argument))
        flag = argument if argument.startswith("-") and not equals else ""
    return tuple(shown)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def listed(names: Iterable[str], most: int = 6) -> str:
    """`a, b and c`, cut short so that a thousand names still fit a line."""
    words = list(names)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks_text(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2 and 5`."""
    numbers = sorted(set(ranks))
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    words = [word for span in spans for word in ([f"{span[0]}-{span[-1]}"] if len(span) > 2 else map(str, span))]
    return ("rank " if len(numbers) == 1 else "ranks ") + listed(words)


def duration_text(seconds: float) -> str:
    """`40 s`, `12 min` or `3 h 05 min`."""
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60:02d} min"


def size_text(size: float) -> str:
    """`310 MiB` or `7.9 GiB`."""
    return f"{size / 2**20:.0f} MiB" if size < 2000 * 2**20 else f"{size / 2**30:.1f} GiB"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending_text(code: int) -> str:
    """How a process ended, from a status that is negative for a signal."""
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"


def last_lines(text: str, most: int) -> str:
    return "\n".join(text.rstrip().splitlines()[-most:])
