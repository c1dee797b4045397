"""How long a stall may last: --hang-timeout's seconds, or with `auto` a limit that is learnt over all attempts."""

from forgelaunch.settings.schema import Settings

_MARGIN = 5


class HangLimit:
    def __init__(self, settings: Settings) -> None:
        self._given, self._floor_s = settings.hang_timeout, settings.hang_timeout_floor
        self._longest_pause_s = self._pause_s = 0.0

    def seconds(self, *, has_stepped: bool) -> float | None:
        """None if there is no limit. A start is unlike any later pause, so `auto` sets none before the first step."""
        if not isinstance(self._given, str):
            return self._given
        return max(self._floor_s, _MARGIN * self._longest_pause_s) if has_stepped else None

    def note_pause(self, seconds: float) -> None:
        """For how long the job has now stood still. A pause counts once it is over, even if a restart ended it."""
        if seconds < self._pause_s:
            self._longest_pause_s = max(self._longest_pause_s, self._pause_s)
        self._pause_s = seconds
