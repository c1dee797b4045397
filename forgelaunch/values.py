"""Frozen dataclasses that are quick to define.

For each frozen dataclass Python compiles six methods, and ours added up to a third of a kept template's start. These
have only their __init__ compiled, and share the rest. That nothing assigns to a field is left to mypy.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")
if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python 3.10 has none, and it means something to type checkers only

    def dataclass_transform(**_):
        return lambda decorator: decorator


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(*, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    def define(kind: Any) -> Any:
        kind.__doc__ = kind.__doc__ or kind.__name__  # or one is made from the signature, which is slow too
        dataclasses.dataclass(kind, eq=False, repr=False, kw_only=kw_only)
        key = operator.attrgetter("__class__", *(each.name for each in dataclasses.fields(kind) if each.compare))
        kind.__eq__ = lambda self, other: type(other) is type(self) and key(self) == key(other)
        kind.__hash__ = lambda self: hash(key(self))
        kind.__repr__ = _repr
        return kind

    return define


def _repr(value: Any) -> str:
    fields = (f"{each.name}={getattr(value, each.name)!r}" for each in dataclasses.fields(value) if each.repr)
    return f"{type(value).__name__}({', '.join(fields)})"
