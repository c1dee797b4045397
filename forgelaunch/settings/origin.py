"""Where a setting's value came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    name: str
    """A flag, `$VARIABLE`, or the path of a file."""
    is_file: bool = False

    def __str__(self) -> str:
        return self.name
