"""How a call from one host to another can end. docs/probing.md says what each means."""

from typing import Literal

LinkOutcome = Literal["ok", "refused", "dropped", "unreachable", "small-only", "mute", "impostor"]
