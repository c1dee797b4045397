"""Dataclasses to JSON and back, checking every type on the way in.

Workers use this too, so it stays within the standard library.
"""

import base64
import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_FieldReader = Callable[[Any], Any]
INTERNAL = {"internal": True}
"""The metadata of a field that our processes send to each other, and that is left out of what users read."""


class WireError(ValueError):
    """The data is not what it should be."""


class Codec:
    """Encodes each of a set of dataclasses as one line of JSON, tagged with its name."""

    def __init__(self, *kinds: type) -> None:
        self.kinds = {kind.__name__: kind for kind in kinds}

    def encode(self, message: object) -> bytes:
        return dumps([type(message).__name__, message]).encode() + b"\n"

    def decode(self, line: bytes) -> object:
        match parse(line):
            case [str(name), body] if name in self.kinds:
                return load(self.kinds[name], body)
        raise WireError("not a known message")


def dumps(value: object) -> str:
    return json.dumps(value, default=_plain, separators=(",", ":"))


def dumps_briefly(value: object) -> str:
    """Without the fields that are at their defaults, so only for a reader of the same version."""
    return json.dumps(value, default=_brief, separators=(",", ":"))


def dumps_public(value: object, indent: int | None = None) -> str:
    """Without the internal fields."""
    return json.dumps(value, default=public, indent=indent)


def parse(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WireError(f"not JSON: {error}") from None


def load(kind: type[T], data: object) -> T:
    """Build a `kind` from parsed JSON. Unknown fields are passed over, so that fields can be added."""
    value: T = _reader(typing.cast(Any, kind))(data)
    return value


def _plain(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else vars(value)


def _brief(value: object) -> object:
    if isinstance(value, bytes):
        return _plain(value)
    defaults = vars(type(value))
    return {name: each for name, each in vars(value).items() if name not in defaults or each != defaults[name]}


def public(value: Any) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.metadata != INTERNAL}


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise WireError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
    return value


@functools.cache
def _reader(hint: Any) -> _FieldReader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # only `X | None`
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        item = _reader(arguments[0])
        return lambda value: tuple(map(item, _expect(value, list)))
    if origin is dict:
        entry = _reader(arguments[1])
        return lambda value: {key: entry(each) for key, each in _expect(value, dict).items()}
    if origin is typing.Literal:
        return functools.partial(_read_choice, arguments)
    if isinstance(hint, enum.EnumMeta):
        return functools.partial(_read_choice, tuple(hint))
    if dataclasses.is_dataclass(hint):
        readers = {field.name: _reader(typing.cast(Any, field.type)) for field in dataclasses.fields(hint)}
        return functools.partial(_read_fields, hint, readers)
    if hint is bytes:
        return _read_bytes
    kinds = (float, int) if hint is float else (hint,)
    return lambda value: value if type(value) in kinds else _expect(value, *kinds)


def _read_choice(choices: tuple[object, ...], value: object) -> object:
    if value not in choices:
        raise WireError(f"expected one of {', '.join(map(str, choices))}")
    return choices[choices.index(value)]


def _read_fields(kind: Any, readers: dict[str, _FieldReader], value: object) -> object:
    fields = {name: readers[name](each) for name, each in _expect(value, dict).items() if name in readers}
    try:
        return kind(**fields)
    except TypeError as error:
        raise WireError(str(error)) from None


def _read_bytes(value: object) -> bytes:
    try:
        return base64.b64decode(_expect(value, str), validate=True)
    except ValueError as error:
        raise WireError(str(error)) from None
